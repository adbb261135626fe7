//! Loads and stores on bytes that others may be changing. All raw access to a `Memory` is here.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use crate::absent::Absence;
use crate::{HostRange, Intent, Mapping, PageSize, fault, scan};

/// Bytes within one mapping that stay mapped for `'a`, and to which no Rust reference exists.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span<'a> {
    range: HostRange,
    mapping: &'a Mapping,
    absence: Option<&'a Absence>,
}

impl<'a> Span<'a> {
    /// # Safety
    /// `range` is in `mapping`, which is true for `'a`, and no Rust reference to the bytes exists.
    pub(crate) unsafe fn new(
        range: HostRange,
        mapping: &'a Mapping,
        absence: Option<&'a Absence>,
    ) -> Self {
        Self { range, mapping, absence }
    }

    pub(crate) fn range(self) -> HostRange {
        self.range
    }

    pub(crate) fn mapping(self) -> &'a Mapping {
        self.mapping
    }

    pub(crate) fn absence(self) -> Option<&'a Absence> {
        self.absence
    }

    /// The bytes that are also in `range`.
    pub(crate) fn clip(self, range: HostRange) -> Self {
        Self { range: self.range.intersection(range), ..self }
    }

    /// Readies the bytes for loads.
    pub(crate) fn load(self) -> io::Result<Loadable<'a>> {
        allow(self.mapping.readable, "the memory is not readable")?;
        fault::guard(self.mapping, self.range, Intent::Read)?;
        Ok(Loadable(self.range, PhantomData))
    }

    /// Readies the bytes for stores.
    pub(crate) fn store(self) -> io::Result<Storable<'a>> {
        let storable = self.store_backed()?;
        fault::guard(self.mapping, self.range, Intent::Write)?;
        Ok(storable)
    }

    /// Readies bytes for stores whose pages have just been written or guarded.
    pub(crate) fn store_backed(self) -> io::Result<Storable<'a>> {
        allow(self.mapping.writable, "the memory is read-only")?;
        Ok(Storable(self.range, PhantomData))
    }
}

pub(crate) fn allow(allowed: bool, otherwise: &'static str) -> io::Result<()> {
    if allowed { Ok(()) } else { Err(io::Error::new(io::ErrorKind::PermissionDenied, otherwise)) }
}

/// A span that is readable and backed.
#[derive(Clone, Copy)]
pub(crate) struct Loadable<'a>(HostRange, PhantomData<&'a ()>);

impl Loadable<'_> {
    pub(crate) fn copy_to(self, buffer: &mut [u8]) {
        assert_eq!(buffer.len(), self.0.len());
        // SAFETY: the span is readable, and cannot overlap `buffer`, which is a reference.
        unsafe {
            buffer.as_mut_ptr().copy_from_nonoverlapping(self.0.start().as_ptr(), buffer.len())
        }
    }

    pub(crate) fn append_to(self, buffer: &mut Vec<u8>) {
        let len = self.0.len();
        buffer.reserve(len);
        // SAFETY: the span is readable, there is room for it, and the copy initialises that room.
        unsafe {
            let end = buffer.as_mut_ptr().add(buffer.len());
            end.copy_from_nonoverlapping(self.0.start().as_ptr(), len);
            buffer.set_len(buffer.len() + len);
        }
    }

    /// Cuts the span at page boundaries into stretches, and tells `visit` which are zero.
    pub(crate) fn classify<E>(
        self,
        visit: &mut impl FnMut(HostRange, bool) -> Result<(), E>,
    ) -> Result<(), E> {
        let (range, base) = (self.0, PageSize::base());
        let whole = range.align_inward(base);
        let head = HostRange::between(range.start(), whole.start());
        let tail = HostRange::between(whole.end(), range.end());
        // SAFETY: both edges are parts of the span, which is readable.
        let is_zero = |edge: HostRange| unsafe { scan::is_zero(edge.start().as_ptr(), edge.len()) };

        if !head.is_empty() {
            visit(head, is_zero(head))?;
        }
        let mut rest = whole;
        while !rest.is_empty() {
            let mut count = rest.pages(base).min(1 << scan::BATCH_ORDER);
            // SAFETY: these are whole pages of the span, which is readable.
            let mut bits = unsafe { scan::zero_pages(rest.start().as_ptr(), base.bytes(), count) };
            while count > 0 {
                let zero = bits & 1 == 1;
                let alike = if zero { bits.trailing_ones() } else { bits.trailing_zeros() };
                let pages = count.min(alike as usize);
                visit(rest.part(0, pages * base.bytes()), zero)?;
                rest = rest.part(pages * base.bytes(), usize::MAX);
                (bits, count) = (bits.unbounded_shr(alike), count - pages);
            }
        }
        if tail.is_empty() { Ok(()) } else { visit(tail, is_zero(tail)) }
    }
}

/// A span that is writable and backed.
#[derive(Clone, Copy)]
pub(crate) struct Storable<'a>(HostRange, PhantomData<&'a ()>);

impl<'a> Storable<'a> {
    pub(crate) fn copy_from(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.0.len());
        // SAFETY: the span is writable, and cannot overlap `bytes`, which is a reference.
        unsafe { self.0.start().as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Stores in rising order, each store after all earlier ones, and no aligned word in pieces.
    pub(crate) fn release_from(self, mut bytes: &[u8]) {
        assert_eq!(bytes.len(), self.0.len());
        let mut at = self.0.start().as_ptr();
        while let Some(&first) = bytes.first() {
            let aligned = |width| at.addr().is_multiple_of(width);
            // SAFETY: each store is aligned, and within the span as it is no wider than `bytes`.
            let width = unsafe {
                if let Some(&word) = bytes.first_chunk().filter(|_| aligned(8)) {
                    AtomicU64::from_ptr(at.cast())
                        .store(u64::from_ne_bytes(word), Ordering::Release);
                    word.len()
                } else if let Some(&word) = bytes.first_chunk().filter(|_| aligned(4)) {
                    AtomicU32::from_ptr(at.cast())
                        .store(u32::from_ne_bytes(word), Ordering::Release);
                    word.len()
                } else if let Some(&word) = bytes.first_chunk().filter(|_| aligned(2)) {
                    AtomicU16::from_ptr(at.cast())
                        .store(u16::from_ne_bytes(word), Ordering::Release);
                    word.len()
                } else {
                    AtomicU8::from_ptr(at).store(first, Ordering::Release);
                    1
                }
            };
            (at, bytes) = (at.wrapping_add(width), &bytes[width..]);
        }
    }

    pub(crate) fn fill_with_zeros(self) {
        // SAFETY: the span is writable.
        unsafe { self.0.start().as_ptr().write_bytes(0, self.0.len()) }
    }

    /// The span as a word, if it is exactly one and aligned.
    pub(crate) fn as_atomic(self) -> Option<&'a AtomicU64> {
        let word = self.0.start().as_ptr().cast::<u64>();
        // SAFETY: the word is aligned, writable, and mapped for `'a`.
        (self.0.len() == size_of::<u64>() && word.is_aligned())
            .then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}
