//! Gets queued work to its writer, at once for a dialogue and in batches for a flood.
//!
//! - For the first few requests after the peer has been heard, the posting thread sends by itself.
//! - After those, the stream's thread is woken, and gathers whatever has come by then.
//! - In a flood of short Writes, lanes wait for a worthwhile batch: a wake-up for each page would
//!   cost more than the page. Any other request releases them, and so does a timer.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use pageferry_iwarp::Control;
use pageferry_iwarp::order::members;

use super::outbox::{Cargo, Job, SHORT, Short};
use super::{FIRST, Flow, Link};
use crate::soft::fault::Outcome;

const DIRECT_SENDS: u32 = 3;
/// Short Writes on lanes, with no word from the peer, that make a flood.
const FLOOD: u32 = 32;

pub(super) const MAX_HOLD: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Kicks {
    /// The streams that have new work and have not been told.
    untold: AtomicU32,
    /// Both since the peer was last heard.
    sent_directly: AtomicU32,
    short_writes: AtomicU32,
    /// Some lane may hold jobs back, and the first stream's task keeps the timer.
    holding: AtomicBool,
}

/// Counts up to `limit`, and says whether it was below that.
fn count_up(counter: &AtomicU32, limit: u32) -> bool {
    counter.fetch_update(Relaxed, Relaxed, |count| (count < limit).then_some(count + 1)).is_ok()
}

impl Link {
    /// Queues a job until the next [`kick`](Self::kick). Returns 1 if it is going to report a copy.
    pub(in crate::soft) fn enqueue(
        &self,
        stream: usize,
        job: Job,
        cargo: Cargo<'_>,
        short: Short,
    ) -> Outcome<usize> {
        let mut outbox = self.lanes[stream].outbox.lock();
        let before = outbox.bytes;
        let awaited = outbox.push(job, cargo, short, 2 * self.share)?;
        let may_wait = !awaited || short == Short::Hold && outbox.bytes - before <= SHORT;
        let floods = stream != FIRST && may_wait && !count_up(&self.kicks.short_writes, FLOOD);
        if floods && outbox.bytes < self.share {
            drop(outbox);
            if !self.kicks.holding.load(Acquire) && !self.kicks.holding.swap(true, AcqRel) {
                self.first_task().wake();
            }
            return Ok(awaited.into());
        }
        // If it was released before, its writer is on the way.
        if outbox.release() {
            self.kicks.untold.fetch_or(1 << stream, AcqRel);
        }
        drop(outbox);
        if self.is_holding() {
            self.release_lanes();
        }
        Ok(awaited.into())
    }

    /// Queues a control message until the next [`kick`](Self::kick).
    pub(in crate::soft) fn say(&self, control: Control) {
        self.controls.lock().push(control);
        self.kicks.untold.fetch_or(1 << FIRST, AcqRel);
    }

    pub(in crate::soft) fn needs_kick(&self) -> bool {
        self.kicks.untold.load(Acquire) != 0
    }

    /// Gets queued work going. The caller holds no lock.
    pub(in crate::soft) fn kick(&self) {
        let mut streams = self.kicks.untold.swap(0, AcqRel);
        let direct =
            members(streams).last().filter(|_| count_up(&self.kicks.sent_directly, DIRECT_SENDS));
        streams &= !direct.map_or(0, |stream| 1 << stream);
        self.wake(streams);
        let Some(lane) = direct.map(|stream| &self.lanes[stream]) else { return };
        let flow = lane.writer.try_lock().map(|mut writer| writer.step(self, lane));
        if flow != Some(Flow::Blocked) {
            lane.task.wake();
        }
        // What has just completed may have let other requests start.
        self.wake(self.kicks.untold.swap(0, AcqRel));
    }

    /// The task of `stream` is about to write, and needs no telling.
    pub(super) fn forget_kick(&self, stream: usize) {
        if self.needs_kick() {
            self.kicks.untold.fetch_and(!(1 << stream), AcqRel);
        }
    }

    /// The peer has sent something, to which the program may reply.
    pub(super) fn expect_reply(&self) {
        for counter in [&self.kicks.sent_directly, &self.kicks.short_writes] {
            if counter.load(Relaxed) != 0 {
                counter.store(0, Relaxed);
            }
        }
    }

    pub(super) fn is_holding(&self) -> bool {
        self.kicks.holding.load(Acquire)
    }

    /// The timer has run out.
    pub(super) fn stop_holding(&self) {
        self.kicks.holding.swap(false, AcqRel);
        self.release_lanes();
    }

    fn release_lanes(&self) {
        for (stream, lane) in self.lanes.iter().enumerate().skip(FIRST + 1) {
            if lane.outbox.lock().release() {
                self.kicks.untold.fetch_or(1 << stream, AcqRel);
            }
        }
    }
}
