//! Finding the holes of a file, without filling them.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use rustix::fs::{SeekFrom, fstatfs, seek};
use rustix::io::Errno;

use crate::maps::{handle_behind, link_to};
use crate::{Mapping, MappingUsage, PageSize, map_in_parallel, pagemap};

/// The holes in the first `len` bytes of `file`, whose position this moves. Seeking finds none on
/// hugetlbfs; [`Memory::absent_runs`](crate::Memory::absent_runs) does.
pub fn file_holes(file: &File, len: usize) -> io::Result<Vec<Range<usize>>> {
    let (mut holes, mut start) = (Vec::new(), 0);
    while start < len {
        let data = next_data(file, start as u64)?.try_into().map_or(len, |data| len.min(data));
        holes.extend((start < data).then_some(start..data));
        let hole = if data < len { seek(file, SeekFrom::Hole(data as u64))? } else { u64::MAX };
        start = hole.try_into().map_or(len, |hole: usize| hole.max(data + 1));
    }
    Ok(holes)
}

/// Where the next data is, or else the file's end, beyond which there are no zeros either.
fn next_data(file: &File, position: u64) -> io::Result<u64> {
    match seek(file, SeekFrom::Data(position)) {
        Err(Errno::NXIO) => Ok(file.metadata()?.len()),
        other => Ok(other?),
    }
}

/// The tmpfs or hugetlbfs file behind a shared mapping, opened anew: seeking on the program's own
/// descriptor would move its position.
#[derive(Debug)]
pub(crate) struct SparseFile(Arc<File>);

impl SparseFile {
    pub(crate) fn behind(usage: &MappingUsage) -> Option<Self> {
        if usage.transparent_eligible && !collapsing_keeps_data_visible(usage) {
            return None;
        }
        let handle = handle_behind(usage)?;
        let is_tmpfs = i128::from(fstatfs(&handle).ok()?.f_type) == i128::from(libc::TMPFS_MAGIC);
        let file = (is_tmpfs || usage.mapping.hugetlb).then(|| File::open(link_to(&handle)))?;
        Some(Self(Arc::new(file.ok()?)))
    }

    /// How many bytes at the start of `part`, which maps this file, are certainly a hole. Swapped
    /// pages count as data.
    pub(crate) fn hole_len(&self, part: &Mapping) -> usize {
        let Some((_, position)) = part.file() else { return 0 };
        let (len, page) = (part.range.len(), part.page_size.bytes());
        if part.page_size > PageSize::base() {
            return read_zero_len(&self.0, position, len, page);
        }
        let end = next_data(&self.0, position).unwrap_or(0);
        let whole_pages = end - end % page as u64;
        usize::try_from(whole_pages.saturating_sub(position)).map_or(0, |hole| hole.min(len))
    }
}

/// On hugetlbfs only reading shows a hole: a look through the mapping fills it, and a page that
/// the kernel is moving has no page-table entry for a moment.
fn read_zero_len(file: &File, position: u64, len: usize, page: usize) -> usize {
    /// The most that one call reads, unless a page for each thread is more. The caller has a peer
    /// that waits for signs of life.
    const MAX_BYTES: usize = 256 << 20;
    const ZEROS: [u8; 16 << 10] = [0; 16 << 10];
    match file.metadata().map(|file| (file.blocks() * 512, file.len())) {
        Ok((0, file_len)) if position.saturating_add(len as u64) <= file_len => return len,
        Ok((allocated, file_len)) if allocated < file_len => {}
        _ => return 0,
    }
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let len = len.min(MAX_BYTES.max(threads * page));
    let first_data = AtomicUsize::new(len);
    let search = |&start: &usize| {
        let mut buffer = ZEROS;
        let is_zero = (start..len.min(start + page)).step_by(ZEROS.len()).all(|offset| {
            let bytes = &mut buffer[..ZEROS.len().min(len - offset)];
            start < first_data.load(Ordering::Relaxed)
                && file.read_exact_at(bytes, position + offset as u64).is_ok()
                && *bytes == ZEROS[..bytes.len()]
        });
        first_data.fetch_min(if is_zero { len } else { start }, Ordering::Relaxed);
    };
    // Data mostly shows in the first page, which is not worth a thread.
    search(&0);
    let rest: Vec<_> = (page..first_data.load(Ordering::Relaxed)).step_by(page).collect();
    map_in_parallel(&rest, threads, search);
    first_data.into_inner()
}

/// Before Linux 6.4, data looks like a hole while it is being gathered into a huge page. Having
/// `PAGEMAP_SCAN` shows that the kernel is newer.
pub(crate) fn collapsing_keeps_data_visible(usage: &MappingUsage) -> bool {
    pagemap::huge_len(usage.mapping.range.part(0, PageSize::base().bytes())).is_ok()
}

/// Whether anybody, this process included, may hold a record lock on the file.
fn may_be_locked(file: &File) -> bool {
    // SAFETY: zeros are a valid `flock`, which then spans the whole file, and the request takes one.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        lock.l_type = libc::F_WRLCK.try_into().unwrap_or_default();
        libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) != 0
            || i32::from(lock.l_type) != libc::F_UNLCK
    }
}

impl Drop for SparseFile {
    /// Closing any descriptor of a file drops the process's POSIX locks on it, so one that is
    /// locked stays open until a later drop finds it free.
    fn drop(&mut self) {
        static WAITING: Mutex<Vec<Arc<File>>> = Mutex::new(Vec::new());
        let locked = may_be_locked(&self.0).then(|| self.0.clone());
        // Never wait for the lock: a fork may have left it held.
        match WAITING.try_lock() {
            Ok(mut waiting) => {
                waiting.retain(|file| may_be_locked(file));
                waiting.extend(locked);
            }
            Err(_) => std::mem::forget(locked),
        }
    }
}
