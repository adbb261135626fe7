//! Proving that absent pages read as zero, without touching them.
//!
//! A wrong proof corrupts a guest and a missed one only costs a page, so any doubt means no.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use crate::fault::{WINDOW_PAGES, stretches, windows};
use crate::holes::SparseFile;
use crate::lookup::Lookup;
use crate::pagemap;
use crate::procfs::ProcFile;
use crate::{Backing, HostRange, Mapping, MappingUsage, PageSize, maps};

/// How long a scan waits for `smaps`. A device's thread scans with locks held, and all its
/// connections wait with it.
pub(crate) const SHORT_WAIT: Duration = Duration::from_millis(20);
/// How long the search for a long gap waits for `smaps`: well within a peer's stall timeout.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(2);

/// What says that a page of a mapping is zero.
#[derive(Debug)]
enum ProofSource {
    /// Private anonymous memory: the page table, if it has neither a page nor a swap entry.
    PageTable,
    /// Shared memory: its file, if that has a hole.
    File(SparseFile),
}

/// The costly facts about a range, found when its first absent page is met.
#[derive(Debug)]
pub(crate) struct Absence {
    range: HostRange,
    sources: Lookup<Vec<(Mapping, ProofSource)>>,
}

impl Absence {
    /// Below this, reading the pages is cheaper than finding out.
    pub(crate) const WORTHWHILE_BYTES: usize = 8 << 20;

    pub(crate) fn if_worthwhile(range: HostRange) -> Option<Self> {
        (range.len() >= Self::WORTHWHILE_BYTES).then(|| Self { range, sources: Lookup::default() })
    }

    /// The same range, with nothing found out yet.
    pub(crate) fn renewed(&self) -> Self {
        Self { range: self.range, sources: Lookup::default() }
    }

    /// Whether there can be a proof. An absent page of a private file mapping is the file's.
    pub(crate) fn applies_to(mapping: &Mapping) -> bool {
        mapping.shared || mapping.backing == Backing::Anonymous
    }

    /// The part of `range` that one source speaks for, if there is one for its first byte.
    ///
    /// Printing `smaps` walks the page tables, which takes seconds for hundreds of gigabytes in
    /// base pages. After `patience` the caller goes on without proofs, and reads the pages.
    fn source_at(&self, range: HostRange, patience: Duration) -> Option<(Mapping, &ProofSource)> {
        let whole = self.range;
        let sources = self.sources.get(patience, move || find_sources(whole))?;
        let (mapping, source) = sources.iter().find(|(m, _)| m.range.overlaps(range.part(0, 1)))?;
        Some((mapping.clip(range), source))
    }

    /// How many bytes at the start of `pages`, whole pages, are proven zero in one step.
    pub(crate) fn proven_len(&self, pages: HostRange, patience: Duration) -> usize {
        match self.source_at(pages, patience) {
            Some((part, ProofSource::PageTable)) => {
                pagemap::empty_len(part.range).unwrap_or_else(|_| read_empty_len(part.range))
            }
            Some((part, ProofSource::File(file))) => file.hole_len(&part),
            None => 0,
        }
    }

    /// Cuts `absent`, at most a window, into stretches, and tells `visit` which are proven zero.
    pub(crate) fn classify<E>(
        &self,
        mut absent: HostRange,
        visit: &mut impl FnMut(HostRange, bool) -> Result<(), E>,
    ) -> Result<(), E> {
        let page = PageSize::base();
        while !absent.is_empty() {
            let len = match self.source_at(absent, SHORT_WAIT) {
                Some((part, ProofSource::PageTable)) => {
                    ask_page_table(part.range, visit)?;
                    part.range.len()
                }
                Some((part, ProofSource::File(file))) => {
                    // A page that looked absent and is no hole is in swap, or has just arrived.
                    let hole = file.hole_len(&part);
                    let len =
                        if hole > 0 { hole } else { page.bytes() - absent.start().offset_in(page) };
                    visit(absent.part(0, len), hole > 0)?;
                    len
                }
                None => return visit(absent, false),
            };
            absent = absent.part(len, usize::MAX);
        }
        Ok(())
    }
}

fn find_sources(range: HostRange) -> Vec<(Mapping, ProofSource)> {
    let usage = maps::read("/proc/self/smaps", range);
    let with_source = |usage: &MappingUsage| Some((usage.mapping, source_for(usage)?));
    usage.unwrap_or_default().iter().filter_map(with_source).collect()
}

fn source_for(usage: &MappingUsage) -> Option<ProofSource> {
    let is_device = usage.flags.iter().any(|flag| matches!(flag.as_str(), "io" | "pf" | "mm"));
    // Write protection ("uw") is the one mode of userfaultfd that supplies no pages.
    let is_served = usage.flags.iter().any(|flag| flag.starts_with('u') && flag != "uw");
    if usage.flags.is_empty() || is_device || is_served || !Absence::applies_to(&usage.mapping) {
        return None;
    }
    if usage.mapping.backing != Backing::Anonymous {
        return SparseFile::behind(usage).map(ProofSource::File);
    }
    // The kernel's own mappings, such as [vdso], have no file either.
    let name = usage.name.as_os_str().as_bytes();
    (name.is_empty() || name == b"[heap]" || name.starts_with(b"[anon:"))
        .then_some(ProofSource::PageTable)
}

fn ask_page_table<E>(
    range: HostRange,
    visit: &mut impl FnMut(HostRange, bool) -> Result<(), E>,
) -> Result<(), E> {
    /// The one flag that an empty entry can carry. Any other means a page, swap or a marker.
    const SOFT_DIRTY: u64 = 1 << 55;
    const ENTRY: usize = size_of::<u64>();

    let base = PageSize::base();
    let mut entries = [[0; ENTRY]; WINDOW_PAGES];
    let entries = &mut entries[..range.pages(base)];
    let position = (range.start().0 / base.bytes() * ENTRY) as u64;
    let read = (ProcFile::Pagemap.descriptor().ok())
        .and_then(|pagemap| rustix::io::pread(pagemap, entries.as_flattened_mut(), position).ok());
    if read != Some(entries.len() * ENTRY) {
        return visit(range, false);
    }
    let mut empty = [false; WINDOW_PAGES];
    for (empty, entry) in empty.iter_mut().zip(entries.iter()) {
        *empty = u64::from_ne_bytes(*entry) & !SOFT_DIRTY == 0;
    }
    stretches(range, &empty[..entries.len()]).try_for_each(|(stretch, zero)| visit(stretch, zero))
}

/// Like [`pagemap::empty_len`], entry by entry.
fn read_empty_len(pages: HostRange) -> usize {
    let mut len = 0;
    let mut count = |stretch: HostRange, empty: bool| empty.then(|| len += stretch.len()).ok_or(());
    let _first_page = windows(pages).try_for_each(|window| ask_page_table(window, &mut count));
    len
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

    use super::*;
    use crate::{FileAccess, Memory, Pages};

    /// Swapped data looks absent only once the swap cache has let go of it, which a test cannot
    /// bring about. So this one claims that every page looks absent.
    #[test]
    fn data_that_looks_absent_is_never_proven_zero() {
        let (size, page) = (Absence::WORTHWHILE_BYTES, PageSize::base().bytes());
        let file = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, size as u64).unwrap();
        let shared = Memory::map_file(&file, 0, size, FileAccess::Shared).unwrap();
        for memory in [shared, Memory::allocate(size, Pages::Plain).unwrap()] {
            memory.write_at(2 * page - 1, &[1, 1]).unwrap();
            let range = memory.range().unwrap();
            let mut proven = Vec::new();
            let mut record = |stretch: HostRange, zero| {
                proven.extend(std::iter::repeat_n(zero, stretch.len() / page));
                Ok::<(), ()>(())
            };
            let absence = Absence::if_worthwhile(range).unwrap();
            absence.source_at(range, LONG_WAIT);
            absence.classify(range.part(0, 4 * page), &mut record).unwrap();
            assert!(matches!(proven[..], [_, false, false, _]));
            assert!(memory.layout().mappings()[0].shared || (proven[0] && proven[3]));
        }
    }
}
