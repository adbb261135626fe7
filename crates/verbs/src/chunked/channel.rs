//! A connection that carries messages of any length, and Writes, on any device.
//!
//! A frame is one Send: its kind, the credits that it returns, then its payload. This framing has
//! no version, so that any two releases can tell each other why they refuse.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::credits::{Credits, SLOTS};
use super::queues::{FRAME_LEN, Queues, slot_range};
use super::{Cancel, ChunkError, Result};
use crate::{
    Completed, Completion, Connection, Device, Domain, Error, Listener, LocalSlice, RemoteAddr,
    Status, Traffic,
};

/// The longest message that a [`Channel`] carries: 64 MiB of a program's, with room for headers.
pub const MAX_MESSAGE_LEN: usize = 65 << 20;

const GREETING: &[u8] = b"pageferry chunks";
const HEADER_LEN: usize = 2;
/// The longest message that is a single Send.
pub(super) const PAYLOAD_LEN: usize = FRAME_LEN - HEADER_LEN;
/// How soon a wait notices that it is cancelled.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often an end that has nothing to say shows that it is alive.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long an abort or a close waits for the peer.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

const EMPTY: u8 = 0;
const PART: u8 = 1;
const LAST: u8 = 2;
const ABORT: u8 = 3;

/// One end of a connection for messages and chunked Writes. Dropping it disconnects.
///
/// An end that waits or works sends heartbeats, and one that hears nothing for its `patience`
/// fails. So a slow transfer goes on, and a frozen peer is noticed.
pub struct Channel {
    connection: Connection,
    queues: Queues,
    credits: Credits,
    next_slot: u8,
    frames_in_flight: u8,
    writes_completed: usize,
    inbox: VecDeque<Vec<u8>>,
    unfinished: Vec<u8>,
    unread_bytes: usize,
    last_progress: Instant,
    last_sent: Instant,
    /// How long the peer may be silent: 10 s at first.
    pub patience: Duration,
    /// Makes every call fail with [`ChunkError::Cancelled`] once it is cancelled.
    pub cancel: Cancel,
}

impl Channel {
    /// Connects to a peer that calls [`accept`](Self::accept).
    pub fn connect(device: &Device, peer: SocketAddr) -> Result<Self> {
        let queues = Queues::new(device)?;
        let connection = device.connect(&queues.queue_pair, peer, GREETING)?;
        connection.wait_established()?;
        let mut channel = Self::new(connection, queues, Credits::new(true));
        channel.post_frame(EMPTY, &[])?;
        Ok(channel)
    }

    /// Waits up to `timeout` for a peer's [`connect`](Self::connect), refusing other programs.
    pub fn accept(device: &Device, listener: &Listener, timeout: Duration) -> Result<Self> {
        let began = Instant::now();
        let request = loop {
            let request = listener.next(timeout.saturating_sub(began.elapsed()))?;
            // InfiniBand pads private data.
            if request.greeting.private_data.starts_with(GREETING) {
                break request;
            }
        };
        let queues = Queues::new(device)?;
        let connection = request.accept(&queues.queue_pair, &[])?;
        connection.wait_established()?;
        Ok(Self::new(connection, queues, Credits::new(false)))
    }

    fn new(connection: Connection, queues: Queues, credits: Credits) -> Self {
        Self {
            connection,
            queues,
            credits,
            next_slot: 0,
            frames_in_flight: 0,
            writes_completed: 0,
            inbox: VecDeque::new(),
            unfinished: Vec::new(),
            unread_bytes: 0,
            last_progress: Instant::now(),
            last_sent: Instant::now(),
            patience: Duration::from_secs(10),
            cancel: Cancel::default(),
        }
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection.peer_addr()
    }

    /// What this end has sent so far.
    pub fn traffic(&self) -> Traffic {
        self.connection.traffic()
    }

    /// Sends a message, which arrives after everything sent or written before it. While a
    /// [`Writer`](super::Writer) or a [`Target`](super::Target) lives, use its `send`.
    pub fn send(&mut self, mut message: &[u8]) -> Result<()> {
        if message.len() > MAX_MESSAGE_LEN {
            return Err(ChunkError::MessageTooLong { len: message.len(), limit: MAX_MESSAGE_LEN });
        }
        loop {
            while !self.has_room() {
                self.wait()?;
            }
            let payload;
            (payload, message) = message.split_at(message.len().min(PAYLOAD_LEN));
            self.post_frame(if message.is_empty() { LAST } else { PART }, payload)?;
            self.last_progress = self.last_sent;
            if message.is_empty() {
                return Ok(());
            }
        }
    }

    /// Waits for the next message.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        loop {
            match self.try_receive() {
                Some(message) => return Ok(message),
                None => self.wait()?,
            }
        }
    }

    /// Tells the peer why this end gives up, if it can still be told, and disconnects.
    pub fn abort(&mut self, reason: &str) {
        let reason = &reason.as_bytes()[..reason.len().min(PAYLOAD_LEN)];
        // Heartbeats to a busy peer use up all credits but the last.
        let may_abort = |this: &Self| this.credits.may_abort() && this.frames_in_flight < SLOTS;
        if self.linger_until(may_abort) && self.post_frame(ABORT, reason).is_ok() {
            self.linger_until(|_| false);
        }
        self.disconnect();
    }

    /// Disconnects once the peer has, or after a second. For the end that had the last word: a
    /// NIC forgets what is under way.
    pub fn close(&mut self) {
        self.linger_until(|_| false);
        self.disconnect();
    }

    /// Disconnects at once.
    pub fn disconnect(&self) {
        self.connection.disconnect();
    }

    /// For what only a migration tells the device.
    pub(super) fn queue_pair(&self) -> &dyn crate::backend::QueuePair {
        &*self.queues.queue_pair.backend
    }

    pub(super) fn domain(&self) -> &Domain {
        &self.queues.domain
    }

    pub(super) fn try_receive(&mut self) -> Option<Vec<u8>> {
        self.inbox.pop_front().inspect(|message| self.unread_bytes -= message.len() + HEADER_LEN)
    }

    /// The caller keeps within [`MAX_WRITES`](super::queues::MAX_WRITES).
    pub(super) fn write(&mut self, from: LocalSlice, to: RemoteAddr) -> Result<()> {
        self.last_progress = Instant::now();
        self.queues.queue_pair.write(0, from, to).map_err(|error| self.explain(error))
    }

    /// How many Writes have completed since the last call.
    pub(super) fn take_completed_writes(&mut self) -> usize {
        std::mem::take(&mut self.writes_completed)
    }

    /// Handles what has completed, without waiting. It fails if the peer has given up meanwhile.
    pub fn poll(&mut self) -> Result<()> {
        while let Some(completion) = self.queues.completions.poll()? {
            self.handle(completion)?;
        }
        self.keep_alive()
    }

    /// Lets the peer know that this end is at work.
    pub(super) fn keep_alive(&mut self) -> Result<()> {
        if self.cancel.is_cancelled() {
            return Err(ChunkError::Cancelled);
        }
        let is_due = self.last_sent.elapsed() >= HEARTBEAT_INTERVAL.min(self.patience / 4);
        let may_return = self.credits.should_return() && self.frames_in_flight < SLOTS;
        if may_return || (is_due && self.has_room()) {
            self.post_frame(EMPTY, &[])?;
        }
        Ok(())
    }

    /// Handles one completion, or sleeps for a tick.
    pub(super) fn wait(&mut self) -> Result<()> {
        self.keep_alive()?;
        match self.queues.completions.wait(CANCEL_POLL_INTERVAL) {
            Ok(completion) => self.handle(completion),
            Err(Error::TimedOut(_)) if self.last_progress.elapsed() > self.patience => {
                Err(ChunkError::Silent(self.patience))
            }
            Err(Error::TimedOut(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn has_room(&self) -> bool {
        self.credits.may_send() && self.frames_in_flight < SLOTS
    }

    fn linger_until(&mut self, done: impl Fn(&Self) -> bool) -> bool {
        let began = Instant::now();
        self.cancel = Cancel::default();
        while !done(self) {
            if began.elapsed() > CLOSE_TIMEOUT
                || self.end(Duration::ZERO).is_some()
                || self.wait().is_err()
            {
                return false;
            }
        }
        true
    }

    fn post_frame(&mut self, kind: u8, payload: &[u8]) -> Result<()> {
        let frames = &self.queues.frames;
        let range = slot_range(SLOTS + self.next_slot, HEADER_LEN + payload.len());
        frames.memory().write_at(range.start, &[kind, self.credits.spend()])?;
        frames.memory().write_at(range.start + HEADER_LEN, payload)?;
        self.next_slot = (self.next_slot + 1) % SLOTS;
        self.frames_in_flight += 1;
        self.last_sent = Instant::now();
        self.queues.queue_pair.send(0, frames.slice(range)).map_err(|error| self.explain(error))
    }

    fn handle(&mut self, completion: Completion) -> Result<()> {
        match completion.check().map_err(|error| self.explain(error))?.kind {
            Completed::Send => self.frames_in_flight -= 1,
            Completed::Write => {
                self.writes_completed += 1;
                self.last_progress = Instant::now();
            }
            Completed::Receive => self.take_frame(completion)?,
            _ => return Err(ChunkError::Protocol("a Write with an immediate value")),
        }
        Ok(())
    }

    fn take_frame(&mut self, completion: Completion) -> Result<()> {
        let malformed = || ChunkError::Protocol("a malformed frame");
        let slot = u8::try_from(completion.id).map_err(|_| malformed())?;
        let len = (completion.len as usize).checked_sub(HEADER_LEN).ok_or_else(malformed)?;
        let (memory, at) = (self.queues.frames.memory(), slot_range(slot, 0).start);
        let mut header = [0; HEADER_LEN];
        memory.read_at(at, &mut header)?;
        let [kind, returned] = header;
        if kind == ABORT {
            self.unfinished.clear();
        }
        memory.append_to(at + HEADER_LEN, len, &mut self.unfinished)?;
        self.unread_bytes += len;
        match kind {
            _ if self.unread_bytes > 2 * MAX_MESSAGE_LEN => {
                return Err(ChunkError::Protocol("more messages than anybody asked for"));
            }
            EMPTY | PART => {}
            LAST => {
                self.unread_bytes += HEADER_LEN;
                self.inbox.push_back(std::mem::take(&mut self.unfinished));
            }
            ABORT => return Err(ChunkError::Aborted(printable(&self.unfinished))),
            _ => return Err(malformed()),
        }
        // If the connection has ended, this message still counts and the next wait says why.
        if self.queues.post_receive(slot).is_ok() {
            self.credits.receive(returned).ok_or_else(malformed)?;
        }
        self.last_progress = Instant::now();
        Ok(())
    }

    /// A failed request says little. The peer's abort, or the connection's end, say more.
    fn explain(&mut self, error: Error) -> ChunkError {
        while let Ok(Some(completion)) = self.queues.completions.poll() {
            if completion.check().is_ok_and(|done| done.kind == Completed::Receive)
                && let Err(reason @ ChunkError::Aborted(_)) = self.take_frame(completion)
            {
                return reason;
            }
        }
        match (self.end(10 * CANCEL_POLL_INTERVAL), error) {
            (Some(Err(cause)), _) => cause.into(),
            (_, Error::Failed { status: Status::Flushed, .. }) => ChunkError::Closed,
            (_, error) => error.into(),
        }
    }

    fn end(&self, timeout: Duration) -> Option<crate::Result<()>> {
        Some(self.connection.wait_ended(timeout)).filter(|e| !matches!(e, Err(Error::TimedOut(_))))
    }
}

/// The peer's words end up on a terminal.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}
