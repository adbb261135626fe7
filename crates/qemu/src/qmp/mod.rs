//! A client for QEMU's machine protocol, in which every wait has a limit.

mod message;
mod socket;
mod ssh;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use pageferry_units::input::QmpAddress;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::SendFlags;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::interrupt::Interrupt;
pub use message::{Event, Message, NotQmp, Version};
pub(crate) use socket::peer_of;
pub(crate) use ssh::READY as AGENT_READY;

/// Far more than any answer that we ask for.
const LONGEST_MESSAGE: usize = 4 << 20;
/// How long an answer is still waited for after Ctrl-C.
pub const PATIENCE_WHEN_INTERRUPTED: Duration = Duration::from_secs(3);
/// How often a QEMU that does not answer is asked whether it is alive.
const PING_INTERVAL: Duration = Duration::from_secs(1);

/// Why a monitor gave no result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The socket could not be opened.
    #[error(transparent)]
    Connect(io::Error),
    /// The socket opened, but nobody greeted us.
    #[error(
        "no greeting: QEMU is frozen, or another client holds this monitor, which serves one at a time"
    )]
    NoGreeting,
    /// Something else listens there.
    #[error(transparent)]
    NotQmp(#[from] NotQmp),
    /// QEMU answered with this error.
    #[error("{0}")]
    Refused(String),
    /// No answer came in time. The command may still be carried out.
    #[error("its monitor stopped answering")]
    Silent,
    /// The connection has ended.
    #[error("its monitor connection closed")]
    Closed,
    /// The answer had another shape than documented.
    #[error("unexpected answer: {0}")]
    Unexpected(#[from] serde_json::Error),
}

/// A command that has been sent and not yet answered.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(u64);

/// A connection to one QEMU.
#[derive(Debug)]
pub struct Monitor {
    socket: OwnedFd,
    _ssh: Option<crate::process::Owned>,
    name: String,
    unread: Vec<u8>,
    events: Vec<(Event, Instant)>,
    last_id: u64,
    version: Version,
    patience: Duration,
    interrupt: Interrupt,
    /// When the latest message of any kind was read.
    heard_at: Instant,
}

impl Monitor {
    /// Connects and enters command mode. `patience` limits the wait for each answer, and `interrupt` shortens it.
    pub fn connect(
        address: &QmpAddress,
        patience: Duration,
        interrupt: &Interrupt,
    ) -> Result<Self, Error> {
        let (socket, _ssh) =
            socket::open(address, patience, interrupt).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => Error::NoGreeting,
                _ => Error::Connect(error),
            })?;
        let version = Version::new(0, 0);
        let name = address.to_string();
        let mut monitor = Self {
            socket,
            _ssh,
            name,
            unread: Vec::new(),
            events: Vec::new(),
            last_id: 0,
            version,
            patience,
            interrupt: interrupt.clone(),
            heard_at: Instant::now(),
        };
        let deadline = Instant::now() + patience;
        // What was meant for the previous client may come first.
        monitor.version = loop {
            if let Message::Greeting(version) = monitor.read(deadline)?.ok_or(Error::NoGreeting)? {
                break version;
            }
        };
        // Out-of-band commands, which tell a busy QEMU from a frozen one, are not on offer on every kind of monitor.
        match monitor.call("qmp_capabilities", json!({"enable": ["oob"]})) {
            Err(Error::Refused(_)) => monitor.run("qmp_capabilities"),
            result => result,
        }?;
        monitor.events.clear();
        Ok(monitor)
    }

    /// The release of this QEMU.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Runs a command that takes no arguments.
    pub fn run(&mut self, command: &str) -> Result<Value, Error> {
        self.call(command, json!({}))
    }

    /// Runs a command that takes no arguments, and reads its answer as a `T`.
    pub fn query<T: DeserializeOwned>(&mut self, command: &str) -> Result<T, Error> {
        Ok(serde_json::from_value(self.run(command)?)?)
    }

    /// Runs a command of the human monitor and returns what it printed.
    pub fn human(&mut self, line: &str) -> Result<String, Error> {
        Ok(serde_json::from_value(
            self.call("human-monitor-command", json!({"command-line": line}))?,
        )?)
    }

    /// Runs a command and waits for its answer.
    pub fn call(&mut self, command: &str, arguments: Value) -> Result<Value, Error> {
        let ticket = self.send(command, arguments)?;
        self.answer(ticket, self.patience)
    }

    /// Sends a command without waiting.
    pub fn send(&mut self, command: &str, arguments: Value) -> Result<Ticket, Error> {
        self.request("execute", command, arguments)
    }

    /// Sends a command that QEMU carries out even while its main thread is blocked.
    pub fn send_out_of_band(&mut self, command: &str, arguments: Value) -> Result<Ticket, Error> {
        self.request("exec-oob", command, arguments)
    }

    fn request(&mut self, how: &str, command: &str, arguments: Value) -> Result<Ticket, Error> {
        self.last_id += 1;
        let request = json!({how: command, "arguments": arguments, "id": self.last_id});
        tracing::debug!("to {}: {request}", self.name);
        let line = format!("{request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Err(Error::Silent),
                Err(_) => return self.collect_events().and(Err(Error::Closed)),
            }
        }
        Ok(Ticket(self.last_id))
    }

    /// Waits for the answer to `ticket`, dropping those to earlier commands. May be called again after `Silent`.
    pub fn answer(&mut self, ticket: Ticket, patience: Duration) -> Result<Value, Error> {
        let deadline = Instant::now() + patience;
        loop {
            match self.read(deadline)?.ok_or(Error::Silent)? {
                Message::Reply { id, result } if id == Some(ticket.0) => {
                    return result.map_err(Error::Refused);
                }
                Message::Event(event) => {
                    self.events.push((event, Instant::now()));
                    if !patience.is_zero() && self.unread.trim_ascii().is_empty() {
                        self.nudge();
                    }
                }
                _ => {}
            }
        }
    }

    /// Waits for the answer to `ticket` until QEMU has shown no sign of life for `silence`, or `limit` has passed.
    /// A QEMU whose main thread is blocked, as by a disk, still shows such signs. `on_delay` is called every second.
    pub fn answer_while_alive(
        &mut self,
        ticket: Ticket,
        silence: Duration,
        limit: Duration,
        mut on_delay: impl FnMut(),
    ) -> Result<Value, Error> {
        let began = Instant::now();
        loop {
            let limit = if self.interrupt.happened() { PATIENCE_WHEN_INTERRUPTED } else { limit };
            let left = silence
                .saturating_sub(self.heard_at.max(began).elapsed())
                .min(limit.saturating_sub(began.elapsed()));
            match self.answer(ticket, left.min(PING_INTERVAL.min(silence / 2))) {
                Err(Error::Silent) if !left.is_zero() => {}
                result => return result,
            }
            self.send_out_of_band("query-yank", json!({}))?;
            if began.elapsed() >= PING_INTERVAL {
                on_delay();
            }
        }
    }

    /// Reads the events that have arrived, without waiting.
    pub fn collect_events(&mut self) -> Result<(), Error> {
        match self.answer(Ticket(0), Duration::ZERO) {
            Ok(_) | Err(Error::Silent) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Hands over the events read so far, each with the moment at which it was read.
    pub fn take_events(&mut self) -> Vec<(Event, Instant)> {
        std::mem::take(&mut self.events)
    }

    /// Sleeps until one of `monitors` has news, a signal arrives, or `limit` has passed.
    pub fn wait_for_any<'a>(monitors: impl IntoIterator<Item = &'a Self>, limit: Duration) {
        let monitors: Vec<_> = monitors.into_iter().collect();
        if monitors
            .iter()
            .all(|monitor| monitor.events.is_empty() && monitor.unread.trim_ascii().is_empty())
        {
            any_readable(&monitors, limit);
        }
    }

    /// QEMU and sshd hold an answer back until TCP has acknowledged the event before it, which a
    /// delayed acknowledgement turns into 40 ms of downtime. A space carries one at once.
    fn nudge(&self) {
        let _ = rustix::net::send(&self.socket, b" ", SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }

    fn read(&mut self, mut deadline: Instant) -> Result<Option<Message>, Error> {
        loop {
            if self.interrupt.happened() {
                deadline = deadline.min(Instant::now() + PATIENCE_WHEN_INTERRUPTED);
            }
            if let Some((message, length)) = Message::parse(&self.unread)? {
                tracing::debug!(
                    "from {}: {}",
                    self.name,
                    String::from_utf8_lossy(&self.unread[..length]).trim()
                );
                self.unread.drain(..length);
                self.heard_at = Instant::now();
                return Ok(Some(message));
            }
            if self.unread.len() > LONGEST_MESSAGE {
                return Err(NotQmp.into());
            }
            if any_readable(&[self], deadline.saturating_duration_since(Instant::now())) {
                self.unread.reserve(16 << 10);
                let room = rustix::buffer::spare_capacity(&mut self.unread);
                if !matches!(rustix::io::read(&self.socket, room), Ok(1..)) {
                    return Err(Error::Closed);
                }
            } else if Instant::now() >= deadline {
                return Ok(None);
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn any_readable(monitors: &[&Monitor], limit: Duration) -> bool {
    let mut sockets: Vec<_> =
        monitors.iter().map(|monitor| PollFd::new(&monitor.socket, PollFlags::IN)).collect();
    matches!(poll(&mut sockets, Timespec::try_from(limit).ok().as_ref()), Ok(1..))
}

/// The argument of `migrate-set-capabilities`.
pub fn capabilities<'a>(states: impl IntoIterator<Item = (&'a str, bool)>) -> Value {
    let list: Vec<_> = states
        .into_iter()
        .map(|(name, state)| json!({"capability": name, "state": state}))
        .collect();
    json!({"capabilities": list})
}
