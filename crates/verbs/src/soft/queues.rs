//! The state machine of one queue pair behind its lock, and what carries out its events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Instant;

use pageferry_iwarp::{Control, Place, Refusal};
use parking_lot::Mutex;

use super::completion::{self, Entry, Places};
use super::core::{Core, Event, FIRST_STREAM, Local, Terms, Work};
use super::counters::Counter;
use super::device::Shared;
use super::dispatch::Dispatcher;
use super::fault::{Fault, Outcome};
use super::keys::{Keys, Slice, Slices, cut};
use super::qemu::{self, LinkReading};
use super::shared_receives::{self, SharedReceives};
use crate::backend::{Handler, QueuePairParts, own};
use crate::{
    Access, ConnectionError, Data, Error, LocalSlice, QueuePairNumber, QueuePairState, Request,
    Result, Status,
};

/// It lives on after the program has destroyed its queue pair, while the link drains.
pub(super) struct Queues {
    pub device: Arc<Shared>,
    pub keys: Arc<Keys>,
    pub number: QueuePairNumber,
    pub requests: Arc<completion::Queue>,
    pub receives: Arc<completion::Queue>,
    pub shared_receives: Option<Arc<SharedReceives>>,
    /// The bits of the [`Access`] that the peer may use.
    pub allowed: AtomicU32,
    /// Whether the domain's writable regions are a migration's target, of which the peer may learn digests.
    pub is_migration_target: AtomicBool,
    /// No other lock is taken under this one.
    pub compression: Mutex<crate::Compression>,
    request_places: Arc<Places>,
    receive_places: Arc<Places>,
    send_depth: u32,
    receive_depth: u32,
    on_fault: Option<Handler<ConnectionError>>,
    state: Mutex<State>,
}

/// Tells a queue pair's connections apart, as it can be reset and connected again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Generation(u64);

struct State {
    core: Core<Slices>,
    /// On a connection of QEMU's, it stands between the program and the core.
    qemu: Option<Box<qemu::Policy>>,
    dispatcher: Option<Arc<Dispatcher>>,
    generation: Generation,
    /// Completed requests whose places the next completion frees.
    unsignalled: u32,
    /// During a reset, requests and receives vanish without completions.
    muted: bool,
}

/// What the program does.
impl Queues {
    pub(super) fn new(
        device: Arc<Shared>,
        keys: Arc<Keys>,
        config: &QueuePairParts,
    ) -> Result<Self> {
        // Numbers 0 and 1 are special in InfiniBand, and 0xffffff is its multicast.
        let number =
            QueuePairNumber(device.last_queue_pair.fetch_add(1, Ordering::Relaxed) % 0xff_fffd + 2);
        let shared = config.shared_receives.as_ref().map(|shared| own(shared.clone()));
        let shared_receives: Option<Arc<SharedReceives>> = shared.transpose()?;
        Ok(Self {
            device,
            keys,
            number,
            requests: own(config.send_completions.clone())?,
            receives: own(config.receive_completions.clone())?,
            allowed: AtomicU32::new(u32::MAX),
            is_migration_target: AtomicBool::new(false),
            compression: Mutex::default(),
            request_places: Arc::default(),
            receive_places: shared_receives
                .as_ref()
                .map_or_else(Arc::default, |shared| shared.places.clone()),
            shared_receives,
            send_depth: config.send_depth,
            receive_depth: config.receive_depth,
            on_fault: config.on_fault.clone(),
            state: Mutex::new(State {
                core: Core::new(number),
                qemu: None,
                dispatcher: None,
                generation: Generation::default(),
                unsignalled: 0,
                muted: false,
            }),
        })
    }

    /// Posts all of `requests`, or none. Returns whether the link needs a kick, as the next does.
    pub(super) fn post(&self, requests: &[Request<'_>]) -> Result<bool> {
        self.update(|State { core, qemu, dispatcher, .. }| {
            let mut depth = self.send_depth;
            for request in requests {
                core.check(request.operation)?;
                depth = qemu
                    .as_ref()
                    .map_or(depth, |qemu| qemu.send_depth(request.operation, self.send_depth));
            }
            if requests.len() > depth.saturating_sub(self.request_places.used()) as usize {
                return Err(Error::QueueFull);
            }
            for request in requests {
                self.request_places.take(depth)?;
                match qemu {
                    Some(qemu) => qemu.post(core, self.checked(request)),
                    None => core.post(self.checked(request)),
                }
            }
            if let (Some(qemu), Some(dispatcher)) = (qemu, dispatcher) {
                dispatcher.lends_pages.store(qemu.lends_pages(), Ordering::Release);
            }
            Ok(())
        })
    }

    pub(super) fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<bool> {
        let receive = shared_receives::checked(id, buffers, &self.keys);
        self.update(|State { core, qemu, .. }| {
            self.receive_places.take(self.receive_depth)?;
            match qemu {
                Some(qemu) => qemu.post_receive(receive),
                None => core.post_receive(receive),
            }
            Ok(())
        })
    }

    fn checked(&self, request: &Request<'_>) -> Work<Slices> {
        let Request { id, operation, flags, data } = *request;
        let needs = if operation.has_response() { Access::LOCAL_WRITE } else { Access::empty() };
        let local = match data {
            Data::Registered(slices) => {
                self.keys.resolve_local(slices, needs).map(Local::Registered)
            }
            Data::Inline(bytes) => Ok(Local::Inline(bytes.into())),
        };
        Work { id, operation, flags, len: data.len(), local }
    }

    fn update(&self, change: impl FnOnce(&mut State) -> Result<()>) -> Result<bool> {
        let mut state = self.state.lock();
        change(&mut state)?;
        self.run_events(&mut state);
        Ok(state.dispatcher.as_ref().is_some_and(|dispatcher| dispatcher.needs_kick()))
    }

    /// Asks or tells the state machine something, and carries out what comes of it.
    pub(super) fn with_core<T>(&self, call: impl FnOnce(&mut Core<Slices>) -> T) -> T {
        let mut state = self.state.lock();
        let result = call(&mut state.core);
        self.run_events(&mut state);
        result
    }

    fn run_events(&self, state: &mut State) {
        let State { core, qemu, dispatcher, unsignalled, muted, .. } = state;
        while let Some(event) = match qemu {
            Some(qemu) => qemu.poll(core, Instant::now),
            None => core.poll(),
        } {
            match (event, &dispatcher) {
                (Event::RequestCompleted { completion, signalled }, _) => {
                    *unsignalled += 1;
                    if !*muted && (signalled || completion.status != Status::Success) {
                        let (places, frees) =
                            (self.request_places.clone(), std::mem::take(unsignalled));
                        self.requests.push(Entry { completion, places, frees }, false);
                    }
                }
                (Event::ReceiveCompleted { completion, solicited }, _) => {
                    let entry = Entry { completion, places: self.receive_places.clone(), frees: 1 };
                    if !*muted {
                        self.receives.push(entry, solicited);
                    }
                }
                (Event::Transmit { stream, job }, Some(dispatcher)) => {
                    match (job.request, dispatcher.enqueue(stream, job)) {
                        (Some((serial, _)), Ok(true)) => core.copied(serial),
                        (_, Err(fault)) => core.raise(fault.of_request(Status::LocalProtection)),
                        _ => {}
                    }
                }
                (Event::Control(control), Some(dispatcher)) => {
                    dispatcher
                        .counters
                        .add(Counter::CreditWaits, (control == Control::Want).into());
                    dispatcher.send_control(control);
                }
                (Event::WakeReader, Some(dispatcher)) => dispatcher.task(FIRST_STREAM).wake(),
                (Event::Failed(fault), Some(dispatcher)) => dispatcher.raise(fault),
                (_, None) => {}
            }
        }
    }
}

/// The life of a connection.
impl Queues {
    /// From here on requests are taken, and wait for a link.
    pub(super) fn begin(&self, qemu: Option<qemu::Policy>) -> Result<Generation> {
        let mut state = self.state.lock();
        state.core.begin_connecting()?;
        let is_target = qemu.as_ref().is_some_and(|qemu| qemu.is_destination);
        self.is_migration_target.store(is_target, Ordering::SeqCst);
        state.qemu = qemu.map(Box::new);
        Ok(state.generation)
    }

    /// Returns false if the program has disconnected meanwhile.
    pub(super) fn attach(
        &self,
        generation: Generation,
        terms: Terms,
        dispatcher: &Arc<Dispatcher>,
    ) -> bool {
        let mut state = self.state.lock();
        // A shared queue cannot promise receives to any one peer, and QEMU has its own flow control.
        let grants_credits = self.shared_receives.is_none() && state.qemu.is_none();
        let is_wanted = state.generation == generation && state.core.connect(terms, grants_credits);
        if is_wanted {
            state.dispatcher = Some(dispatcher.clone());
            if let Some(qemu) = &mut state.qemu {
                qemu.connect(terms);
            }
            self.run_events(&mut state);
        }
        is_wanted
    }

    pub(super) fn generation(&self) -> Generation {
        self.state.lock().generation
    }

    /// Ends a connection: `close_link` lets go of the program's memory and returns the fault that
    /// counts, and then all that has not completed is flushed. The caller holds no lock.
    pub(super) fn end(
        &self,
        generation: Generation,
        mut fault: Option<Fault>,
        close_link: impl FnOnce(Option<Fault>) -> Option<Fault>,
    ) {
        let mut state = self.state.lock();
        if state.generation == generation && state.core.stop() {
            fault = parking_lot::MutexGuard::unlocked(&mut state, || close_link(fault));
        }
        if state.generation != generation || !state.core.fail(fault.as_ref()) {
            return;
        }
        self.run_events(&mut state);
        if let (Some(qemu), Some(_)) = (state.qemu.take(), state.dispatcher.take()) {
            qemu.log_summary();
        }
        drop(state);
        if let (Some(fault), Some(on_fault)) = (fault, &self.on_fault) {
            on_fault(fault.error);
        }
    }

    /// Runs `end` so that no completion comes of it or is left from before, and becomes idle again.
    pub(super) fn reset(&self, end: impl FnOnce()) {
        let forget = |state: &mut State, muted| {
            state.muted = muted;
            self.requests.forget(self.number);
            self.receives.forget(self.number);
            self.request_places.free(std::mem::take(&mut state.unsignalled));
        };
        forget(&mut self.state.lock(), true);
        end();
        let mut state = self.state.lock();
        forget(&mut state, false);
        if state.core.state() == QueuePairState::Error {
            (state.core, state.generation) =
                (Core::new(self.number), Generation(state.generation.0 + 1));
        }
    }
}

/// What the link asks and reports, besides [`with_core`](Self::with_core). It stops calling once it has closed.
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

    /// Where part of an incoming Send goes, or `None` until a receive is posted.
    pub(super) fn receive_buffer(
        &self,
        offset: usize,
        len: usize,
        dispatcher: &Dispatcher,
    ) -> Outcome<Option<Slices>> {
        let buffer = self.with_core(|core| {
            if let Some(shared) = self.shared_receives.as_ref().filter(|_| !core.has_receives())
                && let Some(receive) = shared.take(dispatcher.task(FIRST_STREAM))
            {
                core.post_receive(receive);
            }
            core.receive_buffer(offset + len)
        })?;
        dispatcher.counters.add(Counter::ReceiveWaits, buffer.is_none().into());
        Ok(buffer.map(|buffer| cut(&buffer, offset..offset + len).collect()))
    }

    pub(super) fn is_qemus(&self) -> bool {
        self.state.lock().qemu.is_some()
    }

    /// Gives QEMU's policy the time and the state of the link. Returns when it wants the next.
    pub(super) fn tick(&self, now: Instant, read: impl FnOnce() -> LinkReading) -> Option<Instant> {
        // Reading takes system calls, which must not hold up QEMU and the lanes.
        self.state.lock().qemu.as_ref().filter(|qemu| qemu.is_source())?;
        let reading = read();
        let mut state = self.state.lock();
        let State { core, qemu, .. } = &mut *state;
        let next = qemu.as_mut()?.tick(core, now, reading);
        self.run_events(&mut state);
        next
    }
}
