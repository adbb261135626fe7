//! Addresses, ranges and page sizes.

use std::fmt;

use derive_more::{Debug, Display};

/// A virtual address on this host.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[debug("{self}")]
#[display("{_0:#x}")]
pub struct HostAddr(pub usize);

impl HostAddr {
    /// The start of the page that holds this address.
    pub fn align_down(self, page: PageSize) -> Self {
        Self(self.0 - self.offset_in(page))
    }

    /// The first page boundary at or after this address, if the address space has one.
    pub fn align_up(self, page: PageSize) -> Option<Self> {
        self.0.checked_add(page.0 - 1).map(|last| Self(last).align_down(page))
    }

    /// The distance from the start of the page that holds this address.
    pub(crate) fn offset_in(self, page: PageSize) -> usize {
        self.0 & (page.0 - 1)
    }

    /// Whether a page starts here.
    pub fn is_aligned(self, page: PageSize) -> bool {
        self.offset_in(page) == 0
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Consecutive addresses that do not wrap around.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, Hash)]
#[debug("{self}")]
#[display("{start:#x}..{end:#x}")]
pub struct HostRange {
    start: usize,
    end: usize,
}

impl HostRange {
    /// `len` bytes from `start`; `None` if they would pass the end of the address space.
    pub fn new(start: HostAddr, len: usize) -> Option<Self> {
        Some(Self { start: start.0, end: start.0.checked_add(len)? })
    }

    /// From `start` up to `end`; empty if `end` is not beyond `start`.
    pub fn between(start: HostAddr, end: HostAddr) -> Self {
        Self { start: start.0, end: end.0.max(start.0) }
    }

    /// The first address.
    pub fn start(self) -> HostAddr {
        HostAddr(self.start)
    }

    /// The address after the last.
    pub fn end(self) -> HostAddr {
        HostAddr(self.end)
    }

    /// The number of bytes.
    pub fn len(self) -> usize {
        self.end - self.start
    }

    /// Whether there are no bytes.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether the two have a byte in common.
    pub fn overlaps(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }

    /// The bytes that are in both, which may be none.
    pub fn intersection(self, other: Self) -> Self {
        Self::between(self.start().max(other.start()), self.end().min(other.end()))
    }

    /// Whether both ends are page boundaries.
    pub fn is_aligned(self, page: PageSize) -> bool {
        self.start().is_aligned(page) && self.end().is_aligned(page)
    }

    /// Widens to whole pages; `None` if that would pass the end of the address space.
    pub fn align_outward(self, page: PageSize) -> Option<Self> {
        Some(Self::between(self.start().align_down(page), self.end().align_up(page)?))
    }

    /// Narrows to whole pages, which may be none.
    pub(crate) fn align_inward(self, page: PageSize) -> Self {
        let start = self.start().align_up(page).unwrap_or(self.end()).min(self.end());
        Self::between(start, self.end().align_down(page))
    }

    /// How many pages hold a byte of the range.
    pub fn pages(self, page: PageSize) -> usize {
        if self.is_empty() { 0 } else { (self.end - 1) / page.0 - self.start / page.0 + 1 }
    }

    /// At most `len` bytes from `offset` on.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let start = self.start + offset.min(self.len());
        Self { start, end: start + len.min(self.end - start) }
    }

    /// Cuts the range at every page boundary.
    pub(crate) fn split(mut self, page: PageSize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let piece = self.part(0, page.0 - self.start().offset_in(page));
            self.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }
}

/// The size of a page: any power of two from the host's base page up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageSize(usize);

impl PageSize {
    /// 2 MiB.
    pub const HUGE_2M: Self = Self(2 << 20);
    /// 1 GiB.
    pub const HUGE_1G: Self = Self(1 << 30);

    /// `None` unless `bytes` is a power of two and at least a base page.
    pub fn new(bytes: usize) -> Option<Self> {
        (bytes.is_power_of_two() && bytes >= Self::base().0).then_some(Self(bytes))
    }

    /// The host's smallest page.
    pub fn base() -> Self {
        Self(rustix::param::page_size())
    }

    /// The size in bytes.
    pub fn bytes(self) -> usize {
        self.0
    }

    /// `1 << order` base pages.
    pub(crate) fn of_order(order: u32) -> Self {
        Self(Self::base().0 << order)
    }
}

impl fmt::Display for PageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = match self.0.ilog2() {
            30.. => (30, "GiB"),
            20.. => (20, "MiB"),
            _ => (10, "KiB"),
        };
        f.pad(&format!("{} {unit}", self.0 >> shift))
    }
}
