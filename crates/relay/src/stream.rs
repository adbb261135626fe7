//! One stream, from its first packet to its report.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use pageferry_units::human::{self, as_milliseconds};
use pageferry_verbs::{ConnectRequest, Device};
use serde::Serialize;
use socket2::{Domain, Socket, Type};

use crate::buffer::Buffer;
use crate::devices::Width;
use crate::link::{Link, Queues};
use crate::pump::{Pump, reset_on_close};
use crate::qemu::Migration;
use crate::wire::{Answer, Hello, Purpose, Ring, VERSION, Verdict};
use crate::{Refusal, Settings, StreamError, probe};

/// What a socket to a program holds back, beyond the ring.
const UNSENT_LEN: u32 = 128 << 10;

/// Which host's program opened a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Direction {
    /// This host's.
    #[serde(rename = "to")]
    Outgoing,
    /// The other's.
    #[serde(rename = "from")]
    Incoming,
}

/// How a stream went.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Which host's program opened it.
    pub direction: Direction,
    /// The other host.
    pub peer: IpAddr,
    /// The port that was called, or 0 for a [check](crate::check).
    pub port: u16,
    /// The name of the device that carried it, if one did.
    pub device: Option<String>,
    /// Bytes taken from this host's program.
    pub sent_bytes: u64,
    /// Bytes given to this host's program.
    pub received_bytes: u64,
    /// Bytes that the soft device sent for it. A NIC does not count them.
    pub wire_bytes: u64,
    /// How long it was open.
    #[serde(rename = "duration_ms", serialize_with = "as_milliseconds")]
    pub duration: Duration,
    /// Why it did not come to an orderly end.
    pub error: Option<StreamError>,
}

/// One line for a log.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.direction {
            _ if self.port == 0 => write!(f, "a check from {}", self.peer)?,
            Direction::Outgoing => write!(f, "to {}", SocketAddr::new(self.peer, self.port))?,
            Direction::Incoming => write!(f, "from {} to port {}", self.peer, self.port)?,
        }
        if let Some(device) = self.device.as_ref().filter(|_| self.port != 0) {
            write!(f, " on {device}: sent {}", human::size(self.sent_bytes))?;
            if self.wire_bytes > 0 {
                write!(f, " ({} on the wire)", human::size(self.wire_bytes))?;
            }
            let (received, time) =
                (human::size(self.received_bytes), human::duration(self.duration));
            write!(f, ", received {received}, in {time}")?;
        }
        self.error.as_ref().map_or(Ok(()), |error| write!(f, ": failed: {error}"))
    }
}

impl Report {
    pub(crate) fn new(direction: Direction, peer: IpAddr, port: u16) -> Self {
        Self {
            direction,
            peer: peer.to_canonical(),
            port,
            device: None,
            sent_bytes: 0,
            received_bytes: 0,
            wire_bytes: 0,
            duration: Duration::ZERO,
            error: None,
        }
    }
}

/// A stream's place among those to one port, which are set up in the order in which they came.
/// QEMU tells its main channel from a multifd or postcopy one by that order.
pub(crate) struct Turn {
    previous: Option<Ticket>,
    _held: Sender<()>,
}

/// Lets the next stream wait until a [`Turn`] is dropped.
pub(crate) struct Ticket(Receiver<()>);

impl Turn {
    pub(crate) fn after(previous: Option<Ticket>) -> (Self, Ticket) {
        let (_held, ticket) = channel();
        (Self { previous, _held }, Ticket(ticket))
    }

    /// The limit keeps calls to a host that is down from failing only one by one.
    fn wait(&self, limit: Duration) {
        if let Some(Ticket(previous)) = &self.previous {
            let _ = previous.recv_timeout(limit);
        }
    }
}

/// A stream that has not been set up.
pub(crate) enum Opening {
    /// A connection of this host's program to `destination`.
    Outgoing { socket: Socket, destination: SocketAddr },
    /// Another relay's call.
    Incoming { request: ConnectRequest, hello: Hello, device: Device },
}

impl Opening {
    /// Its report so far.
    pub(crate) fn report(&self) -> Report {
        match self {
            Self::Outgoing { destination, .. } => {
                Report::new(Direction::Outgoing, destination.ip(), destination.port())
            }
            Self::Incoming { request, hello, .. } => {
                let port = if let Purpose::Stream { port, .. } = hello.purpose { port } else { 0 };
                Report::new(Direction::Incoming, request.peer_addr.ip(), port)
            }
        }
    }

    /// Turns it away for the reason `refusal`.
    pub(crate) fn refuse(self, refusal: Refusal, settings: &Settings) -> Report {
        let report = self.report();
        match self {
            Self::Outgoing { socket, .. } => _ = reset_on_close(&socket),
            Self::Incoming { request, hello, .. } => reject(request, hello, refusal, settings),
        }
        Report { error: Some(refusal.into()), ..report }
    }

    /// Sets it up and carries it to its end. If it is outgoing, `devices` are tried in turn.
    pub(crate) fn carry(
        self,
        turn: Turn,
        migration: Migration,
        devices: Vec<Device>,
        width: Width,
        settings: &Settings,
    ) -> Report {
        let (mut report, began) = (self.report(), Instant::now());
        turn.wait(settings.stall_timeout);
        let opened = match self {
            Self::Outgoing { socket, destination } => {
                dial(socket, destination, devices, width, settings)
            }
            Self::Incoming { request, hello, device } => {
                answer(request, hello, device, width, settings)
            }
        };
        drop(turn);
        let outcome = opened.and_then(|(socket, link, device)| {
            report.device = Some(device.attributes().name.clone());
            let Some(socket) = socket else { return probe::answer(link) };
            let mut pump = Pump::new(socket, link, migration);
            let outcome = pump.run();
            (report.sent_bytes, report.received_bytes) = (pump.sent_bytes(), pump.received_bytes());
            report.wire_bytes = pump.wire_bytes();
            outcome
        });
        Report { duration: began.elapsed(), error: outcome.err(), ..report }
    }
}

/// The program's socket, which a probe lacks, and the way to the other relay.
type Opened = Result<(Option<Socket>, Link, Device), StreamError>;

fn dial(
    socket: Socket,
    destination: SocketAddr,
    devices: Vec<Device>,
    width: Width,
    settings: &Settings,
) -> Opened {
    prepare(&socket)?;
    if width == Width::Wide { Buffer::Medium } else { Buffer::Small }.apply(&socket)?;
    let purpose = |ring| Purpose::Stream { port: destination.port(), ring };
    let (link, _, device) = call(destination, &devices, width, purpose, settings)?;
    Ok((Some(socket), link, device))
}

/// Calls the relay of the host of `destination` on each of `devices`, until one gets through.
pub(crate) fn call(
    destination: SocketAddr,
    devices: &[Device],
    width: Width,
    purpose: impl Fn(Ring) -> Purpose,
    settings: &Settings,
) -> Result<(Link, Answer, Device), StreamError> {
    let mut relay = destination;
    relay.set_port(settings.port);
    let mut failure = StreamError::NoRelay { relay };
    for device in devices {
        let dial = |queues: Queues| {
            let purpose = purpose(queues.ring());
            queues.dial(device, relay, purpose, settings)
        };
        match Queues::new(device, width).map_err(StreamError::from).and_then(dial) {
            Ok((link, answer)) => return Ok((link, answer, device.clone())),
            Err(error) => {
                tracing::info!(
                    "{} does not carry it to {relay}: {error}",
                    device.attributes().name
                );
                failure = error;
            }
        }
    }
    Err(failure)
}

fn answer(
    request: ConnectRequest,
    hello: Hello,
    device: Device,
    width: Width,
    settings: &Settings,
) -> Opened {
    let ready = || {
        let (socket, peer_ring) = match hello.purpose {
            Purpose::Stream { port, ring } => {
                (Some(reach_program(&request, port, settings)?), ring)
            }
            Purpose::Probe { ring } => (None, ring),
            Purpose::Other(_) => return Err(Refusal::Unsupported.into()),
        };
        Ok((socket, peer_ring, Queues::new(&device, width)?))
    };
    match ready() {
        Ok((socket, peer_ring, queues)) => {
            let answer = answer_to(hello, Verdict::Accepted(queues.ring()), settings);
            Ok((socket, queues.accept(request, hello, answer, peer_ring)?, device))
        }
        Err(error) => {
            let refusal = if let StreamError::Refused(it) = error { it } else { Refusal::Failed };
            reject(request, hello, refusal, settings);
            Err(error)
        }
    }
}

/// Connects to the address that the caller reached, which is one of this host's, and to no other.
fn reach_program(
    request: &ConnectRequest,
    port: u16,
    settings: &Settings,
) -> Result<Socket, StreamError> {
    if !settings.ports.contains(port) {
        return Err(Refusal::PortNotServed(settings.ports).into());
    }
    let mut program = request.local_addr;
    program.set_ip(program.ip().to_canonical());
    let mut own = program;
    own.set_port(0);
    program.set_port(port);
    let socket = Socket::new(Domain::for_address(program), Type::STREAM, None)?;
    reset_on_close(&socket)?;
    socket.bind(&own.into())?;
    // The caller's patience must outlast this wait, or it could not be told.
    match socket.connect_timeout(&program.into(), settings.stall_timeout / 2) {
        // Migration ports are ephemeral ones too, and TCP lets a socket connect to itself.
        Ok(()) if socket.local_addr()?.as_socket() != Some(program) => prepare(&socket)?,
        Err(error) if error.kind() != ErrorKind::ConnectionRefused => return Err(error.into()),
        _ => return Err(Refusal::NobodyListens.into()),
    }
    Ok(socket)
}

fn answer_to(hello: Hello, verdict: Verdict, settings: &Settings) -> Answer {
    let release = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ];
    Answer {
        version: hello.version.min(VERSION),
        ports: settings.ports,
        verdict,
        stall_ms: settings.stall_ms(),
        release: release.map(|number| number.parse().unwrap_or(u16::MAX)),
    }
}

fn reject(request: ConnectRequest, hello: Hello, refusal: Refusal, settings: &Settings) {
    // If the caller has gone, there is nobody to tell.
    let _ = request.reject(&answer_to(hello, Verdict::Refused(refusal), settings).to_bytes());
}

/// Readies a socket to or from a program for a [`Pump`].
fn prepare(socket: &Socket) -> io::Result<()> {
    reset_on_close(socket)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(UNSENT_LEN)?;
    // It never leaves the host, where BBR's pacing only costs time. A refusal costs no more.
    let _ = socket.set_tcp_congestion(b"reno");
    Ok(())
}
