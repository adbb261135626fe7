//! A queue pair as a state machine: queues, credits, order and closing, with no socket, thread,
//! lock or clock. The program's requests and the link's reports go in, and [`Event`]s come out.
//!
//! A request has *completed* when all its jobs have been copied out of the program's memory, its
//! answer is in place if it has one, and every earlier request has completed. What has completed
//! still arrives after a disconnect.

mod send_queue;
mod session;
mod shutdown;
#[cfg(test)]
mod simulation;
mod watchdog;
mod work;

use std::collections::VecDeque;
use std::ops::Range;

use pageferry_iwarp::credit::{Credits, Grants};
use pageferry_iwarp::{Control, Violation};

use self::send_queue::SendQueue;
use self::session::Session;
pub(super) use self::session::{Answer, Terms};
pub(super) use self::shutdown::{Shutdown, Step};
pub(super) use self::watchdog::{Observation, Watchdog};
pub(super) use self::work::{
    Delivery, Event, FIRST_STREAM, Job, Local, Receive, Serial, Transfer, Work,
};
use super::fault::{Fault, Outcome};
use crate::{
    Completed, Completion, ConnectionError, Error, Operation, QueuePairNumber, QueuePairState,
    Result, Status,
};

pub(super) struct Core<B> {
    number: QueuePairNumber,
    phase: Phase<B>,
    send: SendQueue<B>,
    receives: VecDeque<Receive<B>>,
    /// A Send has arrived and found no receive.
    is_reader_waiting: bool,
    events: VecDeque<Event<B>>,
}

enum Phase<B> {
    Idle,
    /// Requests are taken, and wait.
    Connecting,
    Connected(Session<B>),
    /// Nothing more starts, but the link may still be using the program's memory.
    Stopping(Session<B>),
    /// Everything is flushed, the oldest request and the oldest receive with these statuses.
    Failed {
        request: Status,
        receive: Status,
    },
}

/// What the program does.
impl<B: Clone + Default> Core<B> {
    pub(super) fn new(number: QueuePairNumber) -> Self {
        let (send, receives, events) = Default::default();
        Self { number, phase: Phase::Idle, send, receives, is_reader_waiting: false, events }
    }

    /// A success of this queue pair's.
    pub(super) fn completion(&self, id: u64, kind: Completed, len: usize) -> Completion {
        let (len, status) = (len.try_into().unwrap_or(u32::MAX), Status::Success);
        Completion { id, status, kind, len, immediate: None, queue_pair: self.number }
    }

    pub(super) fn state(&self) -> QueuePairState {
        match self.phase {
            Phase::Idle => QueuePairState::Idle,
            Phase::Failed { .. } => QueuePairState::Error,
            _ => QueuePairState::Ready,
        }
    }

    /// Whether such a request may be posted.
    pub(super) fn check(&self, operation: Operation) -> Result<()> {
        match &self.phase {
            Phase::Idle => Err(Error::Invalid("the queue pair is not connected yet")),
            Phase::Connected(session) => session.check(operation),
            _ => Ok(()),
        }
    }

    pub(super) fn post(&mut self, work: Work<B>) {
        self.send.push(work);
    }

    pub(super) fn post_receive(&mut self, receive: Receive<B>) {
        self.receives.push_back(receive);
        if let Phase::Connected(session) = &mut self.phase {
            session.account(|grants| grants.post(1), &mut self.events);
        }
        if std::mem::take(&mut self.is_reader_waiting) {
            self.events.push_back(Event::WakeReader);
        }
    }

    /// From here on, Writes go to a guest's memory, which nothing else changes.
    pub(super) fn carry_migration(&mut self) {
        if let Phase::Connected(session) = &mut self.phase {
            session.is_migration = true;
        }
    }

    /// The next thing to do. Call it after every change, until it gives `None`.
    pub(super) fn poll(&mut self) -> Option<Event<B>> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        match &mut self.phase {
            Phase::Connected(_) | Phase::Stopping(_) if self.send.has_finished_oldest() => {
                self.send.complete(Status::Success, self.number)
            }
            Phase::Connected(session) => {
                if let Err(fault) = self.send.start_next(session, &mut self.events) {
                    self.raise(fault.of_request(Status::LocalProtection));
                }
                self.events.pop_front()
            }
            Phase::Failed { request, .. } if !self.send.is_empty() => {
                self.send.complete(std::mem::replace(request, Status::Flushed), self.number)
            }
            Phase::Failed { receive, .. } => {
                let status = std::mem::replace(receive, Status::Flushed);
                self.complete_receive(status, Delivery::send(0))
            }
            _ => None,
        }
    }

    fn complete_receive(&mut self, status: Status, delivery: Delivery) -> Option<Event<B>> {
        let (id, Delivery { kind, len, immediate, solicited }) =
            (self.receives.pop_front()?.id, delivery);
        let completion = Completion { status, immediate, ..self.completion(id, kind, len) };
        Some(Event::ReceiveCompleted { completion, solicited })
    }
}

/// The life of a connection.
impl<B: Clone + Default> Core<B> {
    pub(super) fn begin_connecting(&mut self) -> Result<()> {
        if !matches!(self.phase, Phase::Idle) {
            return Err(Error::Invalid("the queue pair has been connected before: reset it first"));
        }
        self.phase = Phase::Connecting;
        Ok(())
    }

    /// Returns false if the program has disconnected meanwhile. Without `grants_credits` the peer
    /// sends at will, and an early Send waits in the socket.
    pub(super) fn connect(&mut self, terms: Terms, grants_credits: bool) -> bool {
        let is_wanted = matches!(self.phase, Phase::Connecting);
        if is_wanted {
            let receives = u32::try_from(self.receives.len()).ok().filter(|_| grants_credits);
            let credits = receives.unwrap_or(Credits::UNLIMITED);
            self.phase = Phase::Connected(Session::new(terms, credits, &mut self.events));
        }
        is_wanted
    }

    /// Starts nothing more. Returns whether there is a link, which must close before [`fail`](Self::fail).
    pub(super) fn stop(&mut self) -> bool {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Idle) {
            Phase::Connected(session) => Phase::Stopping(session),
            other => other,
        };
        matches!(self.phase, Phase::Stopping(_))
    }

    /// Stops, and asks for the connection to be ended with `fault`.
    pub(super) fn raise(&mut self, fault: Fault) {
        self.stop();
        self.events.push_back(Event::Failed(fault));
    }

    /// Gives all buffers back to the program. Returns false if that has happened before.
    pub(super) fn fail(&mut self, fault: Option<&Fault>) -> bool {
        let (request, receive) = fault
            .map_or((Status::Flushed, Status::Flushed), |fault| (fault.request, fault.receive));
        let is_news = !matches!(self.phase, Phase::Failed { .. });
        if is_news {
            self.phase = Phase::Failed { request, receive };
        }
        is_news
    }
}

/// What the link reports and asks.
impl<B: Clone + Default> Core<B> {
    /// One job of this request has been copied out.
    pub(super) fn copied(&mut self, serial: Serial) {
        self.send.finish_part(serial);
    }

    pub(super) fn handle_control(&mut self, control: Control) {
        match (&mut self.phase, control) {
            (Phase::Connected(session), Control::Credit(count)) => session.credits.add(count),
            (Phase::Connected(session), Control::Want) => {
                session.account(Grants::want, &mut self.events);
            }
            _ => {}
        }
    }

    /// The buffer for an incoming Send that reaches up to byte `end`. If there is none yet,
    /// [`Event::WakeReader`] comes when there is.
    pub(super) fn receive_buffer(&mut self, end: usize) -> Outcome<Option<B>> {
        self.session()?;
        self.is_reader_waiting = self.receives.is_empty();
        let Some(receive) = self.receives.front() else { return Ok(None) };
        match &receive.buffer {
            _ if end > receive.len => {
                Err(Fault::from(Violation::TooLong).of_receive(Status::LocalLength))
            }
            Ok(buffer) => Ok(Some(buffer.clone())),
            Err(_) if end == 0 => Ok(Some(B::default())),
            Err(refusal) => Err(Fault::local(format!("a receive buffer is refused, as {refusal}"))
                .of_receive(Status::LocalProtection)),
        }
    }

    /// A whole Send is in that buffer.
    pub(super) fn deliver(&mut self, delivery: Delivery) {
        if let Phase::Connected(session) = &mut self.phase {
            session.account(Grants::consume, &mut self.events);
        }
        let completed = self.complete_receive(Status::Success, delivery);
        self.events.extend(completed);
    }

    /// Where part of the answer to the oldest Read or atomic goes.
    pub(super) fn answer_buffer(&mut self, answer: Answer) -> Outcome<(&B, Range<usize>)> {
        self.session()?.answer_buffer(answer)
    }

    /// That answer is in place.
    pub(super) fn answered(&mut self) -> Outcome {
        let serial = self.session()?.answered()?;
        self.send.finish_part(serial);
        Ok(())
    }

    pub(super) fn awaits_answer(&mut self) -> bool {
        self.session().is_ok_and(|session| session.awaits_answer())
    }

    /// How many tickets have been given out.
    pub(super) fn tickets(&mut self) -> u64 {
        self.session().map_or(0, |session| session.tickets)
    }

    /// Whether the peer has said that Sends need no credits, as it lets them wait for a receive.
    pub(super) fn sends_at_will(&mut self) -> bool {
        self.session().is_ok_and(|session| session.credits.are_unlimited())
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.send.is_empty()
    }

    pub(super) fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    pub(super) fn oldest_incomplete(&self) -> Serial {
        self.send.oldest
    }

    /// Whether the peer may have got a Send that has not completed here.
    pub(super) fn has_send_under_way(&self) -> bool {
        self.send.sends_under_way > 0
    }

    fn session(&mut self) -> Outcome<&mut Session<B>> {
        match &mut self.phase {
            Phase::Connected(session) | Phase::Stopping(session) => Ok(session),
            _ => Err(ConnectionError::Abandoned.into()),
        }
    }
}
