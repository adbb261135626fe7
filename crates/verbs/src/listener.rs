//! Local addresses, listening on them, and answering callers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::{
    ConnectParams, ConnectRequest, Connection, ConnectionEvent, Device, Mailbox, QueuePair, Result,
    Scope, backend,
};

impl Device {
    /// Reserves a local address, to listen on it or connect from it. Port 0 picks a free one.
    pub fn bind(&self, addr: SocketAddr) -> Result<Endpoint> {
        self.bind_within(addr, Scope::default())
    }

    /// Like [`bind`](Self::bind). Only the soft device takes another `scope` than the default.
    pub fn bind_within(&self, addr: SocketAddr, scope: Scope) -> Result<Endpoint> {
        self.0.bind(addr, scope).map(Endpoint)
    }

    /// Listens on `addr`.
    pub fn listen(&self, addr: SocketAddr) -> Result<Listener> {
        self.bind(addr)?.listen()
    }

    /// Starts connecting `queue_pair` to `peer`; see [`Connection::wait_established`].
    pub fn connect(
        &self,
        queue_pair: &QueuePair,
        peer: SocketAddr,
        private_data: &[u8],
    ) -> Result<Connection> {
        let any = match peer {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        self.bind(any)?.connect_with(queue_pair, peer, &ConnectParams::new(private_data), |_| {})
    }
}

/// A reserved local address, from [`Device::bind`].
///
/// Handlers may run on the device's own thread, and before the call that set them has returned.
/// They must not block or call the device.
pub struct Endpoint(pub(crate) Box<dyn backend::Endpoint>);

impl Endpoint {
    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Listens, and queues callers.
    pub fn listen(self) -> Result<Listener> {
        let (addr, requests) = (self.local_addr(), Arc::new(Mailbox::new()?));
        let inbox = requests.clone();
        let listening = self.listen_with(move |request| inbox.push(request))?;
        Ok(Listener { _listening: listening, requests, addr })
    }

    /// Listens, and hands each caller to `handler`.
    pub fn listen_with(
        self,
        handler: impl Fn(ConnectRequest) + Send + Sync + 'static,
    ) -> Result<Listening> {
        Ok(Listening { _guard: self.0.listen(Arc::new(handler))? })
    }

    /// Starts connecting `queue_pair` to `peer`, and reports to `handler`.
    pub fn connect_with(
        self,
        queue_pair: &QueuePair,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
        handler: impl Fn(ConnectionEvent) + Send + Sync + 'static,
    ) -> Result<Connection> {
        Connection::start(queue_pair, peer, params, handler, |end| self.0.connect(end, peer))
    }
}

/// Keeps [`Endpoint::listen_with`] listening. Once it is dropped, the handler is not called again.
pub struct Listening {
    _guard: Box<dyn Send + Sync>,
}

/// Queues callers until it is dropped. Its descriptor is readable while one waits.
pub struct Listener {
    _listening: Listening,
    requests: Arc<Mailbox<ConnectRequest>>,
    addr: SocketAddr,
}

impl Listener {
    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Waits up to `timeout` for the next caller.
    pub fn next(&self, timeout: Duration) -> Result<ConnectRequest> {
        self.requests.pop(timeout)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.requests.as_fd()
    }
}

impl ConnectRequest {
    /// Connects the peer to `queue_pair`, which takes requests from here on.
    pub fn accept(self, queue_pair: &QueuePair, private_data: &[u8]) -> Result<Connection> {
        self.accept_with(queue_pair, &ConnectParams::new(private_data), |_| {})
    }

    /// Like [`accept`](Self::accept), and reports to `handler`. On the soft device, the event
    /// `Established` comes here before it comes at the peer.
    pub fn accept_with(
        self,
        queue_pair: &QueuePair,
        params: &ConnectParams<'_>,
        handler: impl Fn(ConnectionEvent) + Send + Sync + 'static,
    ) -> Result<Connection> {
        let Self { caller, peer_addr, .. } = self;
        Connection::start(queue_pair, peer_addr, params, handler, |end| caller.accept(end))
    }

    /// Refuses the peer, which gets `private_data`.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.caller.reject(private_data)
    }
}
