//! The host that the guest moves to.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use pageferry_verbs::chunked::{Channel, ChunkError, Target, Writer};
use pageferry_verbs::{self as verbs, Listener};

use crate::error::{Error, Failure, Result};
use crate::handover::{Destination, Event, Outcome};
use crate::{Arrival, Cancel, GuestRange, Message, Migration, Ram, Vm};

/// How soon waiting for a source notices that it is cancelled.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Migration {
    /// Waits for a source, and takes its guest into `ram`. On success the guest runs here.
    pub fn receive(
        &self,
        listener: &Listener,
        ram: &Ram,
        vm: &mut dyn Vm,
    ) -> Result<Arrival, Failure> {
        self.accept(listener)?.receive(ram, vm)
    }

    /// Waits for a source, until cancelled. For a VMM that builds its machine to suit the guest.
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

    /// Takes the guest into `ram`, whatever that holds now. On success the guest runs here.
    pub fn receive(mut self, ram: &Ram, vm: &mut dyn Vm) -> Result<Arrival, Failure> {
        let channel = &mut self.channel;
        let welcomed = ram.check_matches(&self.layout).and_then(|()| {
            channel.send(&Message::Welcome.to_bytes())?;
            let new = if ram.take_zeroed() { Target::zeroed } else { Target::new };
            Ok(new(channel, &ram.parts, self.settings.pinning)?)
        });
        let mut target = match welcomed {
            Ok(target) => target,
            Err(cause) => return Err(decline(&mut self.channel, cause)),
        };
        let (outcome, cause) = take_over(&mut target, ram, vm, self.settings.stall_timeout);
        let arrival = Arrival { total: self.began.elapsed() };
        // Only now, with the guest running or given up, are the regions released.
        match (outcome, &cause) {
            (Outcome::Stayed, Some(cause)) => target.channel().abort(&cause.to_string()),
            (Outcome::Moved, _) => target.channel().close(),
            _ => target.channel().disconnect(),
        }
        outcome.explain(cause).map(|()| arrival)
    }
}

fn take_over(
    target: &mut Target<'_>,
    ram: &Ram,
    vm: &mut dyn Vm,
    patience: Duration,
) -> (Outcome, Option<Error>) {
    let (mut state, mut cause, mut message) = (Destination::AwaitState, None, Vec::new());
    loop {
        let result = match state {
            Destination::AwaitState => {
                target.channel().patience = patience.saturating_mul(Writer::BACKLOG);
                target.receive().map(|bytes| message = bytes).map_err(Error::from)
            }
            Destination::Load => load(&message, target.channel(), ram, vm),
            Destination::SendLoaded => {
                let channel = target.channel();
                (channel.patience, channel.cancel) = (patience, Cancel::default());
                target.send(&Message::Loaded.to_bytes()).map_err(Error::from)
            }
            Destination::AwaitCommit => {
                target.receive().map_err(Error::from).and_then(|m| Message::Commit.expect_in(&m))
            }
            Destination::Resume => vm.resume().map_err(Error::hook("resume the guest")),
            Destination::SendRunning => {
                target.send(&Message::Running.to_bytes()).map_err(Error::from)
            }
            Destination::End(outcome) => return (outcome, cause),
        };
        state = state.next(Event::of(result, &mut cause));
    }
}

fn load(message: &[u8], channel: &mut Channel, ram: &Ram, vm: &mut dyn Vm) -> Result<()> {
    let Message::State(saved) = Message::parse(message)? else { return Err(Error::Protocol) };
    vm.load(saved).map_err(Error::hook("load the state"))?;
    ram.check_is_still(vm.current_ram())?;
    // A source that has gone meanwhile cannot have committed, so that is no cause for doubt.
    Ok(channel.poll()?)
}
