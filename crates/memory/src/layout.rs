//! Which mappings, with which pages, lie behind a range.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use crate::{
    Backing, FileId, HostAddr, HostRange, Mapping, MappingUsage, MemoryError, PageSize, fault,
    maps, pagemap, procfs, transparent_page_size,
};

/// The mappings behind some memory, in order and cut to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub(crate) mappings: Vec<Mapping>,
}

impl Layout {
    /// Asks the kernel what is behind `range` now. The cost does not depend on the range's size
    /// or on how much memory is resident.
    pub fn of(range: HostRange) -> Result<Self, MemoryError> {
        let layout = Self::gather(range, procfs::query_mapping)
            .or_else(|_| Self::from_maps(range))
            .unwrap_or_else(|_| Self::of_base_pages(fault::mapped_part(range), Backing::Unknown));
        let hole = layout.mappings.last().map_or(range.start(), |last| last.range.end());
        if hole < range.end() { Err(MemoryError::NotMapped { range, hole }) } else { Ok(layout) }
    }

    /// Covers `rest` up to its first hole with what `next` gives: the first mapping that ends
    /// beyond an address.
    fn gather(
        mut rest: HostRange,
        mut next: impl FnMut(HostAddr) -> io::Result<Option<Mapping>>,
    ) -> io::Result<Self> {
        let mut mappings = Vec::with_capacity(1);
        while !rest.is_empty()
            && let Some(mapping) = next(rest.start())?.filter(|it| it.range.start() <= rest.start())
        {
            mappings.push(mapping.clip(rest));
            rest = HostRange::between(mapping.range.end(), rest.end());
        }
        Ok(Self { mappings })
    }

    /// Before Linux 6.11: reads the list of mappings, only as far as needed.
    fn from_maps(range: HostRange) -> io::Result<Self> {
        let mut listed = maps::read("/proc/self/maps", range)?.into_iter().map(|it| it.mapping);
        Self::gather(range, |address| {
            listed.find(|next| next.range.end() > address).map(with_real_page_size).transpose()
        })
    }

    /// One private mapping that may be read and written.
    pub(crate) fn of_base_pages(range: HostRange, backing: Backing) -> Self {
        let mapping = Mapping {
            range,
            page_size: PageSize::base(),
            hugetlb: false,
            readable: true,
            writable: true,
            shared: false,
            backing,
        };
        Self { mappings: vec![mapping] }
    }

    /// The mappings. None is empty.
    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// The smallest page size of any mapping.
    pub fn page_size(&self) -> PageSize {
        self.mappings.iter().map(|mapping| mapping.page_size).min().unwrap_or_else(PageSize::base)
    }

    /// Like [`page_size`](Self::page_size), but a mapping that is all in transparent huge pages
    /// right now counts with their size. Slow: it walks page tables.
    pub fn page_size_now(&self) -> PageSize {
        let size_of = |mapping: &Mapping| {
            let huge = transparent_page_size().filter(|&huge| is_all_in(huge, mapping.range));
            huge.unwrap_or(mapping.page_size)
        };
        self.mappings.iter().map(size_of).min().unwrap_or_else(PageSize::base)
    }

    /// Whether there is memory, and all of it is hugetlb.
    pub fn is_hugetlb(&self) -> bool {
        !self.mappings.is_empty() && self.mappings.iter().all(|mapping| mapping.hugetlb)
    }

    /// Whether all of it may be written.
    pub fn is_writable(&self) -> bool {
        self.mappings.iter().all(|mapping| mapping.writable)
    }

    /// Whether the kernel described all of it; see [`Backing::Unknown`].
    pub fn is_known(&self) -> bool {
        self.mappings.iter().all(|mapping| mapping.backing != Backing::Unknown)
    }

    /// Whether a good part of it has no pages yet, so that a prefault would pay. A guess from a
    /// few samples, at a cost that does not depend on the size.
    pub fn looks_cold(&self) -> bool {
        const SAMPLES: usize = 32;
        let total: usize = self.mappings.iter().map(|mapping| mapping.range.len()).sum();
        let step = total.div_ceil(SAMPLES).max(1);
        let samples = self.mappings.iter().flat_map(|&Mapping { range, .. }| {
            (range.len().min(step) / 2..range.len()).step_by(step).map(move |at| range.part(at, 1))
        });
        let mut pages = [0; fault::WINDOW_PAGES];
        samples.filter(|&byte| fault::residency(byte, &mut pages) == Some(&[0])).count()
            > SAMPLES / 8
    }
}

/// Whether transparent pages of the size `huge` hold all of `range`. Before Linux 6.7 that can be
/// told only of mappings that are full of them.
fn is_all_in(huge: PageSize, range: HostRange) -> bool {
    let Some(pages) = range.align_outward(PageSize::base()) else { return false };
    let huge_len = |usage: &MappingUsage| {
        let room = usage.mapping.range.align_inward(huge);
        match usage.transparent_bytes {
            0 => 0,
            bytes if bytes >= room.len() => room.intersection(pages).len(),
            _ => pagemap::huge_len(room.intersection(pages)).unwrap_or(0),
        }
    };
    let usage = maps::read("/proc/self/smaps", pages).unwrap_or_default();
    usage.iter().map(huge_len).sum::<usize>() >= pages.len()
}

/// `maps` does not give page sizes and `smaps` is slow, but a file system has only one page size.
fn with_real_page_size(mapping: Mapping) -> io::Result<Mapping> {
    static BY_DEVICE: Mutex<BTreeMap<u64, (PageSize, bool)>> = Mutex::new(BTreeMap::new());
    /// No architecture has a huge page of fewer than four base pages.
    const SMALLEST_HUGE_ORDER: u32 = 2;

    let Some((FileId { device, .. }, _)) = mapping.file() else { return Ok(mapping) };
    let on_disk = rustix::fs::major(device) != 0;
    if on_disk || !mapping.range.is_aligned(PageSize::of_order(SMALLEST_HUGE_ORDER)) {
        return Ok(mapping);
    }
    // Never wait for the lock: a fork may have left it held.
    let cached = BY_DEVICE.try_lock().ok().and_then(|sizes| sizes.get(&device).copied());
    // A new mount can reuse a device number, which misalignment gives away.
    if let Some((page_size, hugetlb)) = cached.filter(|(size, _)| mapping.range.is_aligned(*size)) {
        return Ok(Mapping { page_size, hugetlb, ..mapping });
    }
    let usage = maps::read("/proc/self/smaps", mapping.range)?;
    let found = usage.iter().map(|usage| usage.mapping).find(|m| m.backing == mapping.backing);
    let Some(Mapping { page_size, hugetlb, .. }) = found else { return Ok(mapping) };
    // A DAX device shares its file system with devices that have base pages.
    if (hugetlb || page_size == PageSize::base())
        && let Ok(mut sizes) = BY_DEVICE.try_lock()
    {
        sizes.insert(device, (page_size, hugetlb));
    }
    Ok(Mapping { page_size, hugetlb, ..mapping })
}
