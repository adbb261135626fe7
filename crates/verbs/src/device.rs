//! A device, and what it can do.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use crate::{
    CompletionChannel, CompletionQueue, ConnectParams, Connection, DeviceAttributes, Domain,
    Endpoint, Error, Gid, Listener, Policy, QueuePair, Result, Scope, Security, SoftConfig,
    backend, nic, soft,
};

/// An RDMA device. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn backend::Device>);

/// What has been sent. Only the soft device counts; a NIC reports zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes that the program asked to move.
    pub payload_bytes: u64,
    /// Bytes handed to TCP, with all framing.
    pub wire_bytes: u64,
    /// Payload that travelled as zero runs.
    pub zero_bytes: u64,
    /// Bytes that compression saved.
    pub compression_saved_bytes: u64,
    /// Payload of a migration that was left out, as its target held it already.
    pub unchanged_bytes: u64,
}

impl Device {
    /// Opens the soft device: iWARP over TCP, with no NIC, kernel module or locked memory.
    pub fn soft(config: SoftConfig) -> Self {
        Self(Arc::new(soft::Device::new(config)))
    }

    /// Opens the RDMA device called `name`, or else the first whose link is up, through the
    /// system's libibverbs and librdmacm.
    pub fn nic(name: Option<&str>) -> Result<Self> {
        Ok(Self(Arc::new(name.map_or_else(nic::Device::first_usable, nic::Device::named)?)))
    }

    /// Opens every RDMA device that can be opened. If there is none, the error says why.
    pub fn nics() -> Result<Vec<Self>> {
        Ok(nic::Device::all()?.into_iter().map(|device| Self(Arc::new(device))).collect())
    }

    /// The first usable NIC, or else the soft device; [`attributes`](Self::attributes) says which.
    /// A NIC cannot encrypt, so a `config` with a key always gets the soft device.
    pub fn auto(config: SoftConfig) -> Self {
        let clear = matches!(config.security, Security::LoopbackOnly | Security::Insecure);
        let why_not = |error: &Error| tracing::info!("using the soft device: {error}");
        let nic = clear.then(|| Self::nic(None).inspect_err(why_not).ok());
        nic.flatten().unwrap_or_else(|| Self::soft(config))
    }

    /// The device's name, abilities and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        self.0.attributes()
    }

    /// What all connections of this device have sent so far.
    pub fn traffic(&self) -> Traffic {
        self.0.traffic()
    }

    /// The names under which peers reach this device in [`QueuePair::connect_by_hand`].
    ///
    /// The soft device starts listening for such peers at the first call.
    pub fn gids(&self) -> Result<Vec<Gid>> {
        self.0.gids()
    }

    /// Creates a protection domain.
    pub fn domain(&self) -> Result<Domain> {
        Ok(Domain { backend: self.0.domain()?, device: self.clone(), policy: Policy::default() })
    }

    /// Creates a channel on which several completion queues can announce themselves.
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        self.0.completion_channel().map(CompletionChannel)
    }

    /// Creates a completion queue with a channel of its own.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        self.completion_queue_on(entries, &self.completion_channel()?, 0)
    }

    /// Creates a completion queue that announces itself on `channel` as `tag`.
    pub fn completion_queue_on(
        &self,
        entries: u32,
        channel: &CompletionChannel,
        tag: u64,
    ) -> Result<CompletionQueue> {
        if entries == 0 {
            return Err(Error::Invalid("a completion queue needs at least one entry"));
        }
        let limit = self.attributes().max_completions;
        Error::check_limit("the completion queue's size", entries.into(), limit.into())?;
        let backend = self.0.completion_queue(entries, channel.0.clone(), tag)?;
        Ok(CompletionQueue { backend, channel: channel.clone() })
    }

    /// Reserves a local address, to listen on it or connect from it. Port 0 picks a free one.
    pub fn bind(&self, addr: SocketAddr) -> Result<Endpoint> {
        self.bind_within(addr, Scope::default())
    }

    /// Like [`bind`](Self::bind). Only the soft device takes another `scope` than the default.
    pub fn bind_within(&self, addr: SocketAddr, scope: Scope) -> Result<Endpoint> {
        self.0.bind(addr, scope).map(Endpoint)
    }

    /// Reserves any local address from which `peer` can be reached.
    fn bind_for(&self, peer: SocketAddr) -> Result<Endpoint> {
        self.bind(match peer {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        })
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
        let params = ConnectParams::new(private_data);
        self.bind_for(peer)?.connect_with(queue_pair, peer, &params, |_| {})
    }
}
