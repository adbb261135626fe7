//! A registered ring through which bytes are copied on their way to a Write.

use super::Result;
use crate::memory::{Memory, Pages};
use crate::{Access, Domain, Error, LocalSlice, Region};

/// The ring is filled without gaps and Writes complete in order, so the bytes in flight are
/// exactly those before `next`.
pub(super) struct Staging {
    ring: Region,
    next: usize,
    buffer: Vec<u8>,
}

impl Staging {
    pub(super) fn new(domain: &Domain, len: usize) -> Result<Self> {
        let memory = Memory::allocate(len, Pages::Plain).map_err(Error::from)?;
        Ok(Self { ring: domain.register(memory, Access::empty())?, next: 0, buffer: Vec::new() })
    }

    /// The most that [`stage`](Self::stage) takes now. Short pieces let copying and sending overlap.
    pub(super) fn room(&self, in_flight_bytes: usize) -> usize {
        let len = self.ring.memory().len();
        (len - in_flight_bytes).min(len - self.next).min(len / 16)
    }

    /// Copies `len` bytes at `offset` of `memory` into the ring.
    pub(super) fn stage(
        &mut self,
        memory: &Memory,
        offset: usize,
        len: usize,
    ) -> Result<LocalSlice> {
        self.buffer.clear();
        memory.append_to(offset, len, &mut self.buffer)?;
        self.ring.memory().write_at(self.next, &self.buffer)?;
        let staged = self.ring.slice(self.next..self.next + len);
        self.next = (self.next + len) % self.ring.memory().len();
        Ok(staged)
    }
}
