//! The end that gets the bytes.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::terms::TARGET_ACCESS;
use super::zeros::ZeroWorkers;
use super::{Channel, Chunk, ChunkError, Pinning, Record, Result, Terms};
use crate::Region;
use crate::memory::Memory;

/// Lets a [`Writer`](super::Writer) fill its memories. Once it is dropped, the peer cannot
/// touch them.
pub struct Target<'a> {
    channel: &'a mut Channel,
    parts: Vec<Arc<Memory>>,
    terms: Terms,
    workers: ZeroWorkers,
    regions: HashMap<Chunk, Region>,
    notes: VecDeque<Vec<u8>>,
}

impl<'a> Target<'a> {
    /// Agrees on terms with the peer, which creates a [`Writer`](super::Writer).
    pub fn new(channel: &'a mut Channel, parts: &[Arc<Memory>], pinning: Pinning) -> Result<Self> {
        Self::agree(channel, parts, pinning, false)
    }

    /// Like [`new`](Self::new), for memory that is all zero now. The writer then leaves out its
    /// zeros, so nothing is read here, which would allocate private hugetlb pages.
    pub fn zeroed(
        channel: &'a mut Channel,
        parts: &[Arc<Memory>],
        pinning: Pinning,
    ) -> Result<Self> {
        Self::agree(channel, parts, pinning, true)
    }

    fn agree(
        channel: &'a mut Channel,
        parts: &[Arc<Memory>],
        pinning: Pinning,
        zeroed: bool,
    ) -> Result<Self> {
        channel.queue_pair().carry_migration(true);
        let terms = Terms::negotiate(channel, parts, pinning, zeroed)?;
        let (regions, notes) = Default::default();
        let renew = if zeroed { Memory::for_filling } else { Memory::renewed };
        let parts = parts.iter().map(|part| Arc::new(renew(part))).collect();
        Ok(Self { channel, parts, terms, workers: ZeroWorkers::all(), regions, notes })
    }

    /// What the two ends agreed on.
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    /// The channel, for its settings and its end.
    pub fn channel(&mut self) -> &mut Channel {
        self.channel
    }

    /// Serves the writer until it sends a message. All that it wrote before is then in place.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        loop {
            if let Some(note) = self.notes.pop_front() {
                return Ok(note);
            }
            let message = self.channel.receive()?;
            let mut rest = &message[..];
            while !rest.is_empty() {
                let record;
                (record, rest) = Record::parse(rest)?;
                self.serve(record)?;
            }
        }
    }

    /// Sends a message to the writer.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.channel.send(&Record::Note(message).to_bytes())
    }

    fn serve(&mut self, record: Record<'_>) -> Result<()> {
        match record {
            Record::Register(chunk) => self.register(chunk)?,
            Record::Release(chunk) => {
                self.regions.remove(&chunk).ok_or(ChunkError::Protocol("a release of nothing"))?;
            }
            Record::Zero { part, range } => self.zero(part, range)?,
            Record::Copy { part, offset, bytes } => {
                self.terms.check(part, &(offset..offset.saturating_add(bytes.len())))?;
                self.parts[part].write_at(offset, bytes)?;
            }
            Record::Sync => {
                // The first round is over, and the next may be the one for which a guest is paused.
                if !self.regions.is_empty() {
                    self.parts.iter().for_each(|part| part.end_filling());
                }
                self.channel.send(&Record::Synced.to_bytes())?;
            }
            Record::Note(bytes) => self.notes.push_back(bytes.to_vec()),
            _ => return Err(ChunkError::Protocol("a record that only a target may send")),
        }
        Ok(())
    }

    fn register(&mut self, chunk: Chunk) -> Result<()> {
        if self.regions.len() >= self.terms.slots || self.regions.contains_key(&chunk) {
            return Err(ChunkError::Protocol("a registration beyond the pin budget"));
        }
        let region =
            self.terms.register(self.channel.domain(), &self.parts, chunk, TARGET_ACCESS)?;
        let grant = Record::Grant(chunk, region.remote(0));
        self.regions.insert(chunk, region);
        self.channel.send(&grant.to_bytes())
    }

    fn zero(&mut self, part: usize, range: Range<usize>) -> Result<()> {
        /// The most that is cleared between two signs of life.
        const MAX_CLEAR_LEN: usize = 256 << 20;
        self.terms.check(part, &range)?;
        let (memory, mut start) = (&self.parts[part], range.start);
        for absent in memory.absent_runs(range.clone()) {
            if !absent.is_empty() || absent.start - start >= MAX_CLEAR_LEN {
                self.workers.clear(memory, start..absent.start)?;
                start = absent.end;
            }
            self.channel.keep_alive()?;
        }
        self.workers.clear(memory, start..range.end)?;
        Ok(())
    }
}
