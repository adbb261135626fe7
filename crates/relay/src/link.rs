//! The verbs objects of one stream: a queue pair, a ring for the peer to fill, and a staging buffer.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use pageferry_verbs::memory::{Memory, Pages};
use pageferry_verbs::{
    Access, Completed, Completion, CompletionQueue, ConnectRequest, Connection, ConnectionError,
    Data, Device, Error, Operation, QueuePair, QueuePairConfig, Region, Request, RequestFlags,
    Wake,
};
use rustix::event::{PollFd, PollFlags};

use crate::devices::Width;
use crate::sleep::sleep_on;
use crate::window::Room;
use crate::wire::{Answer, Hello, MAX_UNFREED, Notice, Purpose, Ring, VERSION, Verdict};
use crate::{Refusal, Settings, StreamError};

/// The peer's `Written` and `Freed`, and one of each other notice.
const RECEIVES: usize = 2 * MAX_UNFREED + 4;
const SEND_DEPTH: usize = 128;
/// The most requests that one turn of a pump posts: the Writes that fill staging, and its notices.
const REQUESTS_IN_TURN: usize = 16;
/// How long after a failed request the device may take to say why the connection ended.
const EXPLANATION_WAIT: Duration = Duration::from_millis(200);

/// What exists before the connection does.
pub(crate) struct Queues {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    ring: Region,
    staging: Region,
    notices: Region,
}

impl Queues {
    #[allow(clippy::cast_possible_truncation, reason = "the depths are small constants")]
    pub(crate) fn new(device: &Device, width: Width) -> Result<Self, Error> {
        let domain = device.domain()?;
        let completions = device.completion_queue((SEND_DEPTH + RECEIVES) as u32)?;
        let mut config = QueuePairConfig::new(&completions);
        (config.send_depth, config.receive_depth) = (SEND_DEPTH as u32, RECEIVES as u32);
        let plain = |len| Memory::allocate(len, Pages::Plain);
        // Never from the hugetlb pool, which a manager counts on for its guests. On the soft
        // device, base pages cost nothing in a direction that carries little.
        let bulk = |len| match device.attributes().pins() {
            true => Memory::allocate(len, Pages::Transparent).or_else(|_| plain(len)),
            false => plain(len),
        };
        let queues = Self {
            queue_pair: domain.queue_pair(config)?,
            completions,
            ring: domain
                .register(bulk(width.ring_len())?, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?,
            staging: domain.register(bulk(width.staging_len())?, Access::LOCAL_WRITE)?,
            notices: domain.register(plain(RECEIVES * Notice::LEN)?, Access::LOCAL_WRITE)?,
        };
        (0..RECEIVES).try_for_each(|slot| queues.post_receive(slot))?;
        Ok(queues)
    }

    pub(crate) fn ring(&self) -> Ring {
        let len = self.ring.memory().len().try_into().expect("a ring has a few MiB");
        Ring { start: self.ring.remote(0), len }
    }

    fn post_receive(&self, slot: usize) -> Result<(), Error> {
        let start = slot * Notice::LEN;
        self.queue_pair.receive(slot as u64, self.notices.slice(start..start + Notice::LEN))
    }

    /// Calls the relay at `relay`. `purpose` has this end's [ring](Self::ring).
    pub(crate) fn dial(
        self,
        device: &Device,
        relay: SocketAddr,
        purpose: Purpose,
        settings: &Settings,
    ) -> Result<(Link, Answer), StreamError> {
        let hello = Hello { version: VERSION, purpose, stall_ms: settings.stall_ms() };
        let connection = device.connect(&self.queue_pair, relay, &hello.to_bytes())?;
        let (accepted, private_data) = match connection.wait_established() {
            Ok(greeting) => (true, greeting.private_data),
            Err(Error::Connection(ConnectionError::Rejected { private_data })) => {
                (false, private_data)
            }
            Err(Error::Connection(
                ConnectionError::NobodyListens
                | ConnectionError::Stalled(_)
                | ConnectionError::Lost { .. },
            )) => return Err(StreamError::NoRelay { relay }),
            Err(error) => return Err(error.into()),
        };
        let answer = Answer::parse(&private_data).ok_or(StreamError::NotARelay { relay })?;
        match answer.verdict {
            Verdict::Accepted(ring) if accepted => {
                let mut link = Link::new(connection, self, ring, hello, answer);
                link.send(Notice::Ready)?;
                Ok((link, answer))
            }
            Verdict::Accepted(_) => Err(Refusal::Failed.into()),
            Verdict::Refused(refusal) => Err(refusal.into()),
        }
    }

    /// Takes the call of a relay whose ring is `peer_ring`, and waits until this end may send.
    pub(crate) fn accept(
        self,
        request: ConnectRequest,
        hello: Hello,
        answer: Answer,
        peer_ring: Ring,
    ) -> Result<Link, StreamError> {
        let connection = request.accept(&self.queue_pair, &answer.to_bytes())?;
        connection.wait_established()?;
        let mut link = Link::new(connection, self, peer_ring, hello, answer);
        match link.wait(Duration::from_millis(answer.stall_ms.into()))? {
            Arrival::Notice(Notice::Ready) => Ok(link),
            _ => Err(StreamError::Protocol("it did not start with Ready")),
        }
    }
}

/// What a link has to tell.
pub(crate) enum Arrival {
    Notice(Notice),
    /// The Write that ends at this position has left the staging buffer.
    Copied(u64),
}

/// A connection to another relay. Dropping it disconnects.
pub(crate) struct Link {
    connection: Connection,
    queues: Queues,
    peer_ring: Ring,
    /// Requests that are posted and have not been seen to complete.
    in_flight: usize,
    /// The shorter of the two relays'.
    stall_timeout: Duration,
}

impl Link {
    fn new(
        connection: Connection,
        queues: Queues,
        peer_ring: Ring,
        hello: Hello,
        answer: Answer,
    ) -> Self {
        let stall_timeout = Duration::from_millis(hello.stall_ms.min(answer.stall_ms).into());
        Self { connection, queues, peer_ring, in_flight: 0, stall_timeout }
    }

    /// After this much silence, one of the relays gives up.
    pub(crate) fn stall_timeout(&self) -> Duration {
        self.stall_timeout
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(crate) fn ring(&self) -> &Memory {
        self.queues.ring.memory()
    }

    pub(crate) fn staging(&self) -> &Memory {
        self.queues.staging.memory()
    }

    pub(crate) fn peer_ring_len(&self) -> usize {
        self.peer_ring.len as usize
    }

    /// Whether the send queue has room for a turn of the pump.
    pub(crate) fn may_post(&self) -> bool {
        self.in_flight + REQUESTS_IN_TURN <= SEND_DEPTH
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.in_flight == 0
    }

    /// Writes `len` staged bytes to the peer's ring. `end` comes back as [`Arrival::Copied`].
    pub(crate) fn write(
        &mut self,
        Room { staging_offset, ring_offset, .. }: Room,
        len: usize,
        end: u64,
    ) -> Result<(), StreamError> {
        let from = self.queues.staging.slice(staging_offset..staging_offset + len);
        let to = self.peer_ring.start.offset(ring_offset);
        self.post(end, Operation::Write { to, immediate: None }, Data::Registered(&[from]))
    }

    pub(crate) fn send(&mut self, notice: Notice) -> Result<(), StreamError> {
        self.post(0, Operation::Send { immediate: None }, Data::Inline(&notice.to_bytes()))
    }

    fn post(&mut self, id: u64, operation: Operation, data: Data<'_>) -> Result<(), StreamError> {
        let request = Request { id, operation, data, flags: RequestFlags::SIGNALLED };
        self.queues.queue_pair.post(&request).map_err(|error| self.explain(error))?;
        self.in_flight += 1;
        Ok(())
    }

    /// The next thing that has happened. After `None`, the descriptor is readable when there is more.
    pub(crate) fn next(&mut self) -> Result<Option<Arrival>, StreamError> {
        let mut armed = false;
        loop {
            let completions = &self.queues.completions;
            match completions.poll()? {
                Some(completion) => {
                    if let Some(arrival) = self.handle(completion)? {
                        return Ok(Some(arrival));
                    }
                }
                None if armed => return Ok(None),
                None => {
                    while completions.channel().try_next()?.is_some() {}
                    completions.arm(Wake::Any)?;
                    armed = true;
                }
            }
        }
    }

    /// Waits up to `patience` for the next thing to happen.
    pub(crate) fn wait(&mut self, patience: Duration) -> Result<Arrival, StreamError> {
        let deadline = Instant::now() + patience;
        loop {
            if let Some(arrival) = self.next()? {
                return Ok(arrival);
            }
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.ok_or(Error::Connection(ConnectionError::Stalled(patience)))?;
            sleep_on(&mut [PollFd::new(self, PollFlags::IN)], left)?;
        }
    }

    fn handle(&mut self, completion: Completion) -> Result<Option<Arrival>, StreamError> {
        let completion = completion.check().map_err(|error| self.explain(error))?;
        match completion.kind {
            Completed::Send | Completed::Write => {
                self.in_flight -= 1;
                Ok((completion.kind == Completed::Write).then_some(Arrival::Copied(completion.id)))
            }
            Completed::Receive if completion.len as usize == Notice::LEN => {
                let slot = usize::try_from(completion.id).map_err(io::Error::other)?;
                let mut bytes = [0; Notice::LEN];
                self.queues.notices.memory().read_at(slot * Notice::LEN, &mut bytes)?;
                // If the connection has ended, this notice still counts and a flush says why.
                let _ = self.queues.post_receive(slot);
                let notice = Notice::parse(&bytes).ok_or(StreamError::Protocol("a bad notice"))?;
                Ok(Some(Arrival::Notice(notice)))
            }
            _ => Err(StreamError::Protocol("a message that is no notice")),
        }
    }

    /// A failed request says little. The connection's end says more.
    fn explain(&self, error: Error) -> StreamError {
        match self.connection.wait_ended(EXPLANATION_WAIT) {
            Ok(()) | Err(Error::Connection(ConnectionError::Lost { .. })) => StreamError::RelayGone,
            Err(Error::TimedOut(_)) => error.into(),
            Err(cause) => cause.into(),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queues.completions.channel().as_fd()
    }
}
