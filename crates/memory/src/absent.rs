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

    /// Printing `smaps` walks the page tables, which takes seconds for hundreds of gigabytes in
    /// base pages. After `patience` the caller goes on without proofs, and reads the pages.
    fn sources(&self, patience: Duration) -> &[(Mapping, ProofSource)] {
        let range = self.range;
        self.sources.get(patience, move || find_sources(range)).map_or(&[], Vec::as_slice)
    }

    /// How many bytes at the start of `pages`, whole pages, are proven zero in one step.
    pub(crate) fn proven_len(&self, pages: HostRange, patience: Duration) -> usize {
        let sources = self.sources(patience);
        let first = pages.part(0, 1);
        let Some((mapping, source)) = sources.iter().find(|(m, _)| m.range.overlaps(first)) else {
            return 0;
        };
        let part = mapping.clip(pages);
        match (source, part.file()) {
            (ProofSource::PageTable, _) => {
                pagemap::empty_len(part.range).unwrap_or_else(|_| read_empty_len(part.range))
            }
            (ProofSource::File(file), Some((_, at))) => file.hole_len(at, part.range.len()),
            (ProofSource::File(_), None) => 0,
        }
    }

    /// Cuts `absent`, at most a window, into stretches, and tells `visit` which are proven zero.
    pub(crate) fn classify<E>(
        &self,
        absent: HostRange,
        visit: &mut impl FnMut(HostRange, bool) -> Result<(), E>,
    ) -> Result<(), E> {
        let sources = self.sources(SHORT_WAIT);
        let mut rest = absent;
        for (mapping, source) in sources.iter().filter(|(m, _)| m.range.overlaps(absent)) {
            let part = mapping.clip(rest);
            let before = HostRange::between(rest.start(), part.range.start());
            if !before.is_empty() {
                visit(before, false)?;
            }
            match (source, part.file()) {
                _ if part.range.is_empty() => {}
                (ProofSource::PageTable, _) => ask_page_table(part.range, visit)?,
                (ProofSource::File(file), Some((_, at))) => ask_file(file, at, part.range, visit)?,
                (ProofSource::File(_), None) => visit(part.range, false)?,
            }
            rest = HostRange::between(part.range.end(), rest.end());
        }
        if rest.is_empty() { Ok(()) } else { visit(rest, false) }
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
    if usage.flags.is_empty() || is_device || is_served {
        return None;
    }
    if !Absence::applies_to(&usage.mapping) {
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

/// Data in a stretch that looked absent is in swap, or has just arrived.
fn ask_file<E>(
    file: &SparseFile,
    position: u64,
    range: HostRange,
    visit: &mut impl FnMut(HostRange, bool) -> Result<(), E>,
) -> Result<(), E> {
    let mut done = 0;
    while done < range.len() {
        let rest = range.part(done, usize::MAX);
        let hole = rest.part(0, file.hole_len(position + done as u64, rest.len()));
        let stretch =
            rest.split(PageSize::base()).next().filter(|_| hole.is_empty()).unwrap_or(hole);
        visit(stretch, !hole.is_empty())?;
        done += stretch.len();
    }
    Ok(())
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
            absence.sources(LONG_WAIT);
            absence.classify(range.part(0, 4 * page), &mut record).unwrap();
            assert!(matches!(proven[..], [_, false, false, _]));
            assert!(memory.layout().mappings()[0].shared || (proven[0] && proven[3]));
        }
    }
}
