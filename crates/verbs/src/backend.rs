//! The seam between the API and its devices.
//!
//! The public types check what is the same everywhere and call these traits. A device finds its
//! own objects behind them with [`own`]. Dropping an object destroys it; each keeps alive what it
//! depends on.

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use pageferry_memory::{Intent, Memory};

use crate::{
    Access, Completion, ConnectionError, ConnectionEvent, DeviceAddr, DeviceAttributes, Error, Gid,
    Greeting, LocalKey, LocalSlice, QueuePairNumber, QueuePairState, RemoteKey, Request, Result,
    Scope, Traffic, Wake,
};

/// Called on a device's own thread, so it must not block or call back into the device.
pub(crate) type Handler<Event> = Arc<dyn Fn(Event) + Send + Sync>;

/// The device's own type behind an object that the program handed in.
pub(crate) fn own<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Error::Invalid("the object belongs to another device"))
}

pub(crate) trait Device: Send + Sync {
    fn attributes(&self) -> &DeviceAttributes;
    fn traffic(&self) -> Traffic;
    fn gids(&self) -> Result<Vec<Gid>>;
    fn domain(&self) -> Result<Arc<dyn Domain>>;
    fn completion_channel(&self) -> Result<Arc<dyn CompletionChannel>>;
    fn bind(&self, addr: SocketAddr, scope: Scope) -> Result<Box<dyn Endpoint>>;
}

pub(crate) trait Domain: Send + Sync {
    /// One step of a plan. A refusal that another step might get round is an [`Error::Io`].
    fn register(&self, memory: Arc<Memory>, addr: DeviceAddr, access: Access) -> Result<Region>;
    /// Maps `slice` of an on-demand region, and waits for that.
    fn prefetch(&self, slice: LocalSlice, intent: Intent) -> Result<()>;
    fn queue_pair(&self, config: &QueuePairParts) -> Result<Arc<dyn QueuePair>>;
    fn shared_receive_queue(&self, depth: u32, slices: u32) -> Result<Arc<dyn SharedReceiveQueue>>;
}

/// A [`QueuePairConfig`](crate::QueuePairConfig), with the device's objects for the program's handles.
pub(crate) struct QueuePairParts {
    pub send_completions: Arc<dyn CompletionQueue>,
    pub receive_completions: Arc<dyn CompletionQueue>,
    pub shared_receives: Option<Arc<dyn SharedReceiveQueue>>,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_slices: u32,
    pub max_inline: u32,
    pub on_fault: Option<Handler<ConnectionError>>,
}

pub(crate) struct Region {
    pub local_key: LocalKey,
    pub remote_key: RemoteKey,
    /// Keeps the memory alive. No peer can reach the memory once this has been dropped.
    pub _guard: Box<dyn Send + Sync>,
}

pub(crate) trait CompletionChannel: AsFd + Send + Sync {
    fn queue(self: Arc<Self>, entries: u32, tag: u64) -> Result<Arc<dyn CompletionQueue>>;
    fn try_next(&self) -> Result<Option<u64>>;
}

pub(crate) trait CompletionQueue: Any + Send + Sync {
    fn poll(&self) -> Result<Option<Completion>>;
    fn arm(&self, wake: Wake) -> Result<()>;
    fn announce_leftovers(&self) {}
}

pub(crate) trait QueuePair: Any + Send + Sync {
    fn number(&self) -> QueuePairNumber;
    fn state(&self) -> QueuePairState;
    fn post(&self, request: &Request<'_>) -> Result<()>;
    fn post_all(&self, _requests: &[Request<'_>]) -> Result<()> {
        Err(Error::Unsupported("posting several requests or none"))
    }
    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()>;
    fn connect_by_hand(&self, peer: Gid, number: QueuePairNumber) -> Result<()>;
    fn allow(&self, _access: Access) -> Result<()> {
        Err(Error::Unsupported("narrowing a queue pair's access"))
    }
    /// What a connection keeps hold of, if the device has that apart from the program's handle.
    fn state_for_connection(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        None
    }
    /// From here on, the connection's Writes go to a guest's memory, which nothing else reads or
    /// changes meanwhile. With `is_target` that is the writable memory of this queue pair's domain.
    fn carry_migration(&self, _is_target: bool) {}
    /// Whether a migration's Writes may be read as late as when they arrive, after they have completed.
    fn lend_pages(&self, _may: bool) {}
    fn fail(&self) -> Result<()>;
    fn reset(&self) -> Result<()>;
}

pub(crate) trait SharedReceiveQueue: Any + Send + Sync {
    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()>;
    fn watch(&self, limit: u32, handler: Handler<()>) -> Result<()>;
}

pub(crate) trait Endpoint: Send + Sync {
    fn local_addr(&self) -> SocketAddr;
    /// Listens until the returned guard is dropped.
    fn listen(self: Box<Self>, handler: Handler<ConnectRequest>) -> Result<Box<dyn Send + Sync>>;
    fn connect(self: Box<Self>, end: LocalEnd, peer: SocketAddr) -> Result<Box<dyn Connection>>;
}

/// What this end brings to a connection, whether it calls or answers.
pub(crate) struct LocalEnd {
    pub queue_pair: Arc<dyn QueuePair>,
    pub greeting: Greeting,
    pub handler: Handler<ConnectionEvent>,
}

/// A peer that wants to connect. Dropping it refuses.
pub struct ConnectRequest {
    pub(crate) caller: Box<dyn Caller>,
    /// What the peer said.
    pub greeting: Greeting,
    /// The address that it called.
    pub local_addr: SocketAddr,
    /// The address that it calls from.
    pub peer_addr: SocketAddr,
}

/// Dropping it unanswered refuses the peer.
pub(crate) trait Caller: Send + Sync {
    fn accept(self: Box<Self>, end: LocalEnd) -> Result<Box<dyn Connection>>;
    fn reject(self: Box<Self>, private_data: &[u8]) -> Result<()>;
}

pub(crate) trait Connection: Send + Sync {
    fn local_addr(&self) -> SocketAddr;
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
    fn set_compression(&self, _: crate::Compression) {}
    /// Does nothing the second time, or once the peer has gone.
    fn disconnect(&self);
}
