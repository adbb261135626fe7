//! The host that the guest moves to.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use pageferry_verbs::chunked::{Channel, ChunkError, Target, Writer};
use pageferry_verbs::{self as verbs, Listener};

use crate::error::{Ending, Error, Failure, Handover, Result, Stayed};
use crate::handover::{Destination, Event, Outcome};
use crate::{Arrival, Cancel, DestinationVm, GuestRange, Message, Migration, Ram};

/// How soon waiting for a source notices that it is cancelled.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Migration {
    /// Waits for a source, until cancelled. The only failure is [`Failure::Stayed`].
    pub fn accept(&self, listener: &Listener) -> Result<Incoming, Failure> {
        let mut channel = self.configure(self.wait_for_source(listener).map_err(Failure::Stayed)?);
        let began = Instant::now();
        let hello = channel.receive().map_err(Error::from).and_then(|bytes| {
            let Message::Hello { layout, description } = Message::parse(&bytes)? else {
                return Err(Error::Protocol);
            };
            Ok((layout, description.to_vec()))
        });
        let (layout, description) = hello.map_err(|cause| decline(&mut channel, cause))?;
        Ok(Incoming { settings: self.clone(), channel, layout, description, began })
    }

    fn wait_for_source(&self, listener: &Listener) -> Result<Channel> {
        while !self.cancel.is_cancelled() {
            match Channel::accept(&self.device, listener, CANCEL_POLL_INTERVAL) {
                Err(ChunkError::Device(verbs::Error::TimedOut(_))) => {}
                other => return Ok(other?),
            }
        }
        Err(Error::Cancelled)
    }
}

fn decline(channel: &mut Channel, cause: Error) -> Failure {
    channel.abort(&cause.to_string());
    Failure::Stayed(cause)
}

/// A source that offers its guest. It waits for an answer for its `stall_timeout`.
pub struct Incoming {
    settings: Migration,
    channel: Channel,
    layout: Vec<GuestRange>,
    description: Vec<u8>,
    began: Instant,
}

impl Incoming {
    /// Where the source calls from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.channel.peer_addr()
    }

    /// The guest's memory regions.
    pub fn layout(&self) -> &[GuestRange] {
        &self.layout
    }

    /// The source's [`Migration::description`].
    pub fn description(&self) -> &[u8] {
        &self.description
    }

    /// Refuses the guest. Both hosts' errors give `reason`.
    pub fn refuse(mut self, reason: impl Display) -> Failure {
        decline(&mut self.channel, Error::Refused(reason.to_string()))
    }

    /// Takes the guest into `vm`, whatever its memory holds now. After an error, throw it away.
    pub fn arrive(self, vm: &mut dyn DestinationVm) -> Result<Handover<Arrival>, Stayed<Arrival>> {
        match vm.ram() {
            Ok(ram) => self.arrive_in(&ram, ram.take_zeroed(), vm),
            Err(cause) => Err(self.give_up(Ram::hook_failed(cause))),
        }
    }

    pub(crate) fn arrive_in(
        mut self,
        ram: &Ram,
        is_zero: bool,
        vm: &mut dyn DestinationVm,
    ) -> Ending<Arrival> {
        let channel = &mut self.channel;
        let welcomed = ram.check_matches(&self.layout).and_then(|()| {
            channel.send(&Message::Welcome.to_bytes())?;
            let new = if is_zero { Target::zeroed } else { Target::new };
            Ok(new(channel, &ram.parts, self.settings.pinning)?)
        });
        let mut takeover = match welcomed {
            Ok(target) => Takeover { target, ram, vm, is_paused: false },
            Err(cause) => return Err(self.give_up(cause)),
        };
        let (outcome, cause) = takeover.run(self.settings.stall_timeout);
        let arrival = Arrival { total: self.began.elapsed(), paused: takeover.is_paused };
        // Only now, with the guest running or given up, are the regions released.
        let channel = takeover.target.channel();
        match (outcome, &cause) {
            (Outcome::Stayed, Some(cause)) => channel.abort(&cause.to_string()),
            (Outcome::Moved, _) => channel.close(),
            _ => channel.disconnect(),
        }
        outcome.explain(cause, arrival)
    }

    fn give_up(mut self, cause: Error) -> Stayed<Arrival> {
        self.channel.abort(&cause.to_string());
        Stayed::new(cause, Arrival { total: self.began.elapsed(), paused: false })
    }
}

struct Takeover<'a> {
    target: Target<'a>,
    ram: &'a Ram,
    vm: &'a mut dyn DestinationVm,
    is_paused: bool,
}

impl Takeover<'_> {
    fn run(&mut self, patience: Duration) -> (Outcome, Option<Error>) {
        let (mut state, mut cause, mut message) = (Destination::AwaitState, None, Vec::new());
        loop {
            let target = &mut self.target;
            let result = match state {
                Destination::AwaitState => {
                    target.channel().patience = patience.saturating_mul(Writer::BACKLOG);
                    target.receive().map(|bytes| message = bytes).map_err(Error::from)
                }
                Destination::Load => self.load(&message),
                Destination::SendLoaded => {
                    let channel = target.channel();
                    (channel.patience, channel.cancel) = (patience, Cancel::default());
                    target.send(&Message::Loaded.to_bytes()).map_err(Error::from)
                }
                Destination::AwaitCommit => (target.receive().map_err(Error::from))
                    .and_then(|bytes| Message::Commit.expect_in(&bytes)),
                Destination::Resume if self.is_paused => Ok(()),
                Destination::Resume => self.vm.resume().map_err(Error::hook("resume the guest")),
                Destination::SendRunning => {
                    target.send(&Message::Running.to_bytes()).map_err(Error::from)
                }
                Destination::End(outcome) => return (outcome, cause),
            };
            state = state.next(Event::of(result, &mut cause));
        }
    }

    fn load(&mut self, message: &[u8]) -> Result<()> {
        let saved;
        (saved, self.is_paused) = match Message::parse(message)? {
            Message::State(saved) => (saved, false),
            Message::PausedState(saved) => (saved, true),
            _ => return Err(Error::Protocol),
        };
        self.vm.load(saved).map_err(Error::hook("load the state"))?;
        self.ram.check_is_still(self.vm.ram())?;
        // A source that has gone meanwhile cannot have committed, so that is no cause for doubt.
        Ok(self.target.channel().poll()?)
    }
}
