//! Why a device refused memory. One `errno` has many causes, so each is checked first.

use pageferry_memory::{HugePool, Layout, Mapping, PageSize, Process};

use crate::error::decisive;
use crate::{Access, Refusal, RegisterError, Strategy};

/// Finds the cause behind `refusals`.
pub(super) fn diagnose(
    len: usize,
    access: Access,
    layout: &Layout,
    refusals: Vec<Refusal>,
) -> RegisterError {
    let writes = access.contains(Access::LOCAL_WRITE);
    let mappings = || layout.mappings().iter();
    let cause = match decisive(&refusals).map(|refusal| (refusal.strategy, refusal.errno)) {
        Some((Strategy::Pinned, libc::ENOMEM | libc::EPERM)) => over_memlock(len, layout),
        Some((_, libc::EFAULT)) => (mappings().find_map(|mapping| protected(mapping, writes)))
            .or_else(|| mappings().find_map(empty_pool))
            .or_else(|| mappings().find_map(shared_file).filter(|_| writes)),
        _ => None,
    };
    cause.unwrap_or(RegisterError::Refused { len, refusals })
}

fn over_memlock(len: usize, layout: &Layout) -> Option<RegisterError> {
    let memlock = Process::Current.memlock().ok()?;
    let base = PageSize::base();
    let pages: usize = layout.mappings().iter().map(|mapping| mapping.range.pages(base)).sum();
    let (limit, pinned) = (memlock.limit_bytes?, memlock.pinned_bytes);
    let over = (pages * base.bytes()) as u64 > memlock.available_bytes()?;
    over.then_some(RegisterError::Memlock { len, limit, pinned })
}

fn protected(mapping: &Mapping, writes: bool) -> Option<RegisterError> {
    let (allowed, needed) =
        if writes { (mapping.writable, "writable") } else { (mapping.readable, "readable") };
    (!allowed).then_some(RegisterError::Protected { range: mapping.range, needed })
}

fn empty_pool(mapping: &Mapping) -> Option<RegisterError> {
    let page_size = mapping.page_size;
    let pool = HugePool::of(page_size).filter(|_| mapping.hugetlb);
    let (wanted, available) = (mapping.range.pages(page_size), pool?.available());
    (available < wanted).then_some(RegisterError::PoolEmpty { page_size, wanted, available })
}

fn shared_file(mapping: &Mapping) -> Option<RegisterError> {
    let on_disk = rustix::fs::major(mapping.file()?.0.device) != 0;
    (mapping.shared && on_disk).then_some(RegisterError::SharedFile { range: mapping.range })
}
