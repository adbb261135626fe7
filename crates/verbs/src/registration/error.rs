//! Why memory could not be registered. One `errno` has many causes, so each is checked first.

use pageferry_memory::{HostRange, HugePool, Layout, Mapping, PageSize, Process};

use super::plan::{RegionRequest, Strategy};
use super::report::{Refusal, list};
use crate::Access;

/// Why a device did not register memory, with the numbers and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RegisterError {
    #[error(
        "cannot pin {}: the memlock limit is {}, with {} in use; raise it with `ulimit -l`, \
         LimitMEMLOCK under systemd or <memtune><hard_limit> under libvirt, or use the soft \
         device, which pins nothing",
        size(*.len as u64), size(*.limit), size(*.pinned)
    )]
    Memlock { len: usize, limit: u64, pinned: u64 },

    #[error(
        "cannot register {} as one region: the device's largest is {}; register it in chunks \
         (in QEMU, turn rdma-pin-all off)",
        size(*.len as u64), size(*.limit)
    )]
    TooLarge { len: usize, limit: u64 },

    #[error(
        "cannot fault in {wanted} huge pages of {page_size}: the pool has {available} to spare; \
         add to /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages",
        page_size.bytes() >> 10
    )]
    PoolEmpty { page_size: PageSize, wanted: usize, available: usize },

    #[error("{range} is not {needed}; change its protection, or ask for less access")]
    Protected { range: HostRange, needed: &'static str },

    #[error(
        "cannot pin {range} for writing: it is a shared mapping of a file on disk; keep the \
         file on tmpfs or hugetlbfs, or use the soft device"
    )]
    SharedFile { range: HostRange },

    #[error(
        "a NIC takes one range of addresses for each key, but this scatter list has {runs}; \
         register each by itself and post them as several slices, or use the soft device"
    )]
    Scattered { runs: usize },

    #[error("the device would not register {}: {}{}", size(*.len as u64), list(.refusals), hint(.refusals))]
    Refused { len: usize, refusals: Vec<Refusal> },
}

impl RegisterError {
    pub(crate) fn errno(&self) -> i32 {
        match self {
            Self::Memlock { limit: 0, .. } => libc::EPERM,
            Self::Memlock { .. } => libc::ENOMEM,
            Self::TooLarge { .. } => libc::EINVAL,
            Self::PoolEmpty { .. } | Self::Protected { .. } | Self::SharedFile { .. } => {
                libc::EFAULT
            }
            Self::Scattered { .. } => libc::EOPNOTSUPP,
            Self::Refused { refusals, .. } => {
                decisive(refusals).map_or(libc::EIO, |refusal| refusal.errno)
            }
        }
    }
}

/// The refusal that the program would have met without us.
fn decisive(refusals: &[Refusal]) -> Option<&Refusal> {
    refusals.iter().find(|refusal| refusal.strategy == Strategy::Pinned).or(refusals.first())
}

fn hint(refusals: &[Refusal]) -> &'static str {
    match decisive(refusals).map(|refusal| (refusal.strategy, refusal.errno)) {
        Some((Strategy::Pinned, libc::ENOMEM)) => {
            ". Try smaller regions (some versions of rxe stop at 1 GiB); in a container, check \
             `ulimit -l`"
        }
        Some((Strategy::Pinned, libc::EOPNOTSUPP)) => {
            ". DAX memory cannot be pinned: it needs on-demand paging, or the soft device"
        }
        Some((_, libc::EOPNOTSUPP)) => ". Leave ON_DEMAND out on a device without on-demand paging",
        Some((_, libc::EINVAL)) => {
            ". Check the access flags, that the length is not 0, and that the region's address \
             has the same offset in a page as the memory"
        }
        _ => "",
    }
}

/// An exact size, in the largest unit that divides it.
fn size(bytes: u64) -> String {
    let (shift, unit) = match bytes.trailing_zeros() {
        30..64 => (30, "GiB"),
        20..30 => (20, "MiB"),
        10..20 => (10, "KiB"),
        _ => (0, "bytes"),
    };
    format!("{} {unit}", bytes >> shift)
}

/// Finds the cause behind `refusals`.
pub(super) fn diagnose(
    request: &RegionRequest<'_>,
    layout: &Layout,
    refusals: Vec<Refusal>,
) -> RegisterError {
    let writes = request.access.contains(Access::LOCAL_WRITE);
    let mappings = || layout.mappings().iter();
    let cause = match decisive(&refusals).map(|refusal| (refusal.strategy, refusal.errno)) {
        Some((Strategy::Pinned, libc::ENOMEM | libc::EPERM)) => over_memlock(request.len, layout),
        Some((_, libc::EFAULT)) => (mappings().find_map(|mapping| protected(mapping, writes)))
            .or_else(|| mappings().find_map(empty_pool))
            .or_else(|| mappings().find_map(shared_file).filter(|_| writes)),
        _ => None,
    };
    cause.unwrap_or(RegisterError::Refused { len: request.len, refusals })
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
