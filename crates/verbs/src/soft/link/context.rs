//! What the readers and writers of one link share, such as the order in which requests take effect.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use pageferry_iwarp::lane::TAIL;
use pageferry_iwarp::order::Sequencer;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::activity::Activity;
use super::assist::Assistance;
use crate::soft::core::Terms;
use crate::soft::counters::Counter;
use crate::soft::dispatch::Dispatcher;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::Slice;
use crate::soft::queues::Queues;

/// The last bytes of a Write, held back until its ticket takes effect.
pub(super) struct Tail {
    pub to: Slice,
    pub bytes: [u8; TAIL],
    /// Whether the byte before it has just been stored, which shows that its page is backed.
    pub follows_body: bool,
}

pub(super) type Tails = SmallVec<[Tail; 1]>;

impl Tail {
    fn store(&self) -> Outcome {
        let (memory, bytes) = (self.to.lease()?, &self.bytes[..self.to.len]);
        let stored = match self.follows_body {
            true => memory.publish_after_receive(self.to.offset, bytes),
            false => memory.publish(self.to.offset, bytes),
        };
        stored.map_err(Fault::memory)
    }
}

pub(in crate::soft) struct Context {
    pub terms: Terms,
    pub dispatcher: Arc<Dispatcher>,
    pub(super) closing: AtomicBool,
    pub(super) queues: Arc<Queues>,
    pub(super) activity: Activity,
    pub(super) assistance: Assistance,
    pub(super) sequencer: Mutex<Sequencer<Tails>>,
    /// Mirrors the sequencer's `next`.
    effective: AtomicU64,
}

impl Context {
    pub(super) fn new(terms: Terms, queues: Arc<Queues>, dispatcher: Dispatcher) -> Self {
        Self {
            terms,
            dispatcher: Arc::new(dispatcher),
            closing: AtomicBool::new(false),
            queues,
            activity: Activity::default(),
            assistance: Assistance::default(),
            sequencer: Mutex::new(Sequencer::new(terms.lanes)),
            effective: AtomicU64::new(0),
        }
    }

    /// All incoming tickets below this one have taken effect.
    pub(super) fn effective(&self) -> u64 {
        self.effective.load(Acquire)
    }

    /// Whether all tickets below `needs` have taken effect. If not, `stream` is woken once they have.
    pub(super) fn reach(&self, stream: usize, needs: u64) -> bool {
        if needs <= self.effective() {
            return true;
        }
        let mut sequencer = self.sequencer.lock();
        let reached = sequencer.reach(stream, needs);
        if sequencer.outcome().is_some() {
            self.dispatcher.alert();
        }
        self.dispatcher.counters.add(Counter::OrderWaits, (!reached).into());
        reached
    }

    /// These tickets have arrived, but for their tails.
    pub(super) fn finish(&self, finished: impl IntoIterator<Item = (u64, Tails)>) -> Outcome {
        let mut sequencer = self.sequencer.lock();
        let woken = finished.into_iter().try_fold(0, |woken, (ticket, tails)| {
            let store = |tails: Tails| tails.iter().try_for_each(Tail::store);
            sequencer.finish(ticket, tails, store).map(|more| woken | more)
        });
        // Also after an error, as some tickets may have taken effect before it.
        self.effective.store(sequencer.next(), Release);
        drop(sequencer);
        self.activity.progressed.raise();
        self.dispatcher.wake(woken?);
        Ok(())
    }
}
