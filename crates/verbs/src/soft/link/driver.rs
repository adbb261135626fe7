//! The task of each stream, and how a link ends.
//!
//! Closing lets go of the program's memory, sends what has completed, half-closes every stream and
//! reads each to its end: closing a socket with unread input would reset it and lose data.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::task::Poll;
use std::time::{Duration, Instant};

use pageferry_iwarp::Control;

use super::assist::Supervisor;
use super::kick::MAX_HOLD;
use super::watchdog::{Situation, Watchdog};
use super::{BATCHES_IN_TURN, FIRST, Flow, Link, exit};
use crate::ConnectionError;
use crate::ConnectionEvent;
use crate::backend::Handler;
use crate::soft::fault::Fault;

/// How long the peer's disconnect is kept from a program that has not polled its last receive.
/// QEMU fails a migration whose disconnect it happens to notice first.
const LINGER: Duration = Duration::from_millis(200);

pub(super) struct Ending {
    /// Taken when the end is reported.
    handler: Option<Handler<ConnectionEvent>>,
    /// The first one counts.
    fault: Option<Fault>,
    /// The peer's Terminate, which counts once its lanes have been placed.
    last_word: Option<Fault>,
    exiting: bool,
    streams_left: usize,
}

impl Ending {
    pub(super) fn new(handler: Handler<ConnectionEvent>, streams: usize) -> Self {
        Self {
            handler: Some(handler),
            fault: None,
            last_word: None,
            exiting: false,
            streams_left: streams,
        }
    }
}

impl Link {
    /// Has the link fail soon. Safe under any lock.
    pub(in crate::soft) fn raise(&self, fault: Fault) {
        self.ending.lock().fault.get_or_insert(fault);
        self.sound_alert();
    }

    /// The peer has ended the first stream with `fault`. Writes that completed there before it may
    /// still be on the lanes.
    pub(super) fn note_last_word(&self, fault: Fault) {
        self.ending.lock().last_word = Some(fault);
    }

    /// Has the link close soon, and returns how long that may take.
    pub(super) fn leave(&self) -> Duration {
        self.ending.lock().exiting = true;
        self.sound_alert();
        self.queues.device.config.patience() * 2
    }

    /// Once this returns, the link touches neither the program's memory nor its queues. Returns
    /// the link's first fault. The caller holds no lock.
    pub(in crate::soft) fn close(&self, fault: Option<Fault>) -> Option<Fault> {
        let fault = {
            let mut ending = self.ending.lock();
            // It explains a write that fails because the peer has gone.
            ending.fault = ending.last_word.take().or(ending.fault.take()).or(fault);
            ending.fault.clone()
        };
        self.closing.store(true, Release);
        self.lanes.iter().for_each(|lane| drop(lane.reader.lock()));
        let mut writers: Vec<_> = self.lanes.iter().map(|lane| lane.writer.lock()).collect();
        let oldest_incomplete = self.queues.oldest_incomplete();
        let tell = fault.as_ref().and_then(|fault| fault.tell);
        let mut drains = fault.is_none() || tell.is_some();
        for (writer, lane) in writers.iter_mut().zip(&self.lanes) {
            drains &= writer.close(lane, oldest_incomplete, tell);
        }
        drop(writers);
        self.aborted.fetch_or(!drains, AcqRel);
        self.lanes.iter().for_each(|lane| lane.task.wake());
        fault
    }

    /// Ends the link from one of its own tasks, and tells the program at once.
    fn end(&self, fault: Option<Fault>) {
        // Two lanes can fault at once, and the second must not cut the first one's Terminate off.
        if self.closing.load(Acquire) && fault.as_ref().is_some_and(|fault| fault.tell.is_none()) {
            self.close(fault.clone());
            self.aborted.store(true, Release);
            self.lanes.iter().for_each(|lane| lane.task.wake());
        }
        self.queues.end(self.life, fault.as_ref());
        self.report_end();
    }

    fn report_end(&self) {
        let mut ending = self.ending.lock();
        let (handler, error) =
            (ending.handler.take(), ending.fault.as_ref().map(|fault| fault.error.clone()));
        drop(ending);
        handler.inspect(|handler| handler(ConnectionEvent::Ended(error)));
    }
}

pub(super) fn start(link: &Arc<Link>) {
    for (index, lane) in link.lanes.iter().enumerate() {
        let watchdog = Watchdog::new(link.queues.device.config.patience(), link.terms.peer_timeout);
        let mut driver = Driver {
            link: link.clone(),
            index,
            watchdog,
            supervisor: Supervisor::new(),
            holds_until: None,
            lingers_until: None,
            finished: false,
        };
        lane.task.start(async move {
            let lane = &driver.link.lanes[index];
            if let Err(error) = lane.task.watch(&lane.stream) {
                driver.link.end(Some(Fault::socket(error)));
            }
            poll_fn(|_| driver.turn()).await;
        });
    }
}

struct Driver {
    link: Arc<Link>,
    index: usize,
    /// Only the first stream's task uses these four.
    supervisor: Supervisor,
    watchdog: Watchdog,
    holds_until: Option<Instant>,
    lingers_until: Option<Instant>,
    finished: bool,
}

impl Driver {
    fn turn(&mut self) -> Poll<()> {
        if self.link.aborted.load(Acquire) {
            self.finished = true;
            return Poll::Ready(());
        }
        let read = self.link.read(self.index).unwrap_or_else(|fault| {
            self.link.end(Some(fault));
            Flow::Again
        });
        if self.index == FIRST {
            // Input comes first: it may explain a failed write, or be the last that the peer sent.
            self.attend(read);
        }
        let written = self.write();
        let link = &self.link;
        if link.needs_kick() {
            link.kick();
        }
        if read == Flow::Again || written == Flow::Again {
            link.lanes[self.index].task.wake();
        }
        // The first stream's task stays to the last, as it keeps the deadlines.
        let may_go = || self.index != FIRST || link.ending.lock().streams_left == 1;
        self.finished =
            read == Flow::Done && written == Flow::Done && link.closing.load(Acquire) && may_go();
        if self.finished { Poll::Ready(()) } else { Poll::Pending }
    }

    fn write(&self) -> Flow {
        let (link, lane) = (&*self.link, &self.link.lanes[self.index]);
        link.forget_kick(self.index);
        let mut steps = (0..BATCHES_IN_TURN).map(|_| lane.writer.lock().step(link, lane));
        steps.find(|&flow| flow != Flow::Again).unwrap_or(Flow::Again)
    }

    /// Looks after the whole link.
    fn attend(&mut self, read: Flow) {
        let now = Instant::now();
        if (read != Flow::Again || now >= self.watchdog.next_tick)
            && self.link.alert.swap(false, AcqRel)
            || self.lingers_until.is_some()
        {
            self.look_for_end(now);
        }
        if now >= self.watchdog.next_tick {
            self.tick(now);
        }
        if let Err(fault) = self.supervisor.review(&self.link, now) {
            self.link.raise(fault);
        }
        if self.link.is_holding() && now >= *self.holds_until.get_or_insert(now + MAX_HOLD) {
            self.holds_until = None;
            self.link.stop_holding();
        }
        self.link.first_task().wake_at(self.holds_until.unwrap_or(self.watchdog.next_tick));
    }

    fn look_for_end(&mut self, now: Instant) {
        let link = &*self.link;
        let (fault, exiting) = {
            let ending = link.ending.lock();
            (ending.fault.clone(), ending.exiting)
        };
        let outcome = link.sequencer.lock().outcome();
        let lingers_until = self.lingers_until.take().unwrap_or(now + LINGER);
        match (fault, outcome) {
            // A fault that is told to the peer is drained like a disconnect.
            (Some(fault), _) if fault.tell.is_some() && link.closing.load(Acquire) => {
                link.report_end()
            }
            (Some(fault), _) => link.end(Some(fault)),
            _ if link.closing.load(Acquire) => {}
            _ if exiting => link.queues.end(link.life, None),
            (None, Some(Err(violation))) => link.end(Some(violation.into())),
            (None, Some(Ok(()))) if now < lingers_until && link.queues.has_unpolled_receives() => {
                self.lingers_until = Some(lingers_until);
                link.first_task().wake_at(now + LINGER / 100);
            }
            (None, Some(Ok(()))) => link.end(None),
            (None, None) => {}
        }
    }

    fn tick(&mut self, now: Instant) {
        let link = &*self.link;
        let situation = Situation {
            must_answer: link.terms.extended
                || link.lanes[FIRST].stream.is_unacknowledged_for(self.watchdog.period),
            expecting: link.signs.peer_tickets() > link.effective()
                || link.sequencer.lock().is_expecting(),
            hung_up: link.first_task().saw_hangup(),
            closing: link.closing.load(Acquire),
        };
        if self.watchdog.tick(now, &link.signs, situation) {
            link.end(Some(ConnectionError::Stalled(self.watchdog.timeout).into()));
        } else if link.terms.extended && !situation.closing && link.controls.lock().is_empty() {
            link.say(Control::Heartbeat { tickets: link.tickets.load(Relaxed) });
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let link = &self.link;
        if !self.finished {
            link.end(Some(ConnectionError::Local("an internal error in pageferry".into()).into()));
        }
        // A forked child may hold the socket too, which would keep it open and watched.
        let lane = &link.lanes[self.index];
        let _ = lane.task.unwatch(&lane.stream);
        let _ = lane.stream.socket().shutdown(std::net::Shutdown::Both);
        let mut ending = link.ending.lock();
        ending.streams_left -= 1;
        let was_last = ending.streams_left == 0;
        drop(ending);
        if was_last {
            link.end(None);
            exit::closed(link);
        } else {
            link.first_task().wake();
        }
    }
}
