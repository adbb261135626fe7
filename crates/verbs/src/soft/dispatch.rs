//! Carries work from a queue pair to its link's tasks: at once in a dialogue, in batches in a flood.
//!
//! - For the first few requests after the peer has been heard, the posting thread sends by itself.
//! - After those, the stream's thread is woken, and takes whatever has come by then.
//! - In a flood of short Writes, lanes wait for a worthwhile batch: a wake-up for each page would
//!   cost more than the page. Any other request releases them, and so does a timer.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use pageferry_iwarp::Control;
use pageferry_iwarp::order::{Streams, members};
use parking_lot::Mutex;

use super::core::{FIRST_STREAM, Job, Local, Shutdown, Transfer};
use super::counters::{Counter, Counters};
use super::fault::{Fault, Outcome};
use super::keys::Slices;
use super::outbox::{Outbox, SHORT_JOB_BYTES};
use super::reactor::Task;
use super::stream::UNSENT_BYTES;

/// How many requests the posting thread sends by itself after the peer has been heard.
const MAX_DIRECT_SENDS: u32 = 3;
/// How many short Writes on lanes, with no word from the peer, make a flood.
const WRITES_IN_FLOOD: u32 = 32;
/// How long a flood's jobs may wait for more.
pub(super) const MAX_HOLD: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Dispatcher {
    /// Each stream's outbox and task, the first stream's first.
    pub streams: Vec<(Mutex<Outbox>, Arc<Task>)>,
    /// They overtake the first stream's jobs.
    pub controls: Mutex<Vec<Control>>,
    pub shutdown: Mutex<Shutdown>,
    pub counters: Arc<Counters>,
    /// Whether sockets may go on reading the program's memory after a job has left it. Only a
    /// migration sets it, for pages that are sent again if they change.
    pub lends_pages: AtomicBool,
    /// The streams that have new work and have not been woken for it.
    unwoken: AtomicU32,
    /// Both are counted since the peer was last heard.
    direct_sends: AtomicU32,
    short_writes: AtomicU32,
    /// Some lane may hold jobs back, and the first stream's task keeps the timer.
    holding: AtomicBool,
    /// Asks the first stream's task to look whether the link has to end.
    alert: AtomicBool,
}

/// Counts up to `limit`, and says whether it was below that.
fn count_up(counter: &AtomicU32, limit: u32) -> bool {
    counter.fetch_update(Relaxed, Relaxed, |count| (count < limit).then_some(count + 1)).is_ok()
}

impl Dispatcher {
    pub(super) fn new(tasks: Vec<Arc<Task>>, counters: Arc<Counters>) -> Self {
        let streams = tasks.into_iter().map(|task| (Mutex::default(), task)).collect();
        Self { streams, counters, ..Self::default() }
    }

    pub(super) fn outbox(&self, stream: usize) -> &Mutex<Outbox> {
        &self.streams[stream].0
    }

    pub(super) fn task(&self, stream: usize) -> &Arc<Task> {
        &self.streams[stream].1
    }

    /// Never on the first stream, whose Sends come from buffers that are used again at once.
    pub(super) fn lends_on(&self, stream: usize) -> bool {
        stream != FIRST_STREAM && self.lends_pages.load(Acquire)
    }

    pub(super) fn wake(&self, streams: Streams) {
        members(streams).for_each(|stream| self.task(stream).wake());
    }

    pub(super) fn wake_all(&self) {
        self.streams.iter().for_each(|(_, task)| task.wake());
    }

    /// Queues a job for the next `Link::kick`. Returns whether it is done with the program's memory.
    pub(super) fn enqueue(&self, stream: usize, job: Job<Local<Slices>>) -> Outcome<bool> {
        let may_copy = match job.transfer {
            // A copy completes at once, which a migration's many pages do not need.
            Transfer::Stripes { is_migration, .. } => !is_migration,
            _ => job.request.is_some(),
        };
        let is_short = job.len <= SHORT_JOB_BYTES;
        let mut outbox = self.outbox(stream).lock();
        let is_done = outbox.push(job, may_copy, 2 * UNSENT_BYTES)?;
        self.counters.count(if is_done { Counter::JobsCopied } else { Counter::JobsBorrowed });
        let may_wait = stream != FIRST_STREAM && (is_done || is_short && !may_copy);
        if may_wait && !count_up(&self.short_writes, WRITES_IN_FLOOD) && outbox.bytes < UNSENT_BYTES
        {
            drop(outbox);
            self.counters.count(Counter::JobsHeld);
            if !self.is_holding() && !self.holding.swap(true, AcqRel) {
                self.task(FIRST_STREAM).wake();
            }
            return Ok(is_done);
        }
        // If it was released before, its writer is on the way.
        if outbox.release() {
            self.unwoken.fetch_or(1 << stream, AcqRel);
        }
        drop(outbox);
        if self.is_holding() {
            self.release_lanes();
        }
        Ok(is_done)
    }

    /// Queues a control message for the next `Link::kick`.
    pub(super) fn send_control(&self, control: Control) {
        self.controls.lock().push(control);
        self.unwoken.fetch_or(1 << FIRST_STREAM, AcqRel);
    }

    pub(super) fn needs_kick(&self) -> bool {
        self.unwoken.load(Acquire) != 0
    }

    /// Wakes the streams that have new work. With `may_send`, one may be left to the caller instead,
    /// unless it lends pages: that can raise SIGPIPE, which only our own threads are sure to block.
    pub(super) fn wake_writers(&self, may_send: bool) -> Option<usize> {
        let streams = self.unwoken.swap(0, AcqRel);
        let direct = members(streams)
            .last()
            .filter(|&stream| !self.lends_on(stream))
            .filter(|_| may_send && count_up(&self.direct_sends, MAX_DIRECT_SENDS));
        let others = streams & !direct.map_or(0, |stream| 1 << stream);
        self.counters.add(Counter::WriterWakeups, others.count_ones() as usize);
        self.wake(others);
        direct
    }

    /// The task of `stream` is about to write, and needs no waking.
    pub(super) fn note_awake(&self, stream: usize) {
        if self.needs_kick() {
            self.unwoken.fetch_and(!(1 << stream), AcqRel);
        }
    }

    /// The peer has sent something, to which the program may reply.
    pub(super) fn expect_reply(&self) {
        for counter in [&self.direct_sends, &self.short_writes] {
            if counter.load(Relaxed) != 0 {
                counter.store(0, Relaxed);
            }
        }
    }

    pub(super) fn is_holding(&self) -> bool {
        self.holding.load(Acquire)
    }

    /// [`MAX_HOLD`] has run out.
    pub(super) fn stop_holding(&self) {
        self.holding.swap(false, AcqRel);
        self.release_lanes();
    }

    fn release_lanes(&self) {
        for (stream, (outbox, _)) in self.streams.iter().enumerate().skip(FIRST_STREAM + 1) {
            if outbox.lock().release() {
                self.unwoken.fetch_or(1 << stream, AcqRel);
            }
        }
    }

    /// Has the link fail soon.
    pub(super) fn raise(&self, fault: Fault) {
        self.shutdown.lock().raise(fault);
        self.alert();
    }

    pub(super) fn alert(&self) {
        self.alert.store(true, Release);
        self.task(FIRST_STREAM).wake();
    }

    pub(super) fn take_alert(&self) -> bool {
        self.alert.swap(false, AcqRel)
    }
}
