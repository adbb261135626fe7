//! The holes of a hugetlbfs file. Seeking finds none, and a look through the mapping fills them,
//! but reading the file does neither. Page tables prove nothing: a page that the kernel is moving
//! has no entry for a moment.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::thread;

use pageferry_verbs::memory::{FileId, Mapping, Memory, Process, map_in_parallel};

/// What is read between two signs of life, unless a page for each thread is more.
const BATCH_LEN: usize = 256 << 20;
const READ_LEN: usize = 16 << 10;

/// A region that is one shared mapping of a hugetlbfs file.
#[derive(Clone, Debug)]
pub(crate) struct HugeFile {
    file: Arc<File>,
    position: u64,
    mapping: Mapping,
}

impl HugeFile {
    /// `None` unless the kernel confirms that `memory` is such a mapping of `file`.
    pub(crate) fn behind(memory: &Memory, file: &Arc<File>) -> Option<Self> {
        let &[mapping] = memory.layout().mappings() else { return None };
        let ((id, position), found) = (mapping.file()?, file.metadata().ok()?);
        let is_it = id == FileId { device: found.dev(), inode: found.ino() };
        (is_it && mapping.hugetlb && mapping.shared).then(|| Self {
            file: file.clone(),
            position,
            mapping,
        })
    }

    /// Runs of huge pages that read as zeros, by their offsets in the region. Where there is data
    /// the run is empty, so that the next one never takes long.
    pub(crate) fn zero_runs(&self) -> impl Iterator<Item = Range<usize>> {
        let (page, threads) = (
            self.mapping.page_size.bytes(),
            thread::available_parallelism().map_or(1, usize::from),
        );
        let len =
            if self.has_holes() && !self.may_be_served() { self.mapping.range.len() } else { 0 };
        let batch_len = BATCH_LEN.max(threads * page);
        (0..len).step_by(batch_len).flat_map(move |first| {
            let starts: Vec<_> = (first..len.min(first + batch_len)).step_by(page).collect();
            let mut runs = map_in_parallel(&starts, threads, |&start| {
                let page = start..len.min(start + page);
                if self.reads_as_zeros(page.clone()) { page } else { start..start }
            });
            runs.dedup_by(|run, last| {
                (last.end == run.start).then(|| last.end = run.end).is_some()
            });
            runs
        })
    }

    fn has_holes(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.blocks() * 512 < file.len())
    }

    /// A userfaultfd may give the guest other bytes than the file has.
    fn may_be_served(&self) -> bool {
        Process::Current.mappings().map_or(true, |all| {
            let mut own =
                all.iter().filter(|usage| usage.mapping.range.overlaps(self.mapping.range));
            own.any(|usage| usage.flags.iter().any(|flag| flag == "um" || flag == "ui"))
        })
    }

    fn reads_as_zeros(&self, range: Range<usize>) -> bool {
        let mut buffer = [0; READ_LEN];
        range.clone().step_by(READ_LEN).all(|offset| {
            let bytes = &mut buffer[..READ_LEN.min(range.end - offset)];
            self.file.read_exact_at(bytes, self.position + offset as u64).is_ok()
                && *bytes == [0; READ_LEN][..bytes.len()]
        })
    }
}
