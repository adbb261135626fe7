//! What can go wrong, with the numbers and the cure.

use std::io;
use std::path::PathBuf;

use crate::{HostAddr, HostRange, PageSize};

/// Why memory could not be described, allocated or mapped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum MemoryError {
    #[error("{range} is not all mapped: nothing is at {hole}; check the address and the length")]
    NotMapped { range: HostRange, hole: HostAddr },

    #[error("cannot map 0 bytes; ask for at least one")]
    Empty,

    #[error("{len} bytes at offset {offset} do not fit in memory of {size} bytes")]
    OutOfBounds { offset: usize, len: usize, size: usize },

    #[error(
        "need {wanted} huge pages of {page_size} but the pool has {available} to spare; add {} to \
         /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages, or choose smaller pages",
        wanted - available,
        page_size.bytes() >> 10
    )]
    PoolTooSmall { page_size: PageSize, wanted: usize, available: usize },

    #[error("this host has no huge pages of {page_size}; /sys/kernel/mm/hugepages lists its sizes")]
    NoSuchPool { page_size: PageSize },

    #[error(
        "transparent huge pages are off; write `madvise` to \
         /sys/kernel/mm/transparent_hugepage/enabled, or choose other pages"
    )]
    TransparentPagesOff,

    #[error("{text:?} is not a kind of page; use best, 1G, 2M, thp or plain")]
    UnknownPages { text: String },

    #[error("PAGEFERRY_PAGES is set: {0}")]
    ForcedByEnvironment(Box<MemoryError>),

    #[error("cannot map {len} bytes: {cause}")]
    Map { len: usize, cause: io::Error },

    #[error(
        "cannot map {len} bytes at offset {offset} of a file of {size} bytes; extend the file first"
    )]
    FileTooShort { offset: u64, len: usize, size: u64 },

    #[error("cannot fault in {range}: {cause}")]
    Prefault { range: HostRange, cause: io::Error },

    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },

    #[error(transparent)]
    Scatter(#[from] ScatterError),
}

/// Why a list of buffers cannot become one region. Elements count from 0.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum ScatterError {
    #[error("the scatter list has no elements")]
    NoElements,

    #[error("element {index} of the scatter list is empty; leave it out")]
    EmptyElement { index: usize },

    #[error("the first offset, {first_offset}, is not inside the first element of {len} bytes")]
    FirstOffset { first_offset: usize, len: usize },

    #[error(
        "gap before element {index} of the scatter list: the one before ends at {end} and it \
         starts at {start}; only the first may start, and only the last may end, inside a page"
    )]
    Gap { index: usize, end: HostAddr, start: HostAddr },

    #[error(
        "element {index} of the scatter list does not meet the one before on a {page_size} \
         boundary; use pages of {largest} or less, or align the buffers"
    )]
    MisalignedPageSize { index: usize, page_size: PageSize, largest: PageSize },

    #[error("the elements of the scatter list add up to more than the address space")]
    TooLong,
}
