//! The soft device: iWARP over TCP. Each of these modules uses only those below it.
//!
//! | module | its job |
//! |---|---|
//! | [`queue_pair`] | the program's handle |
//! | [`setup`] | handshakes, which make links |
//! | [`binding`] | ties a queue pair to its handshake or link |
//! | [`link`] | sockets: a reader and a writer for each stream, driven by the [`reactor`]'s threads |
//! | [`queues`] | holds the state machine under a lock, and carries out its events |
//! | [`qemu`] | the policy for QEMU's connections |
//! | [`stages`] | zeros, differences and compression on a lane |
//! | [`dispatch`] | carries jobs to the writers' outboxes |
//! | [`core`] | the state machine: queues, credits, order and closing |
//!
//! Locks are taken in this order: a binding's carrier or a reader; writers, by their index; a queue
//! pair's state or the sequencer; a shared receive queue; any one of the rest; and a task's inbox.
//! Set-up takes its own before any of the rest: a rendezvous, a port's handler, and a port's seats or
//! invited lanes, in that order. The list of open links comes before the rest too.
//! A lease on a region never blocks, so it has no place in that order.

mod aliases;
mod binding;
mod completion;
mod config;
mod core;
mod counters;
mod device;
mod dispatch;
mod fault;
mod keys;
mod link;
mod outbox;
mod output;
mod qemu;
mod qemu_host;
mod queue_pair;
mod queues;
mod quirks;
mod quota;
mod reactor;
mod revocable;
#[cfg_attr(not(feature = "encryption"), path = "secure/left_out.rs")]
mod secure;
mod setup;
mod shared;
mod shared_receives;
mod stages;
mod stream;
mod tcp_info;

use std::net::SocketAddr;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use pageferry_memory::{Intent, Memory, PageSize};

pub use config::{Security, SoftConfig};
pub use qemu_host::{QemuGauges, QemuHost};
pub use secure::{KeyFile, Keyring};

use self::binding::Binding;
use self::device::Shared;
use self::queues::Queues;
use self::shared::{MAX_PRIVATE_DATA, MAX_QUEUE_PAIRS, MAX_READS, MAX_REGIONS};
use crate::{
    Abilities, Access, DeviceAddr, DeviceAttributes, Gid, LocalSlice, OnDemand, Result, Scope,
    Traffic, Transport, backend,
};

pub(crate) struct Device {
    shared: Arc<Shared>,
    rendezvous: Arc<setup::Rendezvous>,
    attributes: DeviceAttributes,
}

impl Device {
    pub(crate) fn new(config: SoftConfig) -> Self {
        let attributes = DeviceAttributes {
            name: "pageferry0".into(),
            transport: Transport::Soft,
            active: true,
            abilities: Abilities::all(),
            on_demand: OnDemand::all(),
            page_sizes: !(PageSize::base().bytes() as u64 - 1),
            max_region_len: u64::MAX,
            max_regions: MAX_REGIONS,
            max_queue_pairs: MAX_QUEUE_PAIRS,
            max_queue_depth: 1 << 15,
            max_completions: 1 << 22,
            max_slices: 32,
            max_inline: 1024,
            max_message_len: 1 << 31,
            max_reads: MAX_READS,
            max_private_data: MAX_PRIVATE_DATA,
            places_after_error: false,
        };
        let shared = Shared::new(config);
        Self { rendezvous: setup::Rendezvous::new(&shared), shared, attributes }
    }
}

impl backend::Device for Device {
    fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    fn traffic(&self) -> Traffic {
        self.shared.counters.sent()
    }

    fn gids(&self) -> Result<Vec<Gid>> {
        Ok(self.rendezvous.port()?.gids.clone())
    }

    fn domain(&self) -> Result<Arc<dyn backend::Domain>> {
        Ok(Arc::new(Domain {
            device: self.shared.clone(),
            rendezvous: self.rendezvous.clone(),
            keys: Arc::default(),
        }))
    }

    fn completion_channel(&self) -> Result<Arc<dyn backend::CompletionChannel>> {
        Ok(Arc::new(completion::Channel::new()?))
    }

    fn bind(&self, addr: SocketAddr, scope: Scope) -> Result<Box<dyn backend::Endpoint>> {
        Ok(Box::new(setup::Endpoint::bind(self.shared.clone(), addr, scope)?))
    }
}

struct Domain {
    device: Arc<Shared>,
    rendezvous: Arc<setup::Rendezvous>,
    keys: Arc<keys::Keys>,
}

impl backend::Domain for Domain {
    fn register(
        &self,
        memory: Arc<Memory>,
        addr: DeviceAddr,
        access: Access,
    ) -> Result<backend::Region> {
        Ok(self.keys.register(memory, addr, access, self.device.regions.take()?)?.into_region())
    }

    fn prefetch(&self, piece: LocalSlice, intent: Intent) -> Result<()> {
        self.keys.prefetch(piece, intent)
    }

    fn queue_pair(&self, config: &backend::QueuePairParts) -> Result<Arc<dyn backend::QueuePair>> {
        let (_share, rendezvous) = (self.device.queue_pairs.take()?, self.rendezvous.clone());
        let binding = Binding::new(Queues::new(self.device.clone(), self.keys.clone(), config)?);
        Ok(Arc::new(queue_pair::QueuePair { binding, rendezvous, _share }))
    }

    fn shared_receive_queue(
        &self,
        depth: u32,
        _slices: u32,
    ) -> Result<Arc<dyn backend::SharedReceiveQueue>> {
        Ok(Arc::new(shared_receives::SharedReceives::new(self.keys.clone(), depth)))
    }
}
