//! Moves bytes both ways between a program's socket and a link, and passes on how each way ends.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use pageferry_verbs::memory;
use rustix::event::{PollFd, PollFlags};
use socket2::Socket;

use crate::StreamError;
use crate::buffer::Buffer;
use crate::link::{Arrival, Link};
use crate::pace::Pace;
use crate::qemu::{Migration, Watch};
use crate::sleep::sleep_on;
use crate::window::{Inbound, Outbound, Room};
use crate::wire::Notice;

/// How long the last words of a program that has broken off may take to be passed on.
const GRACE: Duration = Duration::from_secs(2);

/// From where the paces of all streams count.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Makes the program see a reset, and not an orderly end, however this process lets go of `socket`.
pub(crate) fn reset_on_close(socket: &Socket) -> io::Result<()> {
    socket.set_linger(Some(Duration::ZERO))
}

/// How far one direction is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Open,
    /// Its source has ended, and that has not been passed on.
    Ending,
    Ended,
}

pub(crate) struct Pump {
    socket: Socket,
    /// Whether the socket has the buffer for a fast link.
    is_widened: bool,
    link: Link,
    stall_timeout: Duration,
    last_turn: Instant,
    outbound: Outbound,
    inbound: Inbound,
    pace: Pace,
    watch: Watch,
    sending: Flow,
    receiving: Flow,
    said_done: bool,
    heard_done: bool,
    /// The socket's error, and until when it is still read.
    broken: Option<(io::Error, Instant)>,
    /// The socket is closed both ways, which `poll` reports whether it is asked or not.
    hung_up: bool,
}

impl Pump {
    /// `socket` does not block, and [resets on close](reset_on_close).
    pub(crate) fn new(socket: Socket, link: Link, migration: Migration) -> Self {
        Self {
            outbound: Outbound::new(link.staging().len(), link.peer_ring_len()),
            inbound: Inbound::new(link.ring().len()),
            pace: Pace::new(link.peer_ring_len(), *ORIGIN),
            watch: Watch::new(migration),
            stall_timeout: link.stall_timeout(),
            socket,
            is_widened: false,
            link,
            last_turn: Instant::now(),
            sending: Flow::Open,
            receiving: Flow::Open,
            said_done: false,
            heard_done: false,
            broken: None,
            hung_up: false,
        }
    }

    pub(crate) fn sent_bytes(&self) -> u64 {
        self.outbound.posted()
    }

    pub(crate) fn received_bytes(&self) -> u64 {
        self.inbound.delivered()
    }

    pub(crate) fn wire_bytes(&self) -> u64 {
        self.link.connection().traffic().wire_bytes
    }

    /// Carries the stream to its end.
    pub(crate) fn run(&mut self) -> Result<(), StreamError> {
        match self.turn_until_done() {
            // The peer disconnects once it has heard Done, and a NIC may then drop the peer's own.
            Err(StreamError::RelayGone) if self.said_done => Ok(()),
            Err(StreamError::BrokenThere) => {
                self.link.connection().disconnect();
                let _ = self.pass_on_held(true);
                self.deliver_last_words()?;
                Err(StreamError::BrokenThere)
            }
            outcome => outcome,
        }
    }

    fn turn_until_done(&mut self) -> Result<(), StreamError> {
        let mut readable = true;
        loop {
            let arrived = self.take_arrivals();
            // After a freeze the peer has hung up, but the freeze is the cause.
            self.check_awake().and(arrived)?;
            if self.link.may_post() {
                self.deliver()?;
                if readable {
                    self.forward()?;
                }
                self.announce_ends()?;
            }
            if self.said_done && self.heard_done && self.link.is_flushed() {
                return Ok(());
            }
            readable = self.wait()?;
        }
    }

    fn take_arrivals(&mut self) -> Result<(), StreamError> {
        while let Some(arrival) = self.link.next()? {
            let is_open = self.receiving == Flow::Open;
            match arrival {
                Arrival::Copied(position) => self.outbound.handle_copied(position),
                Arrival::Notice(Notice::Written(position)) if is_open => {
                    self.inbound.handle_written(position).map_err(StreamError::Protocol)?;
                }
                Arrival::Notice(Notice::Urgent(position)) if is_open => {
                    self.inbound.handle_urgent(position).map_err(StreamError::Protocol)?;
                }
                Arrival::Notice(Notice::Freed(position)) => {
                    let unfreed = self.outbound.unfreed_len();
                    self.outbound.handle_freed(position).map_err(StreamError::Protocol)?;
                    self.pace.handle_freed(Instant::now(), position, unfreed);
                }
                Arrival::Notice(Notice::Finish) if is_open => self.receiving = Flow::Ending,
                Arrival::Notice(Notice::Done) if !is_open => self.heard_done = true,
                Arrival::Notice(Notice::Reset) => return Err(StreamError::BrokenThere),
                Arrival::Notice(_) => return Err(StreamError::Protocol("a notice out of turn")),
            }
        }
        Ok(())
    }

    /// A relay that was frozen may still hold the end of a migration that its source has since given
    /// up. Passing that on could start the guest a second time. The peer counts from the last
    /// heartbeat, so it may give up before the whole timeout is over.
    fn check_awake(&mut self) -> Result<(), StreamError> {
        let asleep = std::mem::replace(&mut self.last_turn, Instant::now()).elapsed();
        if asleep > self.stall_timeout * 3 / 4 { Err(StreamError::Frozen(asleep)) } else { Ok(()) }
    }

    /// From the ring to the socket.
    fn deliver(&mut self) -> Result<(), StreamError> {
        if self.broken.is_some() {
            return Ok(());
        }
        if let Err(error) = self.write_socket() {
            self.note_broken(error);
        }
        self.inbound.free().map_or(Ok(()), |notice| self.link.send(notice))
    }

    fn write_socket(&mut self) -> io::Result<()> {
        while let Some(range) = self.inbound.waiting()
            && self.watch.hold(self.link.ring(), range.clone())?
        {
            self.inbound.deliver(range.len());
        }
        self.pass_on_held(self.inbound.waiting().is_some() || self.receiving != Flow::Open)?;
        while let Some(range) = self.inbound.waiting() {
            let sources = self.link.ring().sources(range.start, range.len());
            let sources: Vec<_> = sources.into_iter().flatten().collect();
            match memory::send(self.socket.as_fd(), &sources) {
                Ok(len) => self.inbound.deliver(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        if self.receiving == Flow::Ending {
            self.socket.shutdown(Shutdown::Write)?;
            self.receiving = Flow::Ended;
        }
        Ok(())
    }

    /// These are a few bytes, and the socket's first, so they fit.
    fn pass_on_held(&mut self, must: bool) -> io::Result<()> {
        self.watch.release(must).map_or(Ok(()), |held| (&self.socket).write_all(&held))
    }

    /// Where the socket's next bytes go, if it may be read.
    fn room(&self) -> Option<Room> {
        let room = self.outbound.room().filter(|_| self.sending == Flow::Open)?;
        let most = self.pace.write_len(self.outbound.unfreed_len())?;
        Some(Room { len: most - room.ring_offset % most, ..room })
    }

    /// From the socket to the peer's ring.
    fn forward(&mut self) -> Result<(), StreamError> {
        while let Some(room) = self.room() {
            let len = self.read_socket(room.staging_offset, room.len);
            let is_drained = len < room.len;
            if len > 0 {
                let staged = room.staging_offset..room.staging_offset + len;
                self.watch.handle_outbound(self.link.staging(), staged, self.link.connection())?;
                if !self.is_widened && self.watch.is_link_fast() {
                    self.is_widened = true;
                    Buffer::Large.apply(&self.socket)?;
                }
                self.pace.handle_write(Instant::now(), self.outbound.unfreed_len(), len);
                self.link.write(room, len, self.outbound.post(len))?;
            }
            // An urgent Write gets a notice of its own, so that it can be freed alone.
            if is_drained || self.pace.is_urgent() {
                break;
            }
        }
        match self.outbound.announce() {
            Some(Notice::Written(end)) if self.pace.is_urgent() => {
                self.link.send(Notice::Urgent(end))
            }
            notice => notice.map_or(Ok(()), |notice| self.link.send(notice)),
        }
    }

    /// Stages as much of `wanted` bytes as the socket has.
    fn read_socket(&mut self, offset: usize, wanted: usize) -> usize {
        let mut filled = 0;
        while filled < wanted && self.sending == Flow::Open {
            let targets = self.link.staging().targets(offset + filled, wanted - filled);
            let mut targets: Vec<_> = targets.into_iter().flatten().collect();
            match memory::receive(self.socket.as_fd(), &mut targets) {
                Ok(0) => self.sending = Flow::Ending,
                Ok(len) => filled += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => {
                    self.note_broken(error);
                    self.sending = Flow::Ending;
                }
            }
        }
        filled
    }

    fn note_broken(&mut self, error: io::Error) {
        self.broken.get_or_insert((error, Instant::now() + GRACE));
    }

    fn announce_ends(&mut self) -> Result<(), StreamError> {
        let is_read = self.sending != Flow::Open;
        if let Some((error, _)) = self.broken.take_if(|(_, end)| is_read || *end <= Instant::now())
        {
            // The peer disconnects when it has the Reset. Doing so here could lose it.
            if self.link.send(Notice::Reset).is_ok() {
                let _ = self.link.connection().wait_ended(self.stall_timeout);
            }
            return Err(StreamError::BrokenHere(error));
        }
        if self.sending == Flow::Ending {
            self.sending = Flow::Ended;
            self.link.send(Notice::Finish)?;
        }
        if self.sending == Flow::Ended && self.receiving == Flow::Ended && !self.said_done {
            // What the socket has not sent yet must outlive it.
            self.socket.set_linger(None)?;
            self.link.send(Notice::Done)?;
            self.said_done = true;
        }
        Ok(())
    }

    /// Sleeps until there may be work, and returns whether the socket is worth reading.
    fn wait(&mut self) -> io::Result<bool> {
        let mut wanted = PollFlags::empty();
        if self.link.may_post() {
            wanted.set(PollFlags::IN, self.room().is_some());
            wanted.set(PollFlags::OUT, self.broken.is_none() && self.inbound.waiting().is_some());
        }
        let mut watched =
            [PollFd::new(&self.link, PollFlags::IN), PollFd::new(&self.socket, wanted)];
        let count = if self.hung_up && wanted.is_empty() { 1 } else { 2 };
        sleep_on(&mut watched[..count], (self.stall_timeout / 8).min(GRACE))?;
        let seen = watched[1].revents();
        self.hung_up |= seen.contains(PollFlags::HUP);
        if seen.contains(PollFlags::ERR)
            && let Some(error) = self.socket.take_error()?
        {
            self.note_broken(error);
        }
        // Without room the socket was not asked, and what has woken us may bring room.
        Ok(!seen.is_empty() || !wanted.contains(PollFlags::IN))
    }

    /// A reset throws away what the socket has not sent, so this waits for that too.
    fn deliver_last_words(&mut self) -> Result<(), StreamError> {
        self.socket.set_tcp_notsent_lowat(1)?;
        let deadline = Instant::now() + GRACE;
        while self.write_socket().is_ok()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            sleep_on(&mut [PollFd::new(&self.socket, PollFlags::OUT)], left)?;
            if self.inbound.waiting().is_none() {
                break;
            }
        }
        Ok(())
    }
}
