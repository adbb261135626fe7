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

/// Whether a copy of a file of `len` bytes could take half as much room again. Reading ahead makes
/// large pages in the cache, and one byte written to such a page gets disk blocks for all of it.
pub(super) fn are_at_risk(holes: &[GuestRange], len: u64) -> bool {
    const LARGE_PAGE: usize = 2 << 20;
    let bytes = |most| holes.iter().map(|hole| hole.len.min(most) as u64).sum::<u64>();
    bytes(2 * LARGE_PAGE) > (len - bytes(usize::MAX)) / 2
}

/// Turns reading ahead off for the mapping of a copy, which makes filling it slower on a disk.
#[allow(unsafe_code)]
pub(super) fn preserve(copy: &Memory) {
    // SAFETY: this advice changes no byte.
    if let Err(error) = unsafe { madvise(copy.start().0 as *mut _, copy.len(), Advice::Random) } {
        tracing::debug!(%error, "small holes may be filled");
    }
}
