//! Why a page of a file's mapping cannot be had. The kernel says only `EFAULT`.

use std::cell::Cell;
use std::io;

use rustix::fs::{fstat, fstatvfs};

use crate::{HostRange, Mapping, maps};

thread_local! {
    /// Why this thread's last socket call failed with `EFAULT`.
    static SOCKET_FAULT: Cell<Option<io::Error>> = const { Cell::new(None) };
}

/// Looks at the file behind `range` of `mapping`, which could not be faulted in.
#[cold]
pub(crate) fn diagnose(mapping: &Mapping, range: HostRange) -> io::Error {
    /// A file system refuses a large page while it still has less than that free.
    const NEARLY_FULL_BYTES: u64 = 4 << 20;
    let usage = maps::read("/proc/self/maps", range).unwrap_or_default().into_iter().next();
    let file = usage.as_ref().and_then(maps::handle_behind);
    let name = usage.map_or_else(|| range.to_string(), |usage| usage.name.display().to_string());
    let end = mapping.clip(range).file().map_or(0, |(_, at)| at + range.len() as u64);
    let size = file.as_ref().and_then(|file| fstat(file).ok()).map(|s| s.st_size.cast_unsigned());
    // A memfd's file system has no size.
    let is_full = file.and_then(|file| fstatvfs(file).ok()).is_some_and(|system| {
        system.f_blocks > 0 && system.f_bavail.saturating_mul(system.f_frsize) < NEARLY_FULL_BYTES
    });
    let cause = match size {
        Some(size) if size < end => "it was cut short",
        _ if mapping.hugetlb => "its huge-page pool is empty, or its hugetlbfs is full",
        _ if is_full => {
            let message = format!("the disk is full: there is no space for {name}");
            return io::Error::new(io::ErrorKind::StorageFull, message);
        }
        _ => "it was cut short, or its disk is full, over quota or failing",
    };
    io::Error::other(format!("the mapping of {name} cannot be backed: {cause}"))
}

pub(crate) fn note_socket_fault(cause: Option<io::Error>) {
    SOCKET_FAULT.set(cause);
}

/// Replaces the bare `EFAULT` that [`send`](crate::send) or [`receive`](crate::receive) has just
/// given this thread by its cause, such as a full disk. Any other error stays as it is.
pub fn explain_fault(error: io::Error) -> io::Error {
    if error.raw_os_error() != Some(libc::EFAULT) {
        return error;
    }
    SOCKET_FAULT.take().unwrap_or_else(|| io::Error::other("registered memory is unmapped"))
}
