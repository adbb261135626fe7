//! A guest's memory, as the engine sees it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pageferry_verbs::memory::{HostAddr, HostRange, Mapping, Memory};
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion};

use crate::error::{AnyError, Error, HookResult, Result};

/// Consecutive guest addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{len} bytes at {:#x}", start.0)]
pub struct GuestRange {
    /// The first address.
    pub start: GuestAddress,
    /// The number of bytes.
    pub len: usize,
}

impl GuestRange {
    /// The addresses at `offsets` from its start.
    pub(crate) fn part(self, offsets: Range<usize>) -> Self {
        Self { start: GuestAddress(self.start.0 + offsets.start as u64), len: offsets.len() }
    }

    /// The part of `other` that is in this range, as offsets from its start.
    pub(crate) fn offsets_of(self, other: Self) -> Option<Range<usize>> {
        let offset = |address: u64| {
            usize::try_from(address.saturating_sub(self.start.0))
                .map_or(self.len, |n| n.min(self.len))
        };
        let end = other.start.0.saturating_add(other.len as u64);
        Some(offset(other.start.0)..offset(end)).filter(|range| !range.is_empty())
    }
}

/// A guest's memory: any number of regions, with holes between them, on pages of any size. It
/// keeps them mapped.
#[derive(Clone, Debug, Default)]
pub struct Ram {
    pub(crate) layout: Vec<GuestRange>,
    pub(crate) parts: Vec<Arc<Memory>>,
    zeroed: Arc<AtomicBool>,
}

impl Ram {
    /// The regions of `memory`.
    pub fn new<B: Bitmap + Send + Sync + 'static>(memory: &GuestMemoryMmap<B>) -> Result<Self> {
        let mut ram = Self::default();
        for region in memory.iter() {
            // SAFETY: the region keeps its range mapped, and vm-memory lends no references to it.
            let part = unsafe { Memory::foreign(host_range(region), Box::new(region.get_mmap())) }?;
            ram.layout.push(GuestRange { start: region.start_addr(), len: part.len() });
            ram.parts.push(Arc::new(part));
        }
        Ok(ram)
    }

    /// Regions that vm-memory did not map, each with its first address.
    pub fn from_regions(regions: impl IntoIterator<Item = (GuestAddress, Arc<Memory>)>) -> Self {
        let (layout, parts) = regions
            .into_iter()
            .map(|(start, part)| (GuestRange { start, len: part.len() }, part))
            .unzip();
        Self { layout, parts, ..Self::default() }
    }

    /// Says that a destination's memory is newly mapped, so that zeros need not be sent or made.
    /// The engine makes sure of that, and ignores the claim unless the kernel shows no sign of use.
    ///
    /// It holds for the first migration into or out of it, even a failed one.
    #[must_use]
    pub fn assume_zeroed(self) -> Self {
        self.zeroed.store(true, Ordering::Relaxed);
        self
    }

    pub(crate) fn forget_zeroed(&self) -> bool {
        self.zeroed.swap(false, Ordering::Relaxed)
    }

    /// Whether it was said to be zeroed, and is.
    pub(crate) fn take_zeroed(&self) -> bool {
        self.forget_zeroed() && self.parts.iter().all(|p| Memory::renewed(p).seems_untouched())
    }

    /// Where the regions are, in order.
    pub fn layout(&self) -> &[GuestRange] {
        &self.layout
    }

    /// The bytes in all regions.
    pub fn total_bytes(&self) -> u64 {
        self.layout.iter().map(|region| region.len as u64).sum()
    }

    /// Refuses a `source` of another layout.
    pub(crate) fn check_matches(&self, source: &[GuestRange]) -> Result<()> {
        let own = &self.layout;
        let Some(index) = (0..own.len().max(source.len())).find(|&i| own.get(i) != source.get(i))
        else {
            return Ok(());
        };
        let describe =
            |layout: &[GuestRange]| layout.get(index).map_or("missing".into(), ToString::to_string);
        Err(Error::Layout { index, at_source: describe(source), at_destination: describe(own) })
    }

    /// Each mapping behind it, with the guest address of its start.
    pub(crate) fn mappings(&self) -> impl Iterator<Item = (GuestAddress, Mapping)> {
        self.layout.iter().zip(&self.parts).flat_map(|(region, part)| {
            part.layout().mappings().iter().scan(region.start.0, |next, &mapping| {
                let end = next.saturating_add(mapping.range.len() as u64);
                Some((GuestAddress(std::mem::replace(next, end)), mapping))
            })
        })
    }

    /// The host addresses of each of those.
    pub(crate) fn placement(&self) -> impl Iterator<Item = (GuestAddress, HostRange)> {
        self.mappings().map(|(start, mapping)| (start, mapping.range))
    }

    /// Fails unless `other` puts the same host addresses at the same guest addresses.
    pub(crate) fn check_is(
        &self,
        what: &'static str,
        other: impl Iterator<Item = (GuestAddress, HostRange)>,
    ) -> Result<()> {
        let (own, other) = (joined(self.placement()), joined(other));
        let differs = |&index: &usize| own.get(index) != other.get(index);
        let Some(index) = (0..own.len().max(other.len())).find(differs) else { return Ok(()) };
        let starts = [own.get(index), other.get(index)].into_iter().flatten();
        Err(Error::OtherMemory { what, address: starts.map(|(at, _)| at.0).min().unwrap_or(0) })
    }

    /// Fails if the VMM says that its guest's memory is no longer this.
    pub(crate) fn check_is_still(&self, now: HookResult<Self>) -> Result<()> {
        self.check_is("the guest's memory", now.map_err(Self::hook_failed)?.placement())
    }

    pub(crate) fn hook_failed(cause: AnyError) -> Error {
        Error::hook("find the guest's memory")(cause)
    }

    /// The same memory through `parts`, which are renewed views of its own.
    pub(crate) fn through(&self, parts: Vec<Arc<Memory>>) -> Self {
        Self { parts, ..self.clone() }
    }

    /// Long runs that are zero and may have no pages, as `(region, offsets)`. None is touched.
    pub(crate) fn untouched_runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        (self.parts.iter().enumerate())
            .flat_map(|(index, part)| part.absent_runs(0..part.len()).map(move |run| (index, run)))
    }
}

/// Sorts stretches, and joins those that follow each other in the guest and on the host.
fn joined(all: impl Iterator<Item = (GuestAddress, HostRange)>) -> Vec<(GuestAddress, HostRange)> {
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|(start, _)| *start);
    all.dedup_by(|(start, run), (last_start, last)| {
        let follows = last.end() == run.start() && start.0 - last_start.0 == last.len() as u64;
        if follows {
            *last = HostRange::between(last.start(), run.end());
        }
        follows
    });
    all
}

pub(crate) fn host_range<B: Bitmap>(mapping: &MmapRegion<B>) -> HostRange {
    let start = mapping.as_ptr().expose_provenance();
    HostRange::between(HostAddr(start), HostAddr(start + mapping.size()))
}
