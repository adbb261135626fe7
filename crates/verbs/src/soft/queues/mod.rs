//! A queue pair: what is posted, what the link reports about it, and its completion.

mod qemu;
mod receive_queue;
mod run_ahead;
mod send_queue;
mod session;
mod work;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pageferry_iwarp::{Control, Place, Refusal};
use parking_lot::Mutex;

use self::receive_queue::ReceiveQueue;
pub(super) use self::receive_queue::{Delivery, SharedReceives};
use self::send_queue::SendQueue;
pub(super) use self::send_queue::Serial;
pub(super) use self::session::Answer;
use self::session::Session;
use self::work::Work;
use super::Shared;
use super::fault::{Fault, Outcome};
use super::keys::{Keys, Slice, Slices};
use super::link::Link;
use super::reactor::Task;
use super::tally::Share;
use crate::backend::{self, Handler};
use crate::{
    Access, Completed, ConnectionError, Error, Gid, LocalSlice, QueuePairConfig, QueuePairNumber,
    QueuePairState, Request, Result, Status,
};

/// The program's handle. The queues live on while their link drains.
pub(super) struct QueuePair {
    pub(super) queues: Arc<Queues>,
    _share: Share,
}

pub(super) struct Queues {
    pub(super) device: Arc<Shared>,
    pub(super) keys: Arc<Keys>,
    pub(super) number: QueuePairNumber,
    on_fault: Option<Handler<ConnectionError>>,
    /// The bits of the [`Access`] that the peer may use.
    allowed: AtomicU32,
    state: Mutex<State>,
}

/// Tells a queue pair's connections apart, as it can be reset and connected again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Life(u64);

struct State {
    life: Life,
    phase: Phase,
    send: SendQueue,
    receive: ReceiveQueue,
}

enum Phase {
    Idle,
    Connecting(Arc<Task>),
    Connected(Session),
    Failed,
}

impl Phase {
    fn admit(&self, request: &Request<'_>) -> Result<()> {
        match self {
            Self::Idle => Err(Error::Invalid("the queue pair is not connected yet")),
            Self::Connected(session) => session.check(request.operation),
            Self::Connecting(_) | Self::Failed => Ok(()),
        }
    }
}

impl QueuePair {
    pub(super) fn new(
        device: Arc<Shared>,
        keys: Arc<Keys>,
        config: &QueuePairConfig,
    ) -> Result<Self> {
        let share = device.queue_pairs.take()?;
        // Numbers 0 and 1 are special in InfiniBand, and 0xffffff is its multicast.
        let number =
            QueuePairNumber(device.last_number.fetch_add(1, Ordering::Relaxed) % 0xff_fffd + 2);
        let state = State {
            life: Life(0),
            phase: Phase::Idle,
            send: SendQueue::new(number, config)?,
            receive: ReceiveQueue::new(number, config)?,
        };
        let on_fault = config.on_fault.clone();
        let queues = Queues {
            device,
            keys,
            number,
            on_fault,
            allowed: AtomicU32::new(u32::MAX),
            state: Mutex::new(state),
        };
        Ok(Self { queues: Arc::new(queues), _share: share })
    }

    fn end(&self) {
        let life = self.queues.state.lock().life;
        self.queues.end(life, None);
    }
}

impl backend::QueuePair for QueuePair {
    fn number(&self) -> QueuePairNumber {
        self.queues.number
    }

    fn state(&self) -> QueuePairState {
        match self.queues.state.lock().phase {
            Phase::Idle => QueuePairState::Idle,
            Phase::Connecting(_) | Phase::Connected(_) => QueuePairState::Ready,
            Phase::Failed => QueuePairState::Error,
        }
    }

    fn post(&self, request: &Request<'_>) -> Result<()> {
        let work = Work::new(request, &self.queues.keys);
        self.queues.update(|state| {
            state.phase.admit(request)?;
            state.pace(&work)?;
            state.receive.resume();
            if state.take_shortcut(request, &work)? {
                Ok(())
            } else {
                state.send.push(request, work)
            }
        })
    }

    fn post_all(&self, requests: &[Request<'_>]) -> Result<()> {
        let works: Vec<_> = requests.iter().map(|r| Work::new(r, &self.queues.keys)).collect();
        self.queues.update(|State { phase, send, receive, .. }| {
            receive.resume();
            requests.iter().try_for_each(|request| phase.admit(request))?;
            if requests.len() > send.room() {
                return Err(Error::QueueFull);
            }
            requests.iter().zip(works).try_for_each(|(request, work)| send.push(request, work))
        })
    }

    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        self.queues.update(|State { phase, receive, .. }| {
            receive.push(id, buffers, &self.queues.keys)?;
            if let Phase::Connected(session) = phase {
                session.receive_posted();
            }
            Ok(())
        })
    }

    fn connect_by_hand(&self, peer: Gid, number: QueuePairNumber) -> Result<()> {
        self.queues.device.rendezvous()?.connect(&self.queues, peer, number)
    }

    fn allow(&self, access: Access) -> Result<()> {
        self.queues.allowed.store(access.bits(), Ordering::SeqCst);
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        self.end();
        Ok(())
    }

    fn reset(&self) -> Result<()> {
        let mut state = self.queues.state.lock();
        state.send.mute(true);
        state.receive.mute(true);
        drop(state);
        self.end();
        let mut state = self.queues.state.lock();
        state.send.mute(false);
        state.receive.mute(false);
        if matches!(state.phase, Phase::Failed) {
            (state.life, state.phase) = (Life(state.life.0 + 1), Phase::Idle);
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _infallible = backend::QueuePair::reset(self);
    }
}

impl State {
    /// Starts and completes whatever can be.
    fn advance(&mut self) {
        match &mut self.phase {
            Phase::Connected(session) => self.send.advance(session),
            Phase::Failed => {
                self.send.flush(Status::Flushed);
                self.receive.flush(Status::Flushed);
            }
            Phase::Idle | Phase::Connecting(_) => {}
        }
    }

    fn session(&mut self) -> Outcome<&mut Session> {
        match &mut self.phase {
            Phase::Connected(session) => Ok(session),
            _ => Err(ConnectionError::Abandoned.into()),
        }
    }
}

/// The life of a connection.
impl Queues {
    /// Makes a change for the program, and sends what comes of it once the lock is free.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        let result = change(&mut state)?;
        state.advance();
        let link = state.session().ok().and_then(|session| session.link_with_work());
        drop(state);
        link.inspect(|link| link.kick());
        Ok(result)
    }

    /// From here on requests are taken, and wait for `task` to bring a link.
    pub(super) fn begin(&self, task: &Arc<Task>) -> Result<Life> {
        let mut state = self.state.lock();
        if !matches!(state.phase, Phase::Idle) {
            return Err(Error::Invalid("the queue pair has been connected before: reset it first"));
        }
        state.phase = Phase::Connecting(task.clone());
        Ok(state.life)
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.state.lock().send.is_empty()
    }

    /// Returns false if the program has disconnected meanwhile.
    pub(super) fn attach(&self, life: Life, link: &Arc<Link>) -> bool {
        let mut state = self.state.lock();
        let wanted = state.life == life && matches!(state.phase, Phase::Connecting(_));
        if wanted {
            state.phase = Phase::Connected(Session::new(link.clone(), state.receive.credits()));
            state.advance();
        }
        wanted
    }

    /// Closes the link, and then flushes all that has not completed. The caller holds no lock.
    pub(super) fn end(&self, life: Life, fault: Option<&Fault>) {
        let mut state = self.state.lock();
        if state.life != life {
            return;
        }
        let mut fault = fault.cloned();
        match &mut state.phase {
            Phase::Failed => return,
            Phase::Idle => {}
            Phase::Connecting(task) => task.cancel(),
            Phase::Connected(session) => {
                let link = session.stop();
                drop(state);
                // A flushed buffer is the program's again, so the link must have let go of it.
                fault = link.close(fault);
                state = self.state.lock();
                if state.life != life || matches!(state.phase, Phase::Failed) {
                    return;
                }
            }
        }
        let _session = std::mem::replace(&mut state.phase, Phase::Failed);
        state.send.flush(fault.as_ref().map_or(Status::Flushed, |fault| fault.request));
        state.receive.flush(fault.as_ref().map_or(Status::Flushed, |fault| fault.receive));
        drop(state);
        if let (Some(fault), Some(on_fault)) = (fault, &self.on_fault) {
            on_fault(fault.error);
        }
    }
}

/// What the link asks and reports. It stops calling once [`Link::close`] has returned.
impl Queues {
    /// Checks an access by the peer.
    pub(super) fn resolve(&self, at: Place, len: usize, needs: Access) -> Result<Slice, Refusal> {
        let allowed = Access::from_bits_retain(self.allowed.load(Ordering::SeqCst));
        if allowed.contains(needs) {
            self.keys.resolve(at, len, needs)
        } else {
            Err(Refusal::Rights)
        }
    }

    /// Whether empty polls of both completion queues now read `link`.
    pub(super) fn invite(&self, link: &Arc<Link>) -> bool {
        let state = self.state.lock();
        let queues = state.receive.own_completions().map(|queue| [queue, state.send.completions()]);
        drop(state);
        queues.is_some_and(|queues| queues.iter().all(|queue| queue.invite(link)))
    }

    pub(super) fn oldest_incomplete(&self) -> Serial {
        self.state.lock().send.oldest()
    }

    /// Whether the peer may have got a Send that has not completed here.
    pub(super) fn has_send_under_way(&self) -> bool {
        self.state.lock().send.has_send_under_way()
    }

    /// `ib_send_bw -e` sleeps on its send queue while it waits for a credit, which its peer writes
    /// as four bytes. Only an event without a completion, which the verbs allow, gets it going.
    pub(super) fn written(&self, len: usize) {
        if len == size_of::<u32>() {
            self.state.lock().send.nudge();
        }
    }

    pub(super) fn has_unpolled_receives(&self) -> bool {
        self.state.lock().receive.has_unpolled()
    }

    /// One part of each of these requests has been copied out of its source.
    pub(super) fn copied(&self, serials: &[Serial]) {
        let mut state = self.state.lock();
        serials.iter().for_each(|&serial| state.send.finish_part(serial));
        state.advance();
    }

    pub(super) fn control(&self, control: Control) -> Outcome {
        let mut state = self.state.lock();
        state.session()?.control(control);
        state.advance();
        Ok(())
    }

    /// Where part of an incoming Send goes, or `None` until a receive is posted.
    pub(super) fn receive_buffer(&self, offset: usize, len: usize) -> Outcome<Option<Slices>> {
        let mut state = self.state.lock();
        let reader = state.session()?.reader();
        state.receive.buffer(offset, len, reader)
    }

    pub(super) fn deliver(&self, delivery: Delivery) -> Outcome {
        let mut state = self.state.lock();
        state.session()?.receive_used();
        if self.device.config.qemu_aware && delivery.kind == Completed::Receive {
            state.overhear(delivery.len);
        }
        state.receive.complete(delivery);
        Ok(())
    }

    /// Returns false if the first stream has to carry this answer to a Read.
    pub(super) fn answer_on_lanes(&self, source: Slice) -> bool {
        let mut state = self.state.lock();
        let State { phase: Phase::Connected(session), send, .. } = &mut *state else {
            return false;
        };
        send.answer(session, source)
    }

    /// Where the answer to the oldest Read or atomic goes.
    pub(super) fn answer_buffer(&self, answer: Answer) -> Outcome<Slices> {
        self.state.lock().session()?.answer_buffer(answer)
    }

    /// That answer is in place.
    pub(super) fn answered(&self) -> Outcome {
        let mut state = self.state.lock();
        let serial = state.session()?.answered()?;
        state.send.finish_part(serial);
        state.advance();
        Ok(())
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.state.lock().session().is_ok_and(|session| session.awaits_answer())
    }
}
