//! A connection from its first packet to its end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::ConnectionEvent::{self, Ended, Established, Failed};
use crate::backend::{self, LocalEnd};
use crate::{
    Compression, ConnectParams, ConnectionError, Error, Greeting, QueuePair, Result, Traffic,
};

/// A queue pair's link to its peer. Dropping it disconnects.
pub struct Connection {
    backend: Box<dyn backend::Connection>,
    /// The events so far, and word of each new one.
    history: Arc<(Mutex<Vec<ConnectionEvent>>, Condvar)>,
    peer: SocketAddr,
}

impl Connection {
    /// Runs `start` with a handler that feeds both `handler` and the waiting methods.
    pub(crate) fn start(
        queue_pair: &QueuePair,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
        handler: impl Fn(ConnectionEvent) + Send + Sync + 'static,
        start: impl FnOnce(LocalEnd) -> Result<Box<dyn backend::Connection>>,
    ) -> Result<Self> {
        let greeting = params.fit(queue_pair.device.attributes())?;
        let history = Arc::new((Mutex::new(Vec::new()), Condvar::new()));
        let recorded = history.clone();
        let handler = Arc::new(move |event: ConnectionEvent| {
            handler(event.clone());
            let (events, added) = &*recorded;
            events.lock().push(event);
            added.notify_all();
        });
        let end = LocalEnd { queue_pair: queue_pair.backend.clone(), greeting, handler };
        Ok(Self { backend: start(end)?, history, peer })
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

    /// Applies to what has not been sent yet.
    pub fn set_compression(&self, compression: Compression) {
        self.backend.set_compression(compression);
    }

    /// Waits until the connection is up. The device gives up on a silent peer by itself.
    pub fn wait_established(&self) -> Result<Greeting> {
        let (mut events, added) = (self.history.0.lock(), &self.history.1);
        added.wait_while(&mut events, |events| events.is_empty());
        match events[0].clone() {
            Established(greeting) => Ok(greeting),
            Failed(error) | Ended(Some(error)) => Err(error.into()),
            Ended(None) => Err(ConnectionError::Abandoned.into()),
        }
    }

    /// Waits up to `timeout` for the connection to end; an error says why it ended badly.
    pub fn wait_ended(&self, timeout: Duration) -> Result<()> {
        let (mut events, added) = (self.history.0.lock(), &self.history.1);
        let goes_on = |events: &mut Vec<_>| matches!(events[..], [] | [Established(_)]);
        added.wait_while_for(&mut events, goes_on, timeout);
        match events.last().cloned() {
            None | Some(Established(_)) => Err(Error::TimedOut(timeout)),
            Some(Failed(error) | Ended(Some(error))) => Err(error.into()),
            Some(Ended(None)) => Ok(()),
        }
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
