//! Finding a file's holes, and keeping them in its copy.

use std::fs::File;
use std::io;

use pageferry_verbs::memory::Memory;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use vm_memory::GuestAddress;

use crate::GuestRange;

/// The holes in the first `len` bytes of `file`. On hugetlbfs there seem to be none; the engine
/// finds those by itself.
pub(super) fn find(file: &File, len: u64) -> io::Result<Vec<GuestRange>> {
    let mut holes = Vec::new();
    let mut add = |start: u64, end: u64| {
        let len = usize::try_from(end.saturating_sub(start)).unwrap_or(0);
        holes.extend((len > 0).then_some(GuestRange { start: GuestAddress(start), len }));
    };
    let mut start = 0;
    while start < len {
        let data = match seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => len,
            other => other?.min(len),
        };
        add(start, data);
        start = if data < len { seek(file, SeekFrom::Hole(data))?.max(data + 1) } else { len };
    }
    Ok(holes)
}

/// Whether the data between `holes` in a file of `len` bytes comes in short stretches. Writing to
/// those makes the kernel read ahead in large pages, each of which gets disk blocks as a whole.
pub(super) fn are_at_risk(holes: &[GuestRange], len: u64) -> bool {
    const SHORT: u64 = 128 << 10;
    let data = len - holes.iter().map(|hole| hole.len as u64).sum::<u64>();
    data < SHORT * holes.len() as u64
}

/// Turns reading ahead off for the mapping of a copy, which slows long stretches on a disk.
#[allow(unsafe_code)]
pub(super) fn preserve(copy: &Memory) {
    // SAFETY: this advice changes no byte.
    if let Err(error) = unsafe { madvise(copy.start().0 as *mut _, copy.len(), Advice::Random) } {
        tracing::debug!(%error, "small holes may be filled");
    }
}
