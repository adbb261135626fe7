//! A device, and what it can do.

use std::sync::Arc;

use crate::{
    CompletionChannel, CompletionQueue, DeviceAttributes, Error, Gid, Result, Security, SoftConfig,
    Traffic, backend, nic, soft,
};

/// An RDMA device. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn backend::Device>);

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

    /// The names under which peers reach this device in [`QueuePair::connect_by_hand`](crate::QueuePair::connect_by_hand).
    ///
    /// The soft device starts listening for such peers at the first call.
    pub fn gids(&self) -> Result<Vec<Gid>> {
        self.0.gids()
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
        let backend = channel.0.clone().queue(entries, tag)?;
        Ok(CompletionQueue { backend, channel: channel.clone() })
    }
}
