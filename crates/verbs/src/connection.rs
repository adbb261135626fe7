//! A connection from its first packet to its end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::backend::{self, Handler};
use crate::{Compression, ConnectionError, ConnectionEvent, Error, Greeting, Result, Traffic};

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

    /// Applies to what has not been sent yet.
    pub fn set_compression(&self, compression: Compression) {
        self.backend.set_compression(compression);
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
