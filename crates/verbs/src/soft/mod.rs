//! The soft device: iWARP over TCP.
//!
//! A request is posted to [`queues`], which gives it tickets and hands it to a [`link`]. The link's
//! writers copy it from registered memory to their sockets. The peer's readers check it against
//! their [`keys`] and receive it straight into its target. [`setup`] makes links, and the threads
//! of the [`reactor`] drive them.
//!
//! Locks are taken in this order: a lane's reader, a lane's writer, a queue pair's state, and then
//! any one of the rest.

mod aliases;
mod completion;
mod config;
mod fault;
mod keys;
mod link;
mod queues;
mod reactor;
mod revocable;
mod secure;
mod setup;
mod stream;
mod tally;
mod tcp_info;

use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use pageferry_memory::{Intent, Memory, PageSize};
use parking_lot::Mutex;

pub use config::{Security, SoftConfig};
pub use secure::{KeyError, KeyFile, Keyring};

use self::tally::{Meter, Quota};
use crate::backend::{self, own};
use crate::{
    Abilities, Access, DeviceAddr, DeviceAttributes, Gid, LocalSlice, OnDemand, QueuePairConfig,
    Result, Traffic, Transport,
};

const MAX_READS: u8 = 128;
/// The most that the kernel's siw handles.
const MAX_PRIVATE_DATA: u8 = 251;
const MAX_REGIONS: u32 = 1 << 22;
const MAX_QUEUE_PAIRS: u32 = 1 << 16;

/// What all objects of one device share.
struct Shared {
    config: SoftConfig,
    meter: Meter,
    regions: Arc<Quota>,
    queue_pairs: Arc<Quota>,
    last_number: AtomicU32,
    dials: Arc<setup::Line>,
    rendezvous: Mutex<Option<Arc<setup::Rendezvous>>>,
}

impl Shared {
    /// Opened when first needed, as most programs never connect by hand.
    fn rendezvous(self: &Arc<Self>) -> Result<Arc<setup::Rendezvous>> {
        match &mut *self.rendezvous.lock() {
            Some(open) => Ok(open.clone()),
            closed => Ok(closed.insert(Arc::new(setup::Rendezvous::open(self)?)).clone()),
        }
    }
}

pub(crate) struct Device {
    shared: Arc<Shared>,
    attributes: DeviceAttributes,
}

impl Device {
    pub(crate) fn new(config: SoftConfig) -> Self {
        let shared = Shared {
            config,
            meter: Meter::default(),
            regions: Quota::new("regions", MAX_REGIONS),
            queue_pairs: Quota::new("queue pairs", MAX_QUEUE_PAIRS),
            last_number: AtomicU32::new(0),
            dials: Arc::default(),
            rendezvous: Mutex::new(None),
        };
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
        };
        Self { shared: Arc::new(shared), attributes }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Its port refers back to `shared`.
        let _rendezvous = self.shared.rendezvous.lock().take();
    }
}

impl backend::Device for Device {
    fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    fn traffic(&self) -> Traffic {
        self.shared.meter.read()
    }

    fn gids(&self) -> Result<Vec<Gid>> {
        Ok(self.shared.rendezvous()?.gids.clone())
    }

    fn domain(&self) -> Result<Arc<dyn backend::Domain>> {
        Ok(Arc::new(Domain { device: self.shared.clone(), keys: Arc::default() }))
    }

    fn completion_channel(&self) -> Result<Arc<dyn backend::CompletionChannel>> {
        Ok(Arc::new(completion::Channel::new()?))
    }

    fn completion_queue(
        &self,
        _entries: u32,
        channel: Arc<dyn backend::CompletionChannel>,
        tag: u64,
    ) -> Result<Arc<dyn backend::CompletionQueue>> {
        Ok(Arc::new(completion::Queue::new(own(channel)?, tag)))
    }

    fn bind(&self, addr: SocketAddr) -> Result<Box<dyn backend::Endpoint>> {
        Ok(Box::new(setup::Endpoint::bind(self.shared.clone(), addr)?))
    }
}

struct Domain {
    device: Arc<Shared>,
    keys: Arc<keys::Keys>,
}

impl backend::Domain for Domain {
    fn register(
        &self,
        memory: Arc<Memory>,
        addr: DeviceAddr,
        access: Access,
    ) -> Result<Box<dyn backend::Region>> {
        Ok(Box::new(self.keys.register(memory, addr, access, self.device.regions.take()?)?))
    }

    fn prefetch(&self, piece: LocalSlice, intent: Intent) -> Result<()> {
        self.keys.prefetch(piece, intent)
    }

    fn queue_pair(&self, config: &QueuePairConfig) -> Result<Arc<dyn backend::QueuePair>> {
        Ok(Arc::new(queues::QueuePair::new(self.device.clone(), self.keys.clone(), config)?))
    }

    fn shared_receive_queue(
        &self,
        depth: u32,
        _slices: u32,
    ) -> Result<Arc<dyn backend::SharedReceiveQueue>> {
        Ok(Arc::new(queues::SharedReceives::new(self.keys.clone(), depth)))
    }
}

/// Unguessable bytes.
fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
