//! Makes several lanes look like one ordered queue.
//!
//! The sender numbers everything with tickets. A ticket *takes effect* when it is finished and all
//! lower ones have taken effect; that is when a piece's tail is stored.
//!
//! - A request on the first connection starts only when all lower tickets have taken effect.
//! - A piece on a lane starts once the last such request before it has taken effect (`after`).
//! - Pieces for the same address share a lane, and so keep their order. Only a tail lags behind, so
//!   a run that overlaps a held tail waits for it.
//!
//! Nothing waits for a higher ticket, and the lowest is always at the head of some lane, so an
//! honest sender cannot cause a deadlock.

use std::collections::{BTreeMap, VecDeque};

use crate::Violation;
use crate::lane::{MAX_LANES, Run};

/// How far a lane may run ahead of the slowest, which bounds the memory held in tails.
pub const WINDOW: u64 = 4096;

/// A set of streams, as bits: the first connection is 0, and lanes follow.
pub type Streams = u32;

/// Decides when tickets take effect, and which waiting streams may go on.
#[derive(Debug)]
pub struct Sequencer<Tail> {
    next: u64,
    /// From `next` on: the tails of tickets that have finished early.
    finished: VecDeque<Option<Tail>>,
    needs: [u64; MAX_LANES as usize + 1],
    waiting: Streams,
    ended: Streams,
    all: Streams,
}

impl<Tail> Sequencer<Tail> {
    /// For a connection with `lanes` lanes besides its first stream.
    pub fn new(lanes: usize) -> Self {
        let (needs, all) = ([0; MAX_LANES as usize + 1], (2 << lanes) - 1);
        Self { next: 0, finished: VecDeque::new(), needs, waiting: 0, ended: 0, all }
    }

    /// All tickets below this one have taken effect.
    pub fn next(&self) -> u64 {
        self.next
    }

    /// Whether `stream` may go on, given that it `needs` all tickets below that. If not, it waits,
    /// and a later [`finish`](Self::finish) names it.
    pub fn reach(&mut self, stream: usize, needs: u64) -> bool {
        if needs > self.next {
            self.needs[stream] = needs;
            self.waiting |= 1 << stream;
        }
        needs <= self.next
    }

    /// Finishes `ticket`, hands each tail that is now due to `store` in order, and returns the
    /// streams to wake.
    pub fn finish<E: From<Violation>>(
        &mut self,
        ticket: u64,
        tail: Tail,
        mut store: impl FnMut(Tail) -> Result<(), E>,
    ) -> Result<Streams, E> {
        let ahead = ticket.checked_sub(self.next).filter(|&ahead| ahead < WINDOW);
        let index =
            ahead.and_then(|ahead| usize::try_from(ahead).ok()).ok_or(Violation::Sequence)?;
        if self.finished.len() <= index {
            self.finished.resize_with(index + 1, || None);
        }
        if self.finished[index].replace(tail).is_some() {
            return Err(Violation::Sequence.into());
        }
        while let Some(tail) = self.finished.front_mut().and_then(Option::take) {
            store(tail)?;
            self.finished.pop_front();
            self.next += 1;
        }
        let woken = members(self.waiting)
            .filter(|&stream| self.needs[stream] <= self.next)
            .fold(0, |set, stream| set | 1 << stream);
        self.waiting &= !woken;
        Ok(woken)
    }

    /// The peer has closed `stream`.
    pub fn end(&mut self, stream: usize) {
        self.ended |= 1 << stream;
    }

    /// Whether something is overdue, unless other streams are about to bring it.
    pub fn is_expecting(&self) -> bool {
        self.waiting | self.ended != 0 || !self.finished.is_empty()
    }

    /// Whether nothing more can take effect: `Ok` after a disconnect, which may leave gaps behind
    /// the last completed request, and an error if all streams wait for each other.
    pub fn outcome(&self) -> Option<Result<(), Violation>> {
        let deadlock = Violation::Malformed("its requests wait for each other");
        (self.waiting | self.ended == self.all).then_some(if self.ended == 0 {
            Err(deadlock)
        } else {
            Ok(())
        })
    }
}

/// The streams in `set`.
pub fn members(mut set: Streams) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let stream = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(stream)
    })
}

/// Works out what each run of one lane has to wait for.
#[derive(Debug, Default)]
pub struct LaneOrder {
    /// Tails that may still be held, by start: their end and ticket. They never overlap.
    tails: BTreeMap<u64, (u64, u64)>,
    /// The same tails, oldest first: their ticket and start.
    by_age: VecDeque<(u64, u64)>,
    lowest_ticket: u64,
    /// The piece that is arriving, and how many of its runs have a tail.
    open: Option<(u64, u8)>,
}

impl LaneOrder {
    /// Takes the lane's next run. It may start once all tickets below the result have taken effect.
    /// `next` is any value that [`Sequencer::next`] has had.
    pub fn admit(&mut self, run: &Run, next: u64) -> Result<u64, Violation> {
        self.follow(run)?;
        let mut needs = run.after.max((run.ticket + 1).saturating_sub(WINDOW));
        self.forget_below(next.max(needs));
        let end = run.to.offset(run.len).addr;
        while let Some((&start, &(tail_end, ticket))) = self.tails.range(..end).next_back()
            && tail_end > run.to.addr
        {
            needs = needs.max(ticket + 1);
            // Later runs start after this one, so they need not wait for that tail again.
            self.tails.remove(&start);
        }
        if needs > run.ticket {
            return Err(Violation::Sequence);
        }
        if run.held > 0 {
            let start = end - run.held as u64;
            self.tails.insert(start, (end, run.ticket));
            self.by_age.push_back((run.ticket, start));
        }
        Ok(needs)
    }

    fn follow(&mut self, run: &Run) -> Result<(), Violation> {
        let (ticket, mut tails) = self.open.take().unwrap_or((run.ticket, 0));
        tails += u8::from(run.held > 0);
        // A tail is shorter than a page, so at most one boundary between runs falls in it.
        if run.ticket != ticket || ticket < self.lowest_ticket || tails > 2 {
            return Err(Violation::Sequence);
        }
        self.lowest_ticket = ticket + u64::from(run.last);
        self.open = (!run.last).then_some((ticket, tails));
        Ok(())
    }

    fn forget_below(&mut self, next: u64) {
        while let Some(&(ticket, start)) = self.by_age.front()
            && ticket < next
        {
            self.by_age.pop_front();
            if self.tails.get(&start).is_some_and(|tail| tail.1 == ticket) {
                self.tails.remove(&start);
            }
        }
    }
}
