//! Keeping a file's small holes in its copy.

use std::ops::Range;

use pageferry_verbs::memory::Memory;
use rustix::mm::{Advice, madvise};

/// Whether the data between `holes` in a file of `len` bytes comes in short stretches. Writing to
/// those makes the kernel read ahead in large pages, each of which gets disk blocks as a whole.
pub(super) fn are_at_risk(holes: &[Range<usize>], len: usize) -> bool {
    /// The kernel's usual read-ahead.
    const SHORT_STRETCH_BYTES: usize = 128 << 10;
    len - holes.iter().map(Range::len).sum::<usize>() < SHORT_STRETCH_BYTES * holes.len()
}

/// Turns reading ahead off for the mapping of a copy, which slows long stretches on a disk.
#[allow(unsafe_code)]
pub(super) fn preserve(copy: &Memory) {
    // SAFETY: this advice changes no byte.
    if let Err(error) = unsafe { madvise(copy.start().0 as *mut _, copy.len(), Advice::Random) } {
        tracing::debug!(%error, "small holes may be filled");
    }
}
