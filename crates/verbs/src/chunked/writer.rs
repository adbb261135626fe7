//! The end that has the bytes.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::channel::PAYLOAD_LEN;
use super::ledger::{Ledger, Route};
use super::queues::MAX_WRITES;
use super::record::OVERHEAD;
use super::staging::Staging;
use super::zeros::ZeroWorkers;
use super::{Channel, Chunk, ChunkError, Pinning, Record, Result, Terms};
use crate::memory::Memory;
use crate::{Access, Region};

/// The longest Write. Each completion is a sign of life, so a slow link needs short ones.
const MAX_WRITE_LEN: usize = 4 << 20;
/// The most bytes in posted Writes, and again in those that wait to be posted.
const MAX_IN_FLIGHT_BYTES: usize = Writer::BACKLOG as usize * MAX_WRITE_LEN;
/// The most bytes in flight once Writes are staged: 100 Gbit/s at a round trip of 0.3 ms.
const STAGING_LEN: usize = 4 << 20;
/// The bytes that are searched for zeros between two looks at the completions.
const SEARCH_LEN: usize = 64 << 20;

/// What a [`Writer`] has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes whose RDMA Writes have completed.
    pub written_bytes: u64,
    /// Bytes that went through the channel's own buffers.
    pub copied_bytes: u64,
    /// Zeros that took a short message, or none.
    pub zeroed_bytes: u64,
    /// Chunks registered, at each end.
    pub registrations: u64,
    /// Chunks released to make room.
    pub evictions: u64,
    /// The most bytes that were registered at once, besides the channel's 2 MiB.
    pub peak_registered_bytes: u64,
}

/// Bytes of one chunk, by their offset in it.
struct Piece {
    chunk: Chunk,
    range: Range<usize>,
}

/// Copies ranges of its memories to the same places of a [`Target`](super::Target)'s.
pub struct Writer<'a> {
    channel: &'a mut Channel,
    parts: Vec<Arc<Memory>>,
    terms: Terms,
    ledger: Ledger,
    /// For each memory, the offset from which the target's is known to be zero.
    zero_from: Vec<usize>,
    workers: ZeroWorkers,
    regions: HashMap<Chunk, Region>,
    /// Once it is there, Writes read from it and no longer from `regions`.
    staging: Option<Staging>,
    registered_bytes: u64,
    /// Chunks that are asked for and not yet granted.
    asked: usize,
    queued: VecDeque<Piece>,
    queued_bytes: usize,
    /// Each Write's length, and its chunk if it is the last of a piece.
    in_flight: VecDeque<(usize, Option<Chunk>)>,
    in_flight_bytes: usize,
    /// Records that wait for more to share their Send.
    outbox: Vec<u8>,
    notes: VecDeque<Vec<u8>>,
    awaits_sync: bool,
    must_pin_all: bool,
    counters: Counters,
}

impl<'a> Writer<'a> {
    /// A heartbeat may queue behind this many Writes, each of which may take the writer's whole
    /// patience. So give the target that many times as much while memory moves.
    pub const BACKLOG: u32 = 8;

    /// Agrees on terms with the peer, which creates a [`Target`](super::Target).
    pub fn new(channel: &'a mut Channel, parts: &[Arc<Memory>], pinning: Pinning) -> Result<Self> {
        let terms = Terms::negotiate(channel, parts, pinning, false)?;
        channel.queue_pair().carry_migration(false);
        channel.queue_pair().lend_pages(true);
        Ok(Self {
            channel,
            parts: parts.iter().map(|part| Arc::new(Memory::renewed(part))).collect(),
            ledger: Ledger::new(terms.slots, terms.chunk_len),
            zero_from: parts.iter().map(|part| if terms.zeroed { 0 } else { part.len() }).collect(),
            workers: ZeroWorkers::half(),
            regions: HashMap::new(),
            staging: None,
            registered_bytes: 0,
            asked: 0,
            queued: VecDeque::new(),
            queued_bytes: 0,
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            outbox: Vec::new(),
            notes: VecDeque::new(),
            awaits_sync: false,
            must_pin_all: terms.pin_all,
            counters: Counters::default(),
            terms,
        })
    }

    /// What the two ends agreed on.
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    /// The memories, with proofs of zeros that are made anew for this transfer.
    pub fn parts(&self) -> &[Arc<Memory>] {
        &self.parts
    }

    /// What has been done so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The channel, for its settings and its end.
    pub fn channel(&mut self) -> &mut Channel {
        self.channel
    }

    /// Starts copying `range` of memory `part`. It is read some time before the next
    /// [`sync`](Self::sync) returns, and may change meanwhile. Until [`freeze`](Self::freeze), a
    /// socket may have the pages on loan: after a failure the peer may get what they hold later.
    pub fn write(&mut self, part: usize, range: Range<usize>) -> Result<()> {
        let pieces = self.terms.split(part, range)?;
        if std::mem::take(&mut self.must_pin_all) {
            self.pin_all()?;
        }
        for (chunk, piece) in pieces {
            for start in piece.clone().step_by(SEARCH_LEN) {
                self.write_in(chunk, start..piece.end.min(start + SEARCH_LEN))?;
                self.channel.poll()?;
                self.wait_until(|w| {
                    w.queued.len() < MAX_WRITES && w.queued_bytes <= MAX_IN_FLIGHT_BYTES
                })?;
            }
        }
        Ok(())
    }

    /// Zeroes each `(part, range)` at the target without reading it here, and syncs.
    pub fn clear(&mut self, ranges: impl IntoIterator<Item = (usize, Range<usize>)>) -> Result<()> {
        self.wait_until(|writer| writer.queued.is_empty())?;
        for (part, range) in ranges {
            self.terms.check(part, &range)?;
            self.zero(part, range)?;
            // Finding the ranges may take the caller a while.
            self.channel.poll()?;
        }
        // Otherwise a later Write could land before the target has got to the zeros.
        self.sync()
    }

    /// Waits until everything so far is in the target's memory.
    pub fn sync(&mut self) -> Result<()> {
        self.start_sync()?;
        self.finish_sync()
    }

    /// The first half of [`sync`](Self::sync). A message may follow it without a round trip.
    pub fn start_sync(&mut self) -> Result<()> {
        self.wait_until(|writer| !writer.awaits_sync)?;
        self.awaits_sync = true;
        self.send_behind_writes(&Record::Sync)
    }

    /// Waits until everything before [`start_sync`](Self::start_sync) is in the target's memory.
    pub fn finish_sync(&mut self) -> Result<()> {
        self.wait_until(|writer| !writer.awaits_sync && writer.in_flight.is_empty())
    }

    /// Whether the device may still read the memories.
    pub fn is_reading(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// From now on Writes carry copies of the bytes, and this end registers no more chunks.
    ///
    /// A NIC keeps reading a pinned page after the program has discarded it and written to its
    /// successor. So call this before sending anything again from memory that may be discarded.
    pub fn stage_writes(&mut self) -> Result<()> {
        self.sync()?;
        // The ring is filled again as soon as a Write has completed.
        self.channel.queue_pair().lend_pages(false);
        let Terms { slots, chunk_len, .. } = self.terms;
        let len = slots.saturating_mul(chunk_len).min(STAGING_LEN);
        // The ring takes the place of chunks, so that the pin budget holds.
        let mut freed = 0;
        self.regions.retain(|_, region| {
            let stays = freed >= len;
            freed += if stays { 0 } else { region.memory().len() };
            stays
        });
        self.staging = None;
        self.staging = Some(Staging::new(self.channel.domain(), len)?);
        self.registered_bytes -= freed as u64;
        Ok(())
    }

    /// From now on neither end registers or releases anything: what falls outside the registered
    /// chunks is copied through the channel. No more pages are lent. Call it before pausing a guest.
    pub fn freeze(&mut self) -> Result<()> {
        self.channel.queue_pair().lend_pages(false);
        self.ledger.freeze();
        (self.must_pin_all, self.workers) = (false, ZeroWorkers::ALONE);
        self.wait_until(|writer| writer.asked == 0)
    }

    /// Sends a message, which the target gets once everything so far is in its memory.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.send_behind_writes(&Record::Note(message))
    }

    /// Waits for the target's next message.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        self.wait_until(|writer| !writer.notes.is_empty())?;
        Ok(self.notes.pop_front().unwrap_or_default())
    }

    fn pin_all(&mut self) -> Result<()> {
        for chunk in self.terms.chunks() {
            self.ledger.reserve(chunk);
            self.register(chunk)?;
            self.channel.poll()?;
        }
        self.wait_until(|writer| writer.asked == 0)
    }

    fn write_in(&mut self, chunk: Chunk, range: Range<usize>) -> Result<()> {
        let (memory, zero_from) = (&self.parts[chunk.part], &mut self.zero_from[chunk.part]);
        let is_first = range.start >= std::mem::replace(zero_from, range.end.max(*zero_from));
        let mut gaps = Vec::new();
        if is_first {
            gaps = self.workers.zero_runs(memory, range.clone());
        } else if !self.ledger.holds(chunk) && self.workers.is_zero(memory, range.clone())? {
            return self.zero(chunk.part, range);
        }
        let zeros: usize = gaps.iter().map(Range::len).sum();
        self.counters.zeroed_bytes += zeros as u64;
        let (mut start, mut more) = (range.start, range.len() - zeros);
        for gap in gaps.into_iter().chain(std::iter::once(range.end..range.end)) {
            if start < gap.start {
                more -= gap.start - start;
                self.route(chunk, start..gap.start, more)?;
            }
            start = gap.end;
        }
        Ok(())
    }

    fn route(&mut self, chunk: Chunk, range: Range<usize>, more: usize) -> Result<()> {
        loop {
            match self.ledger.admit(chunk, range.len(), more) {
                Route::Write => break,
                Route::Copy => return self.copy(chunk.part, range),
                Route::Wait => self.channel.wait().and_then(|()| self.advance())?,
                Route::Register { evict } => {
                    evict.map_or(Ok(()), |idle| self.release(idle))?;
                    break self.register(chunk)?;
                }
            }
        }
        let start = chunk.index * self.terms.chunk_len;
        self.queued_bytes += range.len();
        self.queued.push_back(Piece { chunk, range: range.start - start..range.end - start });
        Ok(())
    }

    /// Asks first, so that both ends register at the same time.
    fn register(&mut self, chunk: Chunk) -> Result<()> {
        self.queue_record(&Record::Register(chunk))?;
        self.flush_outbox()?;
        self.asked += 1;
        self.counters.registrations += 1;
        if self.staging.is_some() {
            return Ok(());
        }
        let domain = self.channel.domain();
        let region = self.terms.register(domain, &self.parts, chunk, Access::empty())?;
        self.registered_bytes += region.memory().len() as u64;
        self.regions.insert(chunk, region);
        let peak = &mut self.counters.peak_registered_bytes;
        *peak = self.registered_bytes.max(*peak);
        Ok(())
    }

    fn release(&mut self, chunk: Chunk) -> Result<()> {
        let len = self.regions.remove(&chunk).map_or(0, |region| region.memory().len());
        self.registered_bytes -= len as u64;
        self.counters.evictions += 1;
        self.queue_record(&Record::Release(chunk))
    }

    fn zero(&mut self, part: usize, range: Range<usize>) -> Result<()> {
        self.counters.zeroed_bytes += range.len() as u64;
        if range.is_empty() || range.start >= self.zero_from[part] {
            return Ok(());
        }
        self.queue_record(&Record::Zero { part, range })
    }

    fn copy(&mut self, part: usize, range: Range<usize>) -> Result<()> {
        const STEP: usize = PAYLOAD_LEN - OVERHEAD;
        let mut bytes = Vec::new();
        for offset in range.clone().step_by(STEP) {
            bytes.clear();
            self.parts[part].append_to(offset, STEP.min(range.end - offset), &mut bytes)?;
            self.queue_record(&Record::Copy { part, offset, bytes: &bytes })?;
        }
        self.counters.copied_bytes += range.len() as u64;
        Ok(())
    }

    fn queue_record(&mut self, record: &Record<'_>) -> Result<()> {
        if self.outbox.len() + OVERHEAD + record.payload().len() > PAYLOAD_LEN {
            self.flush_outbox()?;
        }
        record.append_to(&mut self.outbox);
        Ok(())
    }

    fn flush_outbox(&mut self) -> Result<()> {
        if !self.outbox.is_empty() {
            self.channel.send(&self.outbox)?;
            self.outbox.clear();
        }
        Ok(())
    }

    fn send_behind_writes(&mut self, record: &Record<'_>) -> Result<()> {
        self.wait_until(|writer| writer.queued.is_empty())?;
        self.queue_record(record)?;
        self.flush_outbox()
    }

    fn wait_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        self.advance()?;
        while !done(self) {
            self.channel.wait()?;
            self.advance()?;
        }
        Ok(())
    }

    /// Takes in what the channel has gathered, and posts what may go now.
    fn advance(&mut self) -> Result<()> {
        for (len, finished) in self.in_flight.drain(..self.channel.take_completed_writes()) {
            self.in_flight_bytes -= len;
            self.counters.written_bytes += len as u64;
            finished.into_iter().for_each(|chunk| self.ledger.finish(chunk));
        }
        while let Some(message) = self.channel.try_receive() {
            self.handle_reply(&message).ok_or(ChunkError::Protocol("an answer to nothing"))?;
        }
        while self.in_flight.len() < MAX_WRITES
            && self.in_flight_bytes < MAX_IN_FLIGHT_BYTES
            && let Some(Piece { chunk, range }) = self.queued.front_mut()
            && let Some(to) = self.ledger.grant(*chunk)
        {
            let (start, mut len) = (range.start, range.len().min(MAX_WRITE_LEN));
            let from = match (&mut self.staging, self.regions.get(chunk)) {
                (Some(staging), _) if staging.room(self.in_flight_bytes) > 0 => {
                    len = len.min(staging.room(self.in_flight_bytes));
                    let offset = chunk.index * self.terms.chunk_len + start;
                    staging.stage(&self.parts[chunk.part], offset, len)?
                }
                (None, Some(region)) => region.slice(start..start + len),
                _ => break,
            };
            self.channel.write(from, to.offset(start))?;
            range.start += len;
            let finished = (range.start == range.end).then_some(*chunk);
            if finished.is_some() {
                self.queued.pop_front();
            }
            self.in_flight.push_back((len, finished));
            self.in_flight_bytes += len;
            self.queued_bytes -= len;
        }
        Ok(())
    }

    fn handle_reply(&mut self, message: &[u8]) -> Option<()> {
        match Record::parse(message).ok()? {
            (Record::Grant(chunk, at), []) => {
                self.ledger.granted(chunk, at)?;
                self.asked -= 1;
            }
            (Record::Synced, []) if self.awaits_sync => self.awaits_sync = false,
            (Record::Note(bytes), []) => self.notes.push_back(bytes.to_vec()),
            _ => return None,
        }
        Some(())
    }
}
