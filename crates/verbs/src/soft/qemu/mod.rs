//! All that the device does for QEMU. A [`Policy`] stands between the program and the core of each
//! connection that begins with QEMU's handshake, and of no other.
//!
//! At either end it makes up for three of QEMU's habits:
//!
//! - QEMU posts a receive again before it has read the message in it. So a receive is passed on only
//!   with QEMU's next Send, by which it asks for more.
//! - QEMU sends its ERROR message under its big lock and waits for it, which would freeze the guest
//!   behind a backlog. The message is dropped: the disconnect that follows says the same.
//! - QEMU gives up if a Send finds the queue full of Writes. So there is always room for one.
//!
//! At the end that sends a guest, a [`Source`] does the rest.

mod link_rate;
mod pace;
mod sample;
#[cfg(test)]
mod simulation;
mod source;
mod summary;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pageferry_iwarp::qemu::{self as dialogue, Kind, MAX_MESSAGE_LEN};
use pageferry_iwarp::setup;

pub(super) use self::link_rate::LinkReading;
use self::source::Source;
use self::summary::Summary;
use super::config::SoftConfig;
use super::core::{Core, Event, Local, Receive, Terms, Work};
use super::counters::Counters;
use super::device::Shared;
use super::fault::{Fault, Outcome};
use super::keys::{Keys, Slices, cut, publish};
use crate::{Completed, Completion, ConnectionError, Operation, QueuePairState, Result, Status};

/// QEMU connects and begins its migration under its big lock, so the guest stands still meanwhile.
/// Each step of that fails if the peer has not answered within this time.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_millis(400);
/// How many Writes a source may have posted that are not reported. With its 512, the pace would
/// take hold half a gigabyte late. It takes a full queue in its stride.
const UNREPORTED_WRITES: u32 = 4;

/// The other end of a connection of QEMU's.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    addr: SocketAddr,
    is_initiator: bool,
}

impl Peer {
    /// There is one if `request` is QEMU's handshake. `is_initiator` says whether the peer sent it.
    pub(super) fn recognise(
        config: &SoftConfig,
        request: &setup::Terms,
        addr: SocketAddr,
        is_initiator: bool,
    ) -> Option<Self> {
        (config.qemu_aware && dialogue::is_handshake(request))
            .then_some(Self { addr, is_initiator })
    }
}

/// Has the QEMU that gets `request` register whole blocks, which costs nothing on this device. The
/// source's device then knows every key, and QEMU needs no round trip for each MiB.
pub(super) fn prepare_request(config: &SoftConfig, request: &mut setup::Request) {
    if config.qemu_aware
        && request.offer != setup::Offer::None
        && dialogue::is_handshake(&request.terms)
    {
        dialogue::ask_for_whole_blocks(&mut request.terms);
    }
}

pub(super) struct Policy {
    pub is_destination: bool,
    summary: Summary,
    /// QEMU's receives that the core has not been given.
    receives: VecDeque<Receive<Slices>>,
    /// An initiator has one until its first message shows that it is the return path's reader.
    source: Option<Source>,
    first_sent_at: Option<Instant>,
    has_listed_blocks: bool,
    /// What the peer's TCP had acknowledged when it last had nothing more to, and when that was.
    last_answer: (u64, Instant),
    events: VecDeque<Event<Slices>>,
}

impl Policy {
    pub(super) fn new(
        peer: Peer,
        device: &Shared,
        keys: &Arc<Keys>,
        counters: &Arc<Counters>,
    ) -> Result<Self> {
        if let Some(host) = device.config.qemu_host {
            host.recognised();
        }
        let is_encrypted = device.config.security.key().is_some();
        Ok(Self {
            is_destination: peer.is_initiator,
            summary: Summary {
                peer: peer.addr,
                is_encrypted,
                lanes: 0,
                counters: counters.clone(),
            },
            receives: VecDeque::new(),
            source: (!peer.is_initiator)
                .then(|| Source::new(device, keys, counters))
                .transpose()?,
            first_sent_at: None,
            has_listed_blocks: false,
            last_answer: (0, Instant::now()),
            events: VecDeque::new(),
        })
    }

    pub(super) fn connect(&mut self, terms: Terms) {
        self.summary.lanes = terms.lanes;
        if let Some(source) = &mut self.source {
            source.has_lanes = terms.lanes > 0;
        }
    }

    pub(super) fn is_source(&self) -> bool {
        self.source.is_some() && self.first_sent_at.is_some()
    }

    pub(super) fn lends_pages(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.lends_pages)
    }

    /// How many requests may be posted and not polled, this one included.
    pub(super) fn send_depth(&self, operation: Operation, depth: u32) -> u32 {
        match operation {
            Operation::Write { .. } if self.is_source() => depth.min(UNREPORTED_WRITES),
            Operation::Send { .. } => depth + 1,
            _ => depth,
        }
    }

    pub(super) fn post_receive(&mut self, receive: Receive<Slices>) {
        self.receives.push_back(receive);
    }

    pub(super) fn post(&mut self, core: &mut Core<Slices>, work: Work<Slices>) {
        let message = read_message(&work);
        let kind = message.as_deref().map(Kind::of);
        if kind == Some(Kind::Error) {
            let completion = core.completion(work.id, Completed::Send, work.len);
            return self.events.push_back(Event::RequestCompleted { completion, signalled: true });
        }
        if self.first_sent_at.is_none() {
            let now = Instant::now();
            (self.first_sent_at, self.last_answer) = (Some(now), (0, now));
            self.source.take_if(|_| kind == Some(Kind::Ready));
            if let Some(source) = &mut self.source {
                source.begin(core, now);
                // The first stream's task has to start the ticks.
                self.events.push_back(Event::WakeReader);
            }
        }
        self.has_listed_blocks |= kind == Some(Kind::Blocks);
        match &mut self.source {
            Some(source) => source.post(core, work, message),
            None => {
                self.receives.drain(..).for_each(|receive| core.post_receive(receive));
                core.post(work);
            }
        }
    }

    /// Takes the place of [`Core::poll`].
    pub(super) fn poll(
        &mut self,
        core: &mut Core<Slices>,
        now: impl FnOnce() -> Instant,
    ) -> Option<Event<Slices>> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        let mut source = self.source.as_mut().filter(|_| self.first_sent_at.is_some());
        while let Some(event) = core.poll() {
            match (event, &mut source) {
                (Event::RequestCompleted { completion, .. }, Some(source)) => {
                    if completion.status == Status::Success {
                        source.note_completed();
                    }
                }
                (Event::ReceiveCompleted { completion, .. }, Some(source)) => {
                    if completion.status == Status::Success
                        && let Err(fault) = source.receive(core, completion.len as usize)
                    {
                        core.raise(fault);
                    }
                }
                (event, _) => return Some(event),
            }
        }
        let has_ended = core.state() == QueuePairState::Error;
        let reported = source
            .as_mut()
            .and_then(|source| if has_ended { source.flush() } else { source.report(now) });
        if let Some(completion) = reported {
            return Some(Event::RequestCompleted { completion, signalled: true });
        }
        let inbox = source.map(|source| &mut source.inbox).filter(|inbox| !inbox.is_empty());
        let receive = (has_ended || inbox.is_some()).then(|| self.receives.pop_front())??;
        let message = inbox.and_then(VecDeque::pop_front);
        let status = match message.as_deref().map(|message| fill(&receive, message)) {
            Some(Ok(())) => Status::Success,
            Some(Err(fault)) => {
                core.raise(fault);
                Status::LocalProtection
            }
            None => Status::Flushed,
        };
        let len = message.map_or(0, |message| message.len());
        let completion =
            Completion { status, ..core.completion(receive.id, Completed::Receive, len) };
        Some(Event::ReceiveCompleted { completion, solicited: false })
    }

    /// Gives a source the state of its link, and returns when it wants the next.
    pub(super) fn tick(
        &mut self,
        core: &mut Core<Slices>,
        now: Instant,
        reading: LinkReading,
    ) -> Option<Instant> {
        let (source, began) = (self.source.as_mut()?, self.first_sent_at?);
        source.note_link(now, reading);
        if !reading.is_unacknowledged || reading.acked_bytes != self.last_answer.0 {
            self.last_answer = (reading.acked_bytes, now);
        } else if source.blocks.is_none() && now >= self.last_answer.1 + ANSWER_TIMEOUT {
            core.raise(ConnectionError::PacketsLost.into());
        }
        // Often at first, so that a fast link is known before a small guest has gone.
        Some(
            now + (now.saturating_duration_since(began) / 4)
                .clamp(Duration::from_millis(1), Duration::from_millis(5)),
        )
    }

    /// The connection has ended. If it carried a guest, it leaves a line in QEMU's log.
    pub(super) fn log_summary(&self) {
        let is_source = self.source.as_ref().is_some_and(|source| source.blocks.is_some());
        if let Some(began) = self.first_sent_at.filter(|_| is_source || self.has_listed_blocks) {
            let is_unfinished = self.source.as_ref().is_some_and(|source| !source.has_finished);
            let line = self.summary.line(is_source, is_unfinished, began.elapsed());
            tracing::warn!("pageferry: {line}");
        }
    }
}

/// The content of a plain Send that may be one of QEMU's messages.
fn read_message(work: &Work<Slices>) -> Option<Vec<u8>> {
    let (Operation::Send { immediate: None }, Ok(Local::Registered(slices)), ..=MAX_MESSAGE_LEN) =
        (work.operation, &work.local, work.len)
    else {
        return None;
    };
    let mut message = Vec::new();
    slices.iter().try_for_each(|slice| slice.append_to(&mut message)).ok().map(|()| message)
}

fn fill(receive: &Receive<Slices>, message: &[u8]) -> Outcome {
    let buffer = receive.buffer.as_ref().ok().filter(|_| message.len() <= receive.len);
    let buffer = buffer.ok_or_else(|| Fault::local("a receive buffer is refused, or too short"))?;
    publish(cut(buffer, 0..message.len()), message)
}
