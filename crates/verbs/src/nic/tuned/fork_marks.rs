//! After `ibv_fork_init`, libibverbs marks each pinned range `MADV_DONTFORK` until its release.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use pageferry_abi::{LibVerbs, ibv_mr};
use pageferry_memory::{HostRange, Layout};

use crate::nic::ffi::{Raw, succeeded};

/// `ibv_is_fork_initialized` cannot tell: it says "unneeded" even while the library marks pages.
static ON: LazyLock<AtomicBool> = LazyLock::new(|| {
    ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some()).into()
});

/// Whether the program has asked for marks. Newer libraries make none where the kernel needs none.
#[inline]
pub(super) fn are_on() -> bool {
    ON.load(Ordering::Relaxed)
}

/// `ibv_fork_init`.
pub fn fork_init(lib: &LibVerbs) -> io::Result<()> {
    // SAFETY: it takes no argument.
    succeeded(unsafe { (lib.ibv_fork_init)() }).inspect(|()| ON.store(true, Ordering::Relaxed))
}

/// Takes a region's marks off now, ahead of its deferred release. The library counts them by
/// address, so late marks would keep the pages from a child that is forked meanwhile, and leave a
/// new mapping at the same address unmarked.
///
/// # Safety
/// `mr` is registered and pinned, nothing can reach it, and only `ibv_dereg_mr` will see it again.
pub(super) unsafe fn remove(lib: &LibVerbs, mr: Raw<*mut ibv_mr>) {
    // SAFETY: the region is ours alone. `ibv_dereg_mr` uses its length only to take the marks off.
    unsafe { lib.ibv_dofork_range((*mr.0).addr, std::mem::take(&mut (*mr.0).length)) }
}

/// `range` widened to the huge pages in which it starts and ends, if that is wider.
///
/// The kernel refuses to mark part of a huge page, but the library skips pages that another region
/// has marked. So such a cover has to be registered first: a refusal would leave the library's
/// records cut at the same places.
#[cold]
pub(super) fn cover_range(range: HostRange) -> Option<HostRange> {
    let layout = Layout::of(range).ok()?;
    let (first, last) = (layout.mappings().first()?, layout.mappings().last()?);
    let start = range.start().align_down(first.page_size);
    let wide = HostRange::between(start, range.end().align_up(last.page_size)?);
    ((first.hugetlb || last.hugetlb) && wide != range).then_some(wide)
}
