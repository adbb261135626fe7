//! Why memory could not be registered.

use std::io;

use pageferry_memory::{HostRange, PageSize};

use crate::Strategy;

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
pub(crate) fn decisive(refusals: &[Refusal]) -> Option<&Refusal> {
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

/// A strategy that the device refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display(
    "\"{strategy}\" was {}: {}",
    if *in_prefetch { "not prefetched" } else { "refused" },
    io::Error::from_raw_os_error(*errno)
)]
pub struct Refusal {
    /// What was tried.
    pub strategy: Strategy,
    /// The device's answer.
    pub errno: i32,
    /// Whether it registered the range, but would not prefetch it.
    pub in_prefetch: bool,
}

pub(crate) fn list(refusals: &[Refusal]) -> String {
    refusals.iter().map(Refusal::to_string).collect::<Vec<_>>().join("; ")
}
