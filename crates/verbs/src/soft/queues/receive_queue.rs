//! Posted receives, a queue pair's own or shared.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use pageferry_iwarp::credit::Credits;
use pageferry_iwarp::{Refusal, Violation};
use parking_lot::Mutex;

use crate::backend::{self, Handler, own};
use crate::request::total_len;
use crate::soft::completion::{self, Entry, Places};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::{Keys, Slice, Slices, cut};
use crate::soft::reactor::Task;
use crate::{
    Access, Completed, Completion, LocalSlice, QueuePairConfig, QueuePairNumber, Result, Status,
};

/// What has arrived for the oldest receive.
#[derive(Clone, Copy)]
pub(in crate::soft) struct Delivery {
    pub(in crate::soft) kind: Completed,
    pub(in crate::soft) len: usize,
    pub(in crate::soft) immediate: Option<u32>,
    pub(in crate::soft) solicited: bool,
}

struct Receive {
    id: u64,
    len: usize,
    /// A refusal fails the receive only when a Send needs it.
    buffers: Result<Slices, Refusal>,
}

impl Receive {
    fn new(id: u64, buffers: &[LocalSlice], keys: &Keys) -> Self {
        Self {
            id,
            len: total_len(buffers),
            buffers: keys.resolve_local(buffers, Access::LOCAL_WRITE),
        }
    }
}

pub(super) struct ReceiveQueue {
    completions: Arc<completion::Queue>,
    number: QueuePairNumber,
    depth: u32,
    places: Arc<Places>,
    /// With a shared queue, only the receive that is being filled.
    posted: VecDeque<Receive>,
    shared: Option<Arc<SharedReceives>>,
    /// A reader that waits for a receive.
    starved: Option<Arc<Task>>,
    paused: bool,
    muted: bool,
}

impl ReceiveQueue {
    pub(super) fn new(number: QueuePairNumber, config: &QueuePairConfig) -> Result<Self> {
        let shared = config.shared_receives.as_ref().map(|shared| own(shared.backend.clone()));
        let shared: Option<Arc<SharedReceives>> = shared.transpose()?;
        Ok(Self {
            completions: own(config.receive_completions.backend.clone())?,
            number,
            depth: config.receive_depth,
            places: shared.as_ref().map_or_else(Arc::default, |shared| shared.places.clone()),
            posted: VecDeque::new(),
            shared,
            starved: None,
            paused: false,
            muted: false,
        })
    }

    /// What a new peer is granted. A shared queue cannot promise receives to any one peer, so
    /// its peers send at will, and an early Send waits in the socket.
    pub(super) fn credits(&self) -> u32 {
        let own = u32::try_from(self.posted.len()).ok();
        own.filter(|_| self.shared.is_none()).unwrap_or(Credits::UNLIMITED)
    }

    /// `None` with a shared queue, whose handler must not run inside the program's poll.
    pub(super) fn own_completions(&self) -> Option<Arc<completion::Queue>> {
        self.shared.is_none().then(|| self.completions.clone())
    }

    pub(super) fn has_unpolled(&self) -> bool {
        self.shared.is_none() && self.places.used() as usize > self.posted.len()
    }

    pub(super) fn push(&mut self, id: u64, buffers: &[LocalSlice], keys: &Keys) -> Result<()> {
        self.places.take(self.depth)?;
        self.posted.push_back(Receive::new(id, buffers, keys));
        self.starved.take().inspect(|reader| reader.wake());
        Ok(())
    }

    /// Part of the oldest receive. If there is none, `reader` is woken when there is.
    pub(super) fn buffer(
        &mut self,
        offset: usize,
        len: usize,
        reader: Arc<Task>,
    ) -> Outcome<Option<Slices>> {
        if self.paused {
            self.starved = Some(reader);
            return Ok(None);
        }
        if self.posted.is_empty() {
            match &self.shared {
                Some(shared) => self.posted.extend(shared.take(reader)),
                None => self.starved = Some(reader),
            }
        }
        let Some(receive) = self.posted.front() else { return Ok(None) };
        if offset + len > receive.len {
            return Err(Fault::from(Violation::TooLong).of_receive(Status::LocalLength));
        }
        match &receive.buffers {
            Ok(buffers) => Ok(Some(cut(buffers, offset..offset + len).collect())),
            Err(_) if len == 0 => Ok(Some(Slices::new())),
            Err(refusal) => Err(Fault::local(format!("a receive buffer is refused, as {refusal}"))
                .of_receive(Status::LocalProtection)),
        }
    }

    /// Until [`resume`](Self::resume), Sends wait as if no receive were posted.
    pub(super) fn pause(&mut self) {
        self.paused = true;
    }

    /// Does nothing until the last message has been polled: what is posted before that asks for it,
    /// not for the next.
    pub(super) fn resume(&mut self) {
        if self.paused && !self.has_unpolled() {
            self.paused = false;
            self.starved.take().inspect(|reader| reader.wake());
        }
    }

    pub(super) fn oldest(&self) -> Option<&[Slice]> {
        self.posted.front()?.buffers.as_deref().ok()
    }

    /// Whether messages of these lengths would fit the receives, and leave none.
    pub(super) fn are_just_right_for(&self, lens: impl ExactSizeIterator<Item = usize>) -> bool {
        lens.len() == self.posted.len()
            && lens
                .zip(&self.posted)
                .all(|(len, posted)| len <= posted.len && posted.buffers.is_ok())
    }

    pub(super) fn complete(&mut self, delivery: Delivery) {
        self.finish(Status::Success, delivery);
    }

    pub(super) fn flush(&mut self, mut status: Status) {
        let nothing =
            Delivery { kind: Completed::Receive, len: 0, immediate: None, solicited: false };
        while !self.posted.is_empty() {
            self.finish(std::mem::replace(&mut status, Status::Flushed), nothing);
        }
    }

    /// While muted, receives vanish without completions, as do those not polled yet.
    pub(super) fn mute(&mut self, muted: bool) {
        (self.muted, self.paused) = (muted, false);
        self.completions.forget(self.number);
    }

    fn finish(&mut self, status: Status, delivery: Delivery) {
        let Some(Receive { id, .. }) = self.posted.pop_front() else { return };
        let Delivery { kind, len, immediate, solicited } = delivery;
        let len = u32::try_from(len).unwrap_or(u32::MAX);
        let completion = Completion { id, status, kind, len, immediate, queue_pair: self.number };
        let entry = Entry { completion, places: self.places.clone(), frees: 1 };
        if !self.muted {
            self.completions.push(entry, solicited);
        }
    }
}

pub(in crate::soft) struct SharedReceives {
    keys: Arc<Keys>,
    depth: u32,
    places: Arc<Places>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    posted: VecDeque<Receive>,
    starved: HashMap<usize, Arc<Task>>,
    watch: Option<(u32, Handler<()>)>,
}

impl SharedReceives {
    pub(in crate::soft) fn new(keys: Arc<Keys>, depth: u32) -> Self {
        Self { keys, depth, places: Arc::default(), stock: Mutex::default() }
    }

    fn take(&self, reader: Arc<Task>) -> Option<Receive> {
        let mut stock = self.stock.lock();
        let Some(receive) = stock.posted.pop_front() else {
            stock.starved.insert(reader.id(), reader);
            return None;
        };
        let left = stock.posted.len();
        let alarm = stock.watch.take_if(|(limit, _)| left < *limit as usize);
        drop(stock);
        alarm.inspect(|(_, handler)| handler(()));
        Some(receive)
    }
}

impl backend::SharedReceiveQueue for SharedReceives {
    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        let receive = Receive::new(id, buffers, &self.keys);
        let mut stock = self.stock.lock();
        self.places.take(self.depth)?;
        stock.posted.push_back(receive);
        let starved = std::mem::take(&mut stock.starved);
        drop(stock);
        starved.values().for_each(|reader| reader.wake());
        Ok(())
    }

    fn watch(&self, limit: u32, handler: Handler<()>) -> Result<()> {
        self.stock.lock().watch = Some((limit, handler));
        Ok(())
    }
}
