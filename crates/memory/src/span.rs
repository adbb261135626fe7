//! Loads and stores on bytes that others may be changing. All raw access to a `Memory` is here.
//!
//! A racing `ptr::copy` is undefined, and a compiler may really replace a later load of the copy
//! by one of the original, after the value was checked. So bytes move only by atomics, or by calls
//! that the compiler cannot see into. Their machine code acts like a relaxed atomic access to each
//! byte, which is all that we rely on. Rust's model does not yet cover racing atomics of different
//! widths; every processor that Linux runs on does, and vm-memory counts on that too.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering, fence};

use crate::absent::Absence;
use crate::{Backing, HostRange, Intent, Mapping, PageSize, fault, scan};

/// `function`, without the compiler's knowledge of which one it is.
#[inline(always)]
fn opaque<F: Copy>(function: &'static F) -> F {
    // SAFETY: a reference is valid for reads.
    unsafe { std::ptr::read_volatile(function) }
}

/// # Safety
/// That of [`std::ptr::copy_nonoverlapping`], except that others may access the bytes meanwhile.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        opaque(&(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _))(to.cast(), from.cast(), len)
    };
}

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

    /// Whether it lies in one page, of a mapping whose rights the kernel has told.
    #[inline]
    pub(crate) fn is_one_known_page(self) -> bool {
        let page = self.mapping.page_size;
        self.range.start().offset_in(page) + self.range.len() <= page.bytes()
            && self.mapping.backing != Backing::Unknown
    }

    /// Readies the bytes for loads.
    #[inline]
    pub(crate) fn load(self) -> io::Result<Loadable<'a>> {
        allow(self.mapping.readable, "the memory is not readable")?;
        fault::guard(self.mapping, self.range, Intent::Read)?;
        Ok(Loadable(self.range, PhantomData))
    }

    /// Readies the bytes for stores.
    #[inline]
    pub(crate) fn store(self) -> io::Result<Storable<'a>> {
        let storable = self.store_backed()?;
        fault::guard(self.mapping, self.range, Intent::Write)?;
        Ok(storable)
    }

    /// Readies bytes for stores whose pages have just been written or guarded.
    #[inline]
    pub(crate) fn store_backed(self) -> io::Result<Storable<'a>> {
        allow(self.mapping.writable, "the memory is read-only")?;
        Ok(Storable(self.range, PhantomData))
    }
}

#[inline]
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
        unsafe { copy(self.0.start().as_ptr(), buffer.as_mut_ptr(), buffer.len()) }
    }

    pub(crate) fn append_to(self, buffer: &mut Vec<u8>) {
        let len = self.0.len();
        buffer.reserve(len);
        // SAFETY: the span is readable, there is room for it, and the copy initialises that room.
        unsafe {
            copy(self.0.start().as_ptr(), buffer.as_mut_ptr().add(buffer.len()), len);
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
        unsafe { copy(bytes.as_ptr(), self.0.start().as_ptr(), bytes.len()) }
    }

    /// Copies after all earlier stores, and the last 8 bytes after the others.
    pub(crate) fn publish(self, bytes: &[u8]) {
        let (body, tail) = bytes.split_at(bytes.len().saturating_sub(size_of::<u64>()));
        fence(Ordering::Release);
        Self(self.0.part(0, body.len()), self.1).copy_from(body);
        Self(self.0.part(body.len(), usize::MAX), self.1).release_from(tail);
    }

    /// Stores in rising order, each store after all earlier ones, and no aligned word in pieces.
    fn release_from(self, mut bytes: &[u8]) {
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
        let memset = opaque(&(libc::memset as unsafe extern "C" fn(_, _, _) -> _));
        // SAFETY: the span is writable.
        unsafe { memset(self.0.start().as_ptr().cast(), 0, self.0.len()) };
    }

    /// The span as a word, if it is exactly one and aligned.
    pub(crate) fn as_atomic(self) -> Option<&'a AtomicU64> {
        let word = self.0.start().as_ptr().cast::<u64>();
        // SAFETY: the word is aligned, writable, and mapped for `'a`.
        (self.0.len() == size_of::<u64>() && word.is_aligned())
            .then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}
