//! Reading and writing a [`Memory`]. A write that fails has changed nothing.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Memory;
use crate::span::{Storable, allow};
use crate::{Source, Target};

impl Memory {
    /// Fills `buffer` from `offset` on.
    pub fn read_at(&self, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        for (at, span) in self.checked_spans(offset, buffer.len())? {
            span.load()?.copy_to(&mut buffer[at - offset..][..span.range().len()]);
        }
        Ok(())
    }

    /// Copies `len` bytes at `offset` to the end of `buffer`, which an error leaves as it was.
    pub fn append_to(&self, offset: usize, len: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
        let before = buffer.len();
        (self.checked_spans(offset, len)?)
            .try_for_each(|(_, span)| span.load().map(|bytes| bytes.append_to(buffer)))
            .inspect_err(|_| buffer.truncate(before))
    }

    /// Copies `bytes` to `offset`, in no particular order.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.store(offset, bytes, Storable::copy_from)
    }

    /// Like [`write_at`](Self::write_at), for a reader that polls: everything written earlier is
    /// visible first, the last 8 bytes land last, and the last byte never before the others.
    pub fn publish(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.store(offset, bytes, Storable::publish)
    }

    /// Like [`publish`](Self::publish), where the kernel has just written the byte before
    /// `offset`. If `bytes` stay in that byte's page, it is known to be backed.
    pub fn publish_after_receive(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let len = bytes.len() + 1;
        let with_byte_before = offset.checked_sub(1).and_then(|at| self.spans(at, len)?.next());
        match with_byte_before {
            Some((_, span))
                if self.writable && span.range().len() == len && span.is_one_known_page() =>
            {
                span.clip(span.range().part(1, len)).store_backed()?.publish(bytes);
                Ok(())
            }
            _ => self.publish(offset, bytes),
        }
    }

    /// Adds to the aligned word at `offset`, wrapping around, and returns what it held.
    pub fn fetch_add(&self, offset: usize, addend: u64) -> io::Result<u64> {
        Ok(self.word(offset)?.fetch_add(addend, Ordering::SeqCst))
    }

    /// Stores `new` in the aligned word at `offset` if it holds `expected`; returns what it held.
    pub fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> io::Result<u64> {
        let word = self.word(offset)?;
        let (Ok(held) | Err(held)) =
            word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst);
        Ok(held)
    }

    /// The bytes as pieces for [`send`](crate::send); `None` if out of bounds or not readable.
    pub fn sources(&self, offset: usize, len: usize) -> Option<impl Iterator<Item = Source<'_>>> {
        Some(self.spans(offset, len).filter(|_| self.readable)?.map(|(_, span)| Source::of(span)))
    }

    /// The bytes as pieces for [`receive`](crate::receive); `None` if out of bounds or read-only.
    pub fn targets(&self, offset: usize, len: usize) -> Option<impl Iterator<Item = Target<'_>>> {
        Some(self.spans(offset, len).filter(|_| self.writable)?.map(|(_, span)| Target::of(span)))
    }

    pub(super) fn check_writable(&self) -> io::Result<()> {
        allow(self.writable, "the memory is read-only")
    }

    /// Stores nothing until all the pages are known to be backed.
    fn store<'a>(
        &'a self,
        offset: usize,
        bytes: &[u8],
        store: impl Fn(Storable<'a>, &[u8]),
    ) -> io::Result<()> {
        self.check_writable()?;
        let spans = self.checked_spans(offset, bytes.len())?;
        spans.clone().try_for_each(|(_, span)| span.store().map(drop))?;
        for (at, span) in spans {
            store(span.store_backed()?, &bytes[at - offset..][..span.range().len()]);
        }
        Ok(())
    }

    fn word(&self, offset: usize) -> io::Result<&AtomicU64> {
        self.check_writable()?;
        let first = self.checked_spans(offset, size_of::<u64>())?.next();
        let word = first.map(|(_, span)| span.store()).transpose()?.and_then(Storable::as_atomic);
        word.ok_or_else(|| {
            let message = format!("the address at offset {offset} is not a multiple of 8");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    }
}
