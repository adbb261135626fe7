//! A connection from its first packet to its end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::backend::{self, Handler};
use crate::{ConnectionError, Error, QueuePair, Result, Traffic};

/// What one end tells the other when it connects or accepts.
#[derive(Clone, Copy, Debug)]
pub struct ConnectParams<'a> {
    /// Anything the program wants to say, up to the device's `max_private_data`.
    pub private_data: &'a [u8],
    /// Reads and atomics that this end serves at once; cut to the device's `max_reads`.
    pub responder_resources: u8,
    /// Reads and atomics that this end has in flight at once; cut likewise.
    pub initiator_depth: u8,
}

impl<'a> ConnectParams<'a> {
    /// `private_data`, and as many Reads as the device allows.
    pub fn new(private_data: &'a [u8]) -> Self {
        Self { private_data, responder_resources: u8::MAX, initiator_depth: u8::MAX }
    }

    pub(crate) fn fit(&self, queue_pair: &QueuePair) -> Result<Self> {
        let limits = queue_pair.device.attributes();
        let len = self.private_data.len() as u64;
        Error::check_limit("the private data's length", len, limits.max_private_data.into())?;
        Ok(Self {
            private_data: self.private_data,
            responder_resources: self.responder_resources.min(limits.max_reads),
            initiator_depth: self.initiator_depth.min(limits.max_reads),
        })
    }
}

/// What the peer said when it connected or accepted, turned around as librdmacm reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Greeting {
    /// The peer's private data.
    pub private_data: Vec<u8>,
    /// Reads that the peer wants this end to serve at once.
    pub responder_resources: u8,
    /// Reads that this end may have in flight at once.
    pub initiator_depth: u8,
}

/// A connection gives either `Failed`, or `Established` and later `Ended`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConnectionEvent {
    /// It is up. Only the end that connected gets private data here.
    Established(Greeting),
    /// It never came up.
    Failed(ConnectionError),
    /// It is over, after every delivery: by a disconnect of either end, or for this reason.
    Ended(Option<ConnectionError>),
}

#[derive(Default)]
struct History {
    greeting: Option<Greeting>,
    end: Option<Result<(), ConnectionError>>,
}

#[derive(Default)]
struct Observer {
    history: Mutex<History>,
    changed: Condvar,
}

impl Observer {
    fn record(&self, event: ConnectionEvent) {
        let mut history = self.history.lock();
        match event {
            ConnectionEvent::Established(greeting) => history.greeting = Some(greeting),
            ConnectionEvent::Failed(error) => history.end = Some(Err(error)),
            ConnectionEvent::Ended(error) => history.end = Some(error.map_or(Ok(()), Err)),
        }
        self.changed.notify_all();
    }
}

/// A queue pair's link to its peer. Dropping it disconnects.
pub struct Connection {
    backend: Box<dyn backend::Connection>,
    observer: Arc<Observer>,
    peer: SocketAddr,
}

impl Connection {
    /// Runs `start` with a handler that feeds both `handler` and the waiting methods.
    pub(crate) fn observe(
        peer: SocketAddr,
        handler: impl Fn(ConnectionEvent) + Send + Sync + 'static,
        start: impl FnOnce(Handler<ConnectionEvent>) -> Result<Box<dyn backend::Connection>>,
    ) -> Result<Self> {
        let observer = Arc::new(Observer::default());
        let recorder = observer.clone();
        let backend = start(Arc::new(move |event: ConnectionEvent| {
            handler(event.clone());
            recorder.record(event);
        }))?;
        Ok(Self { backend, observer, peer })
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.backend.local_addr()
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What this end has sent so far.
    pub fn traffic(&self) -> Traffic {
        self.backend.traffic()
    }

    /// Waits until the connection is up. The device gives up on a silent peer by itself.
    pub fn wait_established(&self) -> Result<Greeting> {
        let mut history = self.observer.history.lock();
        loop {
            match (&history.greeting, &history.end) {
                (Some(greeting), _) => return Ok(greeting.clone()),
                (None, Some(end)) => {
                    return Err(end.clone().err().unwrap_or(ConnectionError::Abandoned).into());
                }
                (None, None) => self.observer.changed.wait(&mut history),
            }
        }
    }

    /// Waits up to `timeout` for the connection to end; an error says why it ended badly.
    pub fn wait_ended(&self, timeout: Duration) -> Result<()> {
        let mut history = self.observer.history.lock();
        self.observer.changed.wait_while_for(&mut history, |seen| seen.end.is_none(), timeout);
        Ok(history.end.clone().ok_or(Error::TimedOut(timeout))??)
    }

    /// Flushes what has not completed, and starts closing. What has completed still arrives.
    pub fn disconnect(&self) {
        self.backend.disconnect();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}
