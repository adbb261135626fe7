//! Completion queues and their channels.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{Completion, Mailbox, QueuePairNumber, Result, Status, Wake, backend};

const POLLS_PER_YIELD: u32 = 16;
/// In place of a count of empty polls: the program sleeps on this queue, and does not spin.
const SLEEPS: u32 = u32::MAX;

/// A connection that an empty poll can read, in place of the thread that would have to be woken.
pub(super) trait Assist: Send + Sync {
    fn is_welcome(&self) -> bool;
    /// Reads what has arrived. The caller holds no lock.
    fn read(&self);
    /// Hands the reading back to the connection's own thread.
    fn stop(&self);
}

/// Holds the identity and tag of each queue that announced itself.
pub(super) type Channel = Mailbox<(u64, u64)>;

impl backend::CompletionChannel for Channel {
    fn queue(self: Arc<Self>, _: u32, tag: u64) -> Result<Arc<dyn backend::CompletionQueue>> {
        Ok(Arc::new(Queue::new(self, tag)))
    }

    fn try_next(&self) -> Result<Option<u64>> {
        Ok(self.try_pop().map(|(_, tag)| tag))
    }
}

/// The places in use in a send or receive queue. A request keeps its place until it is polled,
/// which bounds every completion queue without its ever overflowing.
#[derive(Default)]
pub(super) struct Places(AtomicU32);

impl Places {
    pub(super) fn used(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    /// Callers hold their queue's lock, so only `free` runs beside this.
    pub(super) fn take(&self, depth: u32) -> Result<()> {
        if self.used() >= depth {
            return Err(crate::Error::QueueFull);
        }
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn free(&self, count: u32) {
        self.0.fetch_sub(count, Ordering::Relaxed);
    }
}

pub(super) struct Entry {
    pub(super) completion: Completion,
    pub(super) places: Arc<Places>,
    /// Its own, and those of the unsignalled requests before it.
    pub(super) frees: u32,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.places.free(self.frees);
    }
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    armed: Option<Wake>,
}

pub(super) struct Queue {
    /// Mirrors `state`, so that an empty poll is one load.
    has_entries: AtomicBool,
    /// Empty polls so far, or `SLEEPS` once the queue has been armed, which makes them free.
    empty_polls: AtomicU32,
    state: Mutex<State>,
    /// The link that an empty poll reads, for as long as it welcomes that.
    assisted: Mutex<Option<Weak<dyn Assist>>>,
    channel: Arc<Channel>,
    identity: u64,
    tag: u64,
}

impl Queue {
    pub(super) fn new(channel: Arc<Channel>, tag: u64) -> Self {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let identity = CREATED.fetch_add(1, Ordering::Relaxed);
        Self {
            has_entries: AtomicBool::new(false),
            empty_polls: AtomicU32::new(0),
            state: Mutex::default(),
            assisted: Mutex::default(),
            channel,
            identity,
            tag,
        }
    }

    pub(super) fn push(&self, entry: Entry, solicited: bool) {
        let urgent = solicited || entry.completion.status != Status::Success;
        let mut state = self.state.lock();
        state.entries.push_back(entry);
        self.has_entries.store(true, Ordering::Release);
        let announce = state.armed.take_if(|wake| urgent || *wake == Wake::Any).is_some();
        drop(state);
        if announce {
            self.channel.push((self.identity, self.tag));
        }
    }

    /// Has empty polls read `link`, unless the program sleeps on this queue or reads another link.
    pub(super) fn invite(&self, link: Weak<dyn Assist>) -> bool {
        let mut assisted = self.assisted.lock();
        let is_free = self.empty_polls.load(Ordering::Relaxed) != SLEEPS
            && !assisted.as_ref().and_then(Weak::upgrade).is_some_and(|other| other.is_welcome());
        if is_free {
            *assisted = Some(link);
        }
        is_free
    }

    fn assisted(&self) -> Option<Arc<dyn Assist>> {
        self.assisted.lock().as_ref()?.upgrade().filter(|link| link.is_welcome())
    }

    pub(super) fn has_entries(&self) -> bool {
        self.has_entries.load(Ordering::Acquire)
    }

    /// A program that spins here can keep the very thread that it waits for off the processor, for
    /// a whole time slice. So it does that thread's work, or makes way.
    #[inline(never)]
    fn spin(&self, polls: u32) {
        if let Some(link) = self.assisted() {
            link.read();
        }
        let next = if self.has_entries.load(Ordering::Relaxed) { 0 } else { polls + 1 };
        // Another thread may have armed the queue.
        let (order, count) = (Ordering::Relaxed, next % POLLS_PER_YIELD);
        let _ = self.empty_polls.compare_exchange(polls, count, order, order);
        if next == POLLS_PER_YIELD {
            std::thread::yield_now();
        }
    }

    /// Announces the queue, if it is armed for anything, though nothing has been added.
    pub(super) fn nudge(&self) {
        if self.state.lock().armed.take_if(|wake| *wake == Wake::Any).is_some() {
            self.channel.push((self.identity, self.tag));
        }
    }

    /// Drops the completions of a queue pair that is destroyed or reset.
    pub(super) fn forget(&self, queue_pair: QueuePairNumber) {
        let mut state = self.state.lock();
        state.entries.retain(|entry| entry.completion.queue_pair != queue_pair);
        self.has_entries.store(!state.entries.is_empty(), Ordering::Release);
    }
}

impl backend::CompletionQueue for Queue {
    fn poll(&self) -> Result<Option<Completion>> {
        if !self.has_entries() {
            match self.empty_polls.load(Ordering::Relaxed) {
                SLEEPS => return Ok(None),
                polls => self.spin(polls),
            }
            if !self.has_entries() {
                return Ok(None);
            }
        }
        let mut state = self.state.lock();
        let entry = state.entries.pop_front();
        self.has_entries.store(!state.entries.is_empty(), Ordering::Release);
        Ok(entry.map(|entry| entry.completion))
    }

    fn arm(&self, wake: Wake) -> Result<()> {
        if self.empty_polls.swap(SLEEPS, Ordering::Relaxed) != SLEEPS
            && let Some(link) = self.assisted()
        {
            link.stop();
        }
        let mut state = self.state.lock();
        state.armed = state.armed.max(Some(wake));
        Ok(())
    }

    fn announce_leftovers(&self) {
        if self.has_entries() {
            self.nudge();
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.channel.extract(|&(identity, _)| identity == self.identity);
    }
}
