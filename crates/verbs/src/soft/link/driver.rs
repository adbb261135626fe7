//! The task of each stream.
//!
//! Closing lets go of the program's memory, sends what has completed, half-closes every stream and
//! reads each to its end: closing a socket with unread input would reset it and lose data.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use pageferry_iwarp::Control;

use super::assist::Supervisor;
use super::exit;
use super::streams::Link;
use crate::ConnectionError;
use crate::soft::core::{Core, FIRST_STREAM, Observation, Step, Watchdog};
use crate::soft::counters::Counter;
use crate::soft::dispatch::MAX_HOLD;
use crate::soft::fault::Fault;
use crate::soft::quirks::DISCONNECT_LINGERS;
use crate::soft::stream::Flow;

pub(in crate::soft) fn start(link: &Arc<Link>) {
    exit::opened(link);
    let running = Arc::new(AtomicUsize::new(link.streams.len()));
    for index in 0..link.streams.len() {
        let keeper = (index == FIRST_STREAM).then(|| Timekeeper::new(link));
        let mut driver =
            Driver { link: link.clone(), index, keeper, running: running.clone(), finished: false };
        link.context.dispatcher.task(index).start(async move {
            let link = &driver.link;
            let task = link.context.dispatcher.task(index);
            if let Err(error) = task.watch(&link.streams[index].stream) {
                link.end(Some(Fault::socket(error)));
            }
            poll_fn(|_| driver.turn()).await;
        });
    }
}

struct Driver {
    link: Arc<Link>,
    index: usize,
    keeper: Option<Timekeeper>,
    /// How many of the link's drivers are left.
    running: Arc<AtomicUsize>,
    finished: bool,
}

impl Driver {
    fn turn(&mut self) -> Poll<()> {
        let (link, dispatcher) = (&self.link, &self.link.context.dispatcher);
        if link.aborted.load(Acquire) {
            self.finished = true;
            return Poll::Ready(());
        }
        let read = link.read(self.index).unwrap_or_else(|fault| {
            link.end(Some(fault));
            Flow::Again
        });
        // Input comes first: it may explain a failed write, or be the last that the peer sent.
        if let Some(keeper) = &mut self.keeper {
            keeper.attend(link, read);
        }
        dispatcher.note_awake(self.index);
        let written = link.write(self.index);
        if dispatcher.needs_kick() {
            link.kick();
        }
        if read == Flow::Again || written == Flow::Again {
            dispatcher.task(self.index).wake();
        }
        // The first stream's task stays to the last, as it keeps the deadlines.
        let may_go = self.keeper.is_none() || self.running.load(Acquire) == 1;
        self.finished = read == Flow::Done
            && written == Flow::Done
            && link.context.closing.load(Acquire)
            && may_go;
        if self.finished { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let (link, dispatcher) = (&self.link, &self.link.context.dispatcher);
        if !self.finished {
            link.end(Some(ConnectionError::Local("an internal error in pageferry".into()).into()));
        }
        // A forked child may hold the socket too, which would keep it open and watched.
        let stream = &link.streams[self.index].stream;
        let _ = dispatcher.task(self.index).unwatch(stream);
        let _ = stream.socket().shutdown(std::net::Shutdown::Both);
        if self.running.fetch_sub(1, AcqRel) == 1 {
            link.end(None);
            tracing::debug!("a connection has ended:{}", dispatcher.counters);
            exit::closed(link);
        } else {
            dispatcher.task(FIRST_STREAM).wake();
        }
    }
}

/// The timers of a whole link, which the first stream's task keeps.
struct Timekeeper {
    supervisor: Supervisor,
    watchdog: Watchdog,
    watchdog_at: Instant,
    holds_until: Option<Instant>,
    qemu_at: Option<Instant>,
    is_lingering: bool,
}

impl Timekeeper {
    fn new(link: &Link) -> Self {
        let watchdog =
            Watchdog::new(link.context.queues.device.config.patience(), link.peer_timeout);
        let watchdog_at = Instant::now() + watchdog.period;
        let (supervisor, holds_until, qemu_at, is_lingering) = Default::default();
        Self { supervisor, watchdog, watchdog_at, holds_until, qemu_at, is_lingering }
    }

    fn attend(&mut self, link: &Arc<Link>, read: Flow) {
        let (now, context) = (Instant::now(), &link.context);
        let (dispatcher, task) = (&context.dispatcher, context.dispatcher.task(FIRST_STREAM));
        if (read != Flow::Again || now >= self.watchdog_at) && dispatcher.take_alert()
            || self.is_lingering
        {
            self.look_for_end(link, now);
        }
        if now >= self.watchdog_at {
            self.watchdog_at = now + self.watchdog.period;
            self.check_peer(link);
        }
        let is_closing = link.context.closing.load(Acquire);
        if self.supervisor.review(&context.assistance, now, is_closing, || link.invite_polls()) {
            let is_assisted = self.supervisor.next_check().is_some();
            dispatcher.counters.add(Counter::AssistedPeriods, is_assisted.into());
            if let Err(error) = task.heed_input(&link.streams[FIRST_STREAM].stream, !is_assisted) {
                dispatcher.raise(Fault::socket(error));
            }
        }
        if dispatcher.is_holding() && now >= *self.holds_until.get_or_insert(now + MAX_HOLD) {
            self.holds_until = None;
            dispatcher.stop_holding();
        }
        if self.qemu_at.is_none_or(|at| now >= at) {
            self.qemu_at =
                (!is_closing).then(|| context.queues.tick(now, || link.reading())).flatten();
        }
        let lingers_until = self.is_lingering.then(|| now + DISCONNECT_LINGERS / 100);
        let alarms = [self.holds_until, self.qemu_at, lingers_until, self.supervisor.next_check()];
        task.wake_at(alarms.into_iter().flatten().fold(self.watchdog_at, Instant::min));
    }

    fn look_for_end(&mut self, link: &Link, now: Instant) {
        let context = &link.context;
        let inbound = context.sequencer.lock().outcome();
        let needs_linger = context.terms.confirms_writes || context.queues.is_qemus();
        let is_behind = needs_linger && context.queues.receives.has_entries();
        let linger = if is_behind { DISCONNECT_LINGERS } else { Duration::ZERO };
        let step = context.dispatcher.shutdown.lock().poll(now, inbound, linger);
        self.is_lingering = matches!(step, Step::Linger);
        match step {
            Step::Nothing | Step::Linger => {}
            Step::Drain => link.drain(None),
            Step::End(fault) => link.end(fault),
        }
    }

    fn check_peer(&mut self, link: &Link) {
        let (context, dispatcher) = (&link.context, &link.context.dispatcher);
        let (activity, has_heartbeats) = (&context.activity, context.terms.version > 0);
        let seen = Observation {
            heard: activity.heard.take(),
            progressed: activity.progressed.take(),
            wrote: activity.wrote.take(),
            awaits_receive: activity.awaits_receive.load(Relaxed),
            must_answer: has_heartbeats
                || link.streams[FIRST_STREAM]
                    .stream
                    .info()
                    .is_unacknowledged_for(self.watchdog.period),
            expecting: activity.peer_tickets.load(Relaxed) > context.effective()
                || context.sequencer.lock().is_expecting(),
            hung_up: dispatcher.task(FIRST_STREAM).saw_hangup(),
            closing: link.context.closing.load(Acquire),
        };
        if self.watchdog.tick(seen) {
            link.end(Some(ConnectionError::Stalled(self.watchdog.timeout).into()));
        } else if has_heartbeats && !seen.closing && dispatcher.controls.lock().is_empty() {
            let tickets = context.queues.with_core(Core::tickets);
            dispatcher.send_control(Control::Heartbeat { tickets });
        }
    }
}
