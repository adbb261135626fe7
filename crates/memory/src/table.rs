//! Translation tables: from an offset in a region to host addresses.

use crate::{HostAddr, HostRange, PageSize, ScatterError};

/// Consecutive entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    offset: usize,
    range: HostRange,
}

/// One entry per page, stored as runs: a contiguous range costs the same at any size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TranslationTable {
    page_size: PageSize,
    /// In order of offset, without gaps. Only the sole run of an empty table is empty.
    runs: Vec<Run>,
    len: usize,
}

impl TranslationTable {
    /// The table of `range` at a chosen page size.
    pub fn contiguous(range: HostRange, page_size: PageSize) -> Self {
        Self { page_size, runs: vec![Run { offset: 0, range }], len: range.len() }
    }

    /// Joins `elements` into one region that begins `first_offset` bytes into the first.
    ///
    /// An element must start where the one before it ends, or else both must be page boundaries.
    /// These are the rules of the kernel's `ib_map_mr_sg`, but a list is never mapped in part.
    pub fn scatter(
        elements: &[HostRange],
        page_size: PageSize,
        first_offset: usize,
    ) -> Result<Self, ScatterError> {
        let first = elements.first().ok_or(ScatterError::NoElements)?;
        if let Some(index) = elements.iter().position(|element| element.is_empty()) {
            return Err(ScatterError::EmptyElement { index });
        }
        if first_offset >= first.len() {
            return Err(ScatterError::FirstOffset { first_offset, len: first.len() });
        }
        check_joints(elements, page_size)?;
        let mut table = Self::contiguous(first.part(first_offset, usize::MAX), page_size);
        for &element in &elements[1..] {
            table.len.checked_add(element.len()).ok_or(ScatterError::TooLong)?;
            table.push(element);
        }
        Ok(table)
    }

    /// The table of a part of this one, which must be in bounds, at `page_size`.
    pub(crate) fn slice(&self, offset: usize, len: usize, page_size: PageSize) -> Self {
        let start = self.at(offset).start();
        let mut table = Self::contiguous(HostRange::between(start, start), page_size);
        for range in self.resolve(offset, len).into_iter().flatten() {
            table.push(range);
        }
        table
    }

    fn push(&mut self, range: HostRange) {
        match self.runs.last_mut() {
            Some(last) if last.range.is_empty() => last.range = range,
            Some(last) if last.range.end() == range.start() => {
                last.range = HostRange::between(last.range.start(), range.end());
            }
            _ => self.runs.push(Run { offset: self.len, range }),
        }
        self.len += range.len();
    }

    /// The bytes that one entry covers.
    pub fn page_size(&self) -> PageSize {
        self.page_size
    }

    /// How many entries a device would need.
    pub fn entries(&self) -> usize {
        self.runs().map(|run| run.pages(self.page_size)).sum()
    }

    /// The stretches of consecutive entries, in order of offset.
    pub fn runs(&self) -> impl ExactSizeIterator<Item = HostRange> {
        self.runs.iter().map(|run| run.range)
    }

    /// The address of offset 0.
    pub fn start(&self) -> HostAddr {
        self.runs[0].range.start()
    }

    /// The bytes mapped.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no bytes are mapped.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether `len` bytes at `offset` are in bounds.
    pub fn contains(&self, offset: usize, len: usize) -> bool {
        offset <= self.len && len <= self.len - offset
    }

    /// Where `len` bytes at `offset` are; `None` if they are out of bounds.
    pub fn resolve(
        &self,
        mut offset: usize,
        len: usize,
    ) -> Option<impl Iterator<Item = HostRange> + Clone> {
        let end = self.contains(offset, len).then(|| offset + len)?;
        Some(std::iter::from_fn(move || {
            let range = (offset < end).then(|| self.at(offset).part(0, end - offset))?;
            offset += range.len();
            Some(range)
        }))
    }

    /// From `offset` to the end of its run.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> HostRange {
        let run = self.runs[self.runs.partition_point(|run| run.offset <= offset) - 1];
        run.range.part(offset - run.offset, usize::MAX)
    }
}

fn check_joints(elements: &[HostRange], page_size: PageSize) -> Result<(), ScatterError> {
    let mut largest = page_size;
    let mut first_misaligned = None;
    for (pair, index) in elements.windows(2).zip(1..) {
        let (end, start) = (pair[0].end(), pair[1].start());
        if end == start {
            continue;
        }
        let allowed = PageSize::new(1 << (end.0 | start.0).trailing_zeros())
            .ok_or(ScatterError::Gap { index, end, start })?;
        if allowed < largest {
            largest = allowed;
            first_misaligned.get_or_insert(index);
        }
    }
    first_misaligned
        .map_or(Ok(()), |index| Err(ScatterError::MisalignedPageSize { index, page_size, largest }))
}
