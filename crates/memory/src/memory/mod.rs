//! What a region stands on, and the ways to make one.
#![allow(unsafe_code)]

mod access;
mod zeros;

use std::any::Any;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::absent::Absence;
use crate::allocation::Mapped;
use crate::collapse::Collapser;
use crate::span::Span;
use crate::{
    Allocation, FileAccess, HostAddr, HostRange, Intent, Layout, MemoryError, PageSize, Pages,
    TranslationTable,
};

/// Mapped bytes, addressed by offset, that a guest or a peer may change at any time.
///
/// Every access is checked against the bounds and the mapping's rights. A page that cannot be
/// backed (an empty huge-page pool, a full tmpfs, a truncated file) gives an error, not SIGBUS,
/// unless it is taken away in the instant between the check and the access.
///
/// Any threads may access it at once. Where a copy overlaps a store, each byte gets one of the
/// values that were stored there, as in a device's transfer.
#[derive(derive_more::Debug)]
#[debug("Memory {{ table: {table:?}, .. }}")]
pub struct Memory {
    table: TranslationTable,
    layout: Layout,
    /// One for each mapping of `layout`.
    extents: Vec<Extent>,
    readable: bool,
    writable: bool,
    /// Shared with the memory that this one is a slice of.
    collapsers: Option<Arc<[Collapser]>>,
    _owner: Box<dyn Any + Send + Sync>,
}

/// Shared with the memory that this one was cut from; `None` where every page must be read.
type SharedAbsence = Option<Arc<Absence>>;

struct Extent {
    /// The offset at which the mapping ends.
    end: usize,
    absence: SharedAbsence,
}

/// An element of a scatter list.
#[derive(Clone, Debug)]
pub struct Part {
    /// The memory that holds it.
    pub memory: Arc<Memory>,
    /// Where it starts in that memory.
    pub offset: usize,
    /// Its length in bytes.
    pub len: usize,
}

impl From<Arc<Memory>> for Part {
    fn from(memory: Arc<Memory>) -> Self {
        Self { offset: 0, len: memory.len(), memory }
    }
}

impl Memory {
    /// New memory that reads as zeros.
    pub fn allocate(len: usize, pages: Pages) -> Result<Self, MemoryError> {
        Allocation::new(len, pages)?.try_into()
    }

    /// Maps `len` bytes from any `offset` of a file or memfd, which may be closed afterwards.
    pub fn map_file(
        file: impl AsFd,
        offset: u64,
        len: usize,
        access: FileAccess,
    ) -> Result<Self, MemoryError> {
        let (mapped, range) = Mapped::file(file.as_fd(), offset, len, access)?;
        // SAFETY: `mapped` keeps the range mapped, and lends no reference.
        unsafe { Self::foreign(range, Box::new(mapped)) }
    }

    /// Memory that somebody else mapped. `owner` is dropped with it.
    ///
    /// # Safety
    /// Whenever the memory is accessed, `range` is mapped as it is now and no Rust reference to
    /// the bytes exists. A userfaultfd for it is registered before the first access, or the
    /// memory is [`renewed`](Self::renewed) afterwards.
    pub unsafe fn foreign(
        range: HostRange,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Self, MemoryError> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::contiguous(range, Layout::of(range)?, owner) })
    }

    /// # Safety
    /// As for [`foreign`](Self::foreign), and `layout` is that of `range`.
    unsafe fn contiguous(
        range: HostRange,
        layout: Layout,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let table = TranslationTable::contiguous(range, layout.page_size());
        let absence = Absence::if_worthwhile(range).map(Arc::new);
        Self::assemble(table, layout, std::iter::repeat(absence), owner)
    }

    /// `len` bytes of `memory` from `offset` on. Makes no system call.
    pub fn slice(memory: &Arc<Self>, offset: usize, len: usize) -> Result<Self, MemoryError> {
        let (layout, absences) = Self::cut([(&**memory, offset, len)])?;
        // The joints of a scatter list suit only the page size that it was made for.
        let is_scattered = memory.table.runs().len() > 1;
        let page_size = if is_scattered { memory.table.page_size() } else { layout.page_size() };
        let table = memory.table.slice(offset, len, page_size);
        let slice = Self::assemble(table, layout, absences, Box::new(Arc::clone(memory)));
        Ok(Self { collapsers: memory.collapsers.clone(), ..slice })
    }

    /// The same bytes, without what `memory` has learnt about its absent pages. That goes stale
    /// when a userfaultfd begins to supply them.
    pub fn renewed(memory: &Arc<Self>) -> Self {
        let mut last: Option<(&Arc<Absence>, Arc<Absence>)> = None;
        let absences = memory.extents.iter().map(|extent| {
            let old = extent.absence.as_ref()?;
            last.take_if(|(seen, _)| !Arc::ptr_eq(seen, old));
            Some(last.get_or_insert_with(|| (old, Arc::new(old.renewed()))).1.clone())
        });
        let (table, layout) = (memory.table.clone(), memory.layout.clone());
        Self::assemble(table, layout, absences, Box::new(Arc::clone(memory)))
    }

    /// Like [`renewed`](Self::renewed), for new memory that is about to be filled. Where it is a
    /// memfd with `MADV_HUGEPAGE`, [`expect_write`](Self::expect_write) on it or on its slices
    /// makes huge pages even if the host's `shmem_enabled` is `never`.
    pub fn for_filling(memory: &Arc<Self>) -> Self {
        let spans = memory.spans(0, memory.len()).into_iter().flatten();
        let collapsers = spans.filter_map(|(_, span)| Collapser::for_span(span)).collect();
        Self { collapsers: Some(collapsers), ..Self::renewed(memory) }
    }

    /// Says that all of this range is about to be written. It changes no byte.
    #[inline]
    pub fn expect_write(&self, offset: usize, len: usize) {
        for collapser in self.collapsers.as_deref().unwrap_or_default() {
            let spans = self.spans(offset, len).into_iter().flatten();
            spans.for_each(|(_, span)| collapser.prepare(span.range()));
        }
    }

    /// Ends what [`for_filling`](Self::for_filling) began, since a huge page can take long to find.
    pub fn end_filling(&self) {
        self.collapsers.as_deref().unwrap_or_default().iter().for_each(Collapser::stop);
    }

    /// Joins `parts` into one memory with a table of `page_size`, which begins `first_offset`
    /// bytes into the first. [`TranslationTable::scatter`] has the rules.
    pub fn scatter(
        parts: &[Part],
        page_size: PageSize,
        first_offset: usize,
    ) -> Result<Self, MemoryError> {
        let mut elements = Vec::with_capacity(parts.len());
        for Part { memory, offset, len } in parts {
            let ranges = memory.table.resolve(*offset, *len);
            elements.extend(ranges.ok_or_else(|| memory.out_of_bounds(*offset, *len))?);
            elements.extend((*len == 0).then(HostRange::default));
        }
        let table = TranslationTable::scatter(&elements, page_size, first_offset)?;
        let skips = std::iter::once(first_offset).chain(std::iter::repeat(0));
        let used =
            parts.iter().zip(skips).map(|(p, skip)| (&*p.memory, p.offset + skip, p.len - skip));
        let (layout, absences) = Self::cut(used)?;
        Ok(Self::assemble(table, layout, absences, Box::new(parts.to_vec())))
    }

    /// The mappings behind each `(memory, offset, len)`, one after another.
    fn cut<'a>(
        parts: impl IntoIterator<Item = (&'a Self, usize, usize)>,
    ) -> Result<(Layout, Vec<SharedAbsence>), MemoryError> {
        let (mut layout, mut absences) = (Layout::default(), Vec::new());
        for (memory, offset, len) in parts {
            for (at, span) in
                memory.spans(offset, len).ok_or_else(|| memory.out_of_bounds(offset, len))?
            {
                layout.mappings.push(span.mapping().clip(span.range()));
                absences.push(memory.extents[memory.extent_at(at)].absence.clone());
            }
        }
        Ok((layout, absences))
    }

    fn assemble(
        table: TranslationTable,
        layout: Layout,
        absences: impl IntoIterator<Item = SharedAbsence>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let mut end = 0;
        let extents = (layout.mappings().iter().zip(absences))
            .map(|(mapping, absence)| {
                end += mapping.range.len();
                Extent { end, absence: absence.filter(|_| Absence::applies_to(mapping)) }
            })
            .collect();
        assert_eq!(end, table.len(), "the table and the layout describe the same bytes");
        let readable = layout.mappings().iter().all(|mapping| mapping.readable);
        let writable = layout.is_writable();
        Self { table, layout, extents, readable, writable, collapsers: None, _owner: owner }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// The address of offset 0.
    pub fn start(&self) -> HostAddr {
        self.table.start()
    }

    /// The addresses, unless they are scattered.
    #[inline]
    pub fn range(&self) -> Option<HostRange> {
        self.table.runs().next().filter(|first| first.len() == self.len())
    }

    /// The mappings behind it, in order of offset.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The table that resolves every access.
    pub fn table(&self) -> &TranslationTable {
        &self.table
    }

    /// Whether all of it may be written.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Faults in every page on several threads, for writing if the memory is writable.
    pub fn prefault(&self) -> Result<(), MemoryError> {
        crate::prefault(&self.layout, if self.writable { Intent::Write } else { Intent::Read })
    }

    #[inline]
    fn extent_at(&self, offset: usize) -> usize {
        self.extents.partition_point(|extent| extent.end <= offset)
    }

    /// As much of `len` bytes at `offset` as one span holds. The offset must be in bounds.
    #[inline(always)]
    fn span_at(&self, offset: usize, len: usize) -> Span<'_> {
        let index = self.extent_at(offset);
        let (extent, mapping) = (&self.extents[index], &self.layout.mappings[index]);
        let range = self.table.at(offset).part(0, len.min(extent.end - offset));
        // SAFETY: the table and the layout describe the same bytes in the same order. Every
        // constructor has them kept mapped and free of references while `self` lives.
        unsafe { Span::new(range, mapping, extent.absence.as_deref()) }
    }

    /// Resolves an access into spans, each with its offset; `None` if it is out of bounds.
    #[inline]
    fn spans(&self, offset: usize, len: usize) -> Option<Spans<'_>> {
        self.table.contains(offset, len).then(|| Spans { memory: self, offset, end: offset + len })
    }

    #[inline]
    fn checked_spans(&self, offset: usize, len: usize) -> io::Result<Spans<'_>> {
        self.spans(offset, len).ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, self.out_of_bounds(offset, len))
        })
    }

    fn out_of_bounds(&self, offset: usize, len: usize) -> MemoryError {
        MemoryError::OutOfBounds { offset, len, size: self.len() }
    }
}

#[derive(Clone)]
struct Spans<'a> {
    memory: &'a Memory,
    offset: usize,
    end: usize,
}

impl<'a> Iterator for Spans<'a> {
    type Item = (usize, Span<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let at = self.offset;
        let span = (at < self.end).then(|| self.memory.span_at(at, self.end - at))?;
        self.offset += span.range().len();
        Some((at, span))
    }
}

impl TryFrom<Allocation> for Memory {
    type Error = MemoryError;

    fn try_from(allocation: Allocation) -> Result<Self, MemoryError> {
        // SAFETY: the allocation keeps its range mapped, and can lend no slice once it has moved.
        Ok(unsafe {
            Self::contiguous(allocation.range(), allocation.layout()?, Box::new(allocation))
        })
    }
}
