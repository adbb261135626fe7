//! A relay: it admits streams, gives each a thread, and knows when it may stop.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pageferry_verbs::Mailbox;
use rustix::event::{PollFd, PollFlags};

use crate::devices::{Devices, Port, Width};
use crate::qemu::Migration;
use crate::sleep::sleep_on;
use crate::stream::{Opening, Ticket, Turn};
use crate::wire::Hello;
use crate::{Direction, Intake, Refusal, Report, Settings, StartError};

/// Streams at once in each direction, so that callers cannot keep this host's guests from leaving.
const MAX_STREAMS: usize = 256;
/// The pause after a connection could not be accepted, as for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What a running relay has to tell.
#[derive(Debug)]
pub enum Event {
    /// A stream has ended, or was refused.
    Ended(Report),
    /// It was asked to stop, and first waits for this many streams.
    Draining(usize),
    /// It is at work. This comes at least twice in each stall timeout.
    Alive,
}

/// An open stream, by what its report will say.
type Open = (Direction, IpAddr, u16);

/// One host's relay.
pub struct Relay {
    settings: Arc<Settings>,
    devices: Devices,
    ports: Vec<Port>,
    open: Vec<Open>,
    /// For open streams that are alike, the ticket of the latest and what they share.
    latest: HashMap<Open, (Ticket, Migration)>,
    ended: Arc<Mailbox<Report>>,
    draining: bool,
}

impl Relay {
    /// Opens the devices. Do so after [giving up privilege](crate::give_up_privilege): the kernel
    /// refuses a NIC's commands from other credentials than those that opened it.
    pub fn new(settings: Settings) -> Result<Self, StartError> {
        settings.check()?;
        Ok(Self {
            devices: Devices::open(settings.device, &settings.security, settings.stall_timeout)?,
            settings: Arc::new(settings),
            ports: Vec::new(),
            open: Vec::new(),
            latest: HashMap::new(),
            ended: Arc::new(Mailbox::new()?),
            draining: false,
        })
    }

    /// Listens for other relays on `host`, or else on all addresses.
    pub fn listen(&mut self, host: Option<IpAddr>) -> Result<(), StartError> {
        self.ports = self.devices.listen(host, self.settings.port)?;
        Ok(())
    }

    /// The names of its devices, best first.
    pub fn device_names(&self) -> Vec<String> {
        let devices = self.devices.for_stream(Width::Wide);
        devices.map(|device| device.attributes().name.clone()).collect()
    }

    /// Carries the connections of `intakes` and of other relays.
    ///
    /// After a byte on `stop`, it takes only further streams of the hosts that it is working with,
    /// since a migration opens its streams one by one, and returns when none is left. After a second
    /// byte, or when the other end of `stop` is closed, it returns at once.
    pub fn run(
        mut self,
        intakes: &[Intake],
        mut stop: &UnixStream,
        mut tell: impl FnMut(Event),
    ) -> io::Result<()> {
        stop.set_nonblocking(true)?;
        while !(self.draining && self.open.is_empty()) {
            self.wait(intakes, stop)?;
            match stop.read(&mut [0]) {
                Ok(1) if !self.draining => {
                    self.draining = true;
                    tell(Event::Draining(self.open.len()));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                stopped => return stopped.map(drop),
            }
            while let Some(report) = self.ended.try_pop() {
                let open = (report.direction, report.peer, report.port);
                if let Some(index) = self.open.iter().position(|other| *other == open) {
                    self.open.swap_remove(index);
                }
                self.latest.retain(|open, _| self.open.contains(open));
                tell(Event::Ended(report));
            }
            let outgoing = intakes.iter().filter_map(accept);
            let incoming = self.ports.iter().filter_map(take_call);
            for opening in outgoing.chain(incoming).collect::<Vec<_>>() {
                if let Err(report) = self.admit(opening) {
                    tell(Event::Ended(*report));
                }
            }
            tell(Event::Alive);
        }
        Ok(())
    }

    fn wait(&self, intakes: &[Intake], stop: &UnixStream) -> io::Result<()> {
        let listeners = self.ports.iter().map(|port| port.listener.as_fd());
        let all = intakes.iter().map(AsFd::as_fd).chain(listeners);
        let all = all.chain([stop.as_fd(), self.ended.as_fd()]);
        let mut watched: Vec<_> =
            all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        sleep_on(&mut watched, self.settings.stall_timeout / 3)
    }

    /// Starts the stream's thread, or gives the report of its refusal.
    fn admit(&mut self, opening: Opening) -> Result<(), Box<Report>> {
        let unstarted = opening.report();
        let open @ (direction, peer, port) = (unstarted.direction, unstarted.peer, unstarted.port);
        if self.draining && self.open.iter().all(|&(_, other, _)| other != peer) {
            return Err(opening.refuse(Refusal::Stopping, &self.settings).into());
        }
        if self.open.iter().filter(|&&(other, ..)| other == direction).count() >= MAX_STREAMS {
            return Err(opening.refuse(Refusal::Full, &self.settings).into());
        }
        let width = if self.open.contains(&open) { Width::Narrow } else { Width::Wide };
        let devices: Vec<_> = self.devices.for_stream(width).cloned().collect();
        let (previous, migration) = self.latest.remove(&open).unzip();
        let ((turn, ticket), migration) = (Turn::after(previous), migration.unwrap_or_default());
        let shared = migration.clone();
        let (settings, ended) = (self.settings.clone(), self.ended.clone());
        let failed = move |error: io::Error| Report {
            error: Some(error.into()),
            ..Report::new(direction, peer, port)
        };
        let carry = move || {
            // Without a report, the stream would count as open for ever.
            let report = catch_unwind(AssertUnwindSafe(|| {
                opening.carry(turn, shared, devices, width, &settings)
            }));
            ended.push(report.unwrap_or_else(|_| failed(io::Error::other("a bug in pageferry"))));
        };
        thread::Builder::new().name("stream".into()).spawn(carry).map_err(failed)?;
        self.open.push(open);
        self.latest.insert(open, (ticket, migration));
        Ok(())
    }
}

fn accept(intake: &Intake) -> Option<Opening> {
    match intake.accept() {
        Ok(accepted) => {
            accepted.map(|(socket, destination)| Opening::Outgoing { socket, destination })
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        Err(error) => {
            tracing::warn!("pageferry: cannot accept a connection: {error}");
            thread::sleep(ACCEPT_PAUSE);
            None
        }
    }
}

/// A caller that is no relay is refused, and is not worth a line in the log.
fn take_call(port: &Port) -> Option<Opening> {
    let request = port.listener.next(Duration::ZERO).ok()?;
    let hello = Hello::parse(&request.greeting.private_data)?;
    Some(Opening::Incoming { request, hello, device: port.device.clone() })
}
