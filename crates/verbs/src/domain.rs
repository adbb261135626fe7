//! Protection domains: a key opens a region only to queue pairs of the same domain.

use std::borrow::Cow;
use std::sync::Arc;

use pageferry_memory::{Intent, Memory, Pages};

use crate::registration::Registrar;
use crate::{
    Access, Device, DeviceAddr, DeviceAttributes, Error, LocalSlice, Policy, QueuePair,
    QueuePairConfig, Region, Result, SharedReceiveQueue, backend, tuned,
};

/// A protection domain. Clones share it.
#[derive(Clone)]
pub struct Domain {
    pub(crate) backend: Arc<dyn backend::Domain>,
    pub(crate) device: Device,
    pub(crate) policy: Policy,
}

impl Device {
    /// Creates a protection domain.
    pub fn domain(&self) -> Result<Domain> {
        Ok(Domain { backend: self.0.domain()?, device: self.clone(), policy: Policy::default() })
    }
}

impl Domain {
    /// The device that the domain is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The same domain, registering by `policy` from here on.
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Allocates `len` zeroed bytes on the largest pages to be had, and registers them.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        self.allocate_on(len, Pages::Best, access)
    }

    /// Like [`allocate`](Self::allocate), on the given kind of page.
    pub fn allocate_on(&self, len: usize, pages: Pages, access: Access) -> Result<Region> {
        if self.device.attributes().pins() {
            // Huge pages return to their pool only when they are really released.
            tuned::wait_for_releases()?;
        }
        self.register(Memory::allocate(len, pages)?, access)
    }

    /// Registers `memory` under its host address.
    pub fn register(&self, memory: impl Into<Arc<Memory>>, access: Access) -> Result<Region> {
        let memory = memory.into();
        let addr = DeviceAddr(memory.start().0 as u64);
        self.register_at(memory, addr, access)
    }

    /// Registers `memory` so that requests name its first byte as `addr`.
    pub fn register_at(
        &self,
        memory: impl Into<Arc<Memory>>,
        addr: DeviceAddr,
        access: Access,
    ) -> Result<Region> {
        let memory = memory.into();
        access.check(&memory)?;
        if addr.0.checked_add(memory.len() as u64).is_none() {
            return Err(Error::Invalid("the region would pass the end of the address space"));
        }
        let (device, len) = (self.device.attributes(), memory.len());
        let registrar = Registrar {
            device,
            len,
            access,
            policy: self.policy,
            layout: &|| Ok(Cow::Borrowed(memory.layout())),
            register: &|access| self.backend.register(memory.clone(), addr, access),
            prefetch: &|region, intent| {
                self.prefetch(LocalSlice { addr, len, key: region.local_key }, intent)
            },
        };
        let (backend, registration) = registrar.execute()?;
        let access = registration.strategy.apply(access);
        let nic_page_sizes = device.pins().then_some(device.page_sizes);
        Ok(Region { memory, backend, nic_page_sizes, addr, access, registration })
    }

    /// Maps `slice` of an on-demand region now, so that the device need not fault later.
    pub fn prefetch(&self, slice: LocalSlice, intent: Intent) -> Result<()> {
        if slice.len == 0 { Ok(()) } else { self.backend.prefetch(slice, intent) }
    }

    /// Creates a reliable-connection queue pair.
    pub fn queue_pair(&self, config: QueuePairConfig) -> Result<QueuePair> {
        self.check_queue(config.send_depth, config.max_slices)?;
        self.check_queue(config.receive_depth, config.max_slices)?;
        let DeviceAttributes { max_inline, max_message_len, .. } = *self.device.attributes();
        Error::check_limit("the inline size", config.max_inline.into(), max_inline.into())?;
        let backend = self.backend.queue_pair(&config.parts())?;
        Ok(QueuePair { backend, config, device: self.device.clone(), max_message_len })
    }

    /// Creates a queue of `depth` receives, of up to `slices` slices each, for several queue pairs.
    pub fn shared_receive_queue(&self, depth: u32, slices: u32) -> Result<SharedReceiveQueue> {
        self.check_queue(depth, slices)?;
        Ok(SharedReceiveQueue {
            backend: self.backend.shared_receive_queue(depth, slices)?,
            slices,
        })
    }

    fn check_queue(&self, depth: u32, slices: u32) -> Result<()> {
        let limits = self.device.attributes();
        Error::check_limit("the queue's depth", depth.into(), limits.max_queue_depth.into())?;
        Error::check_limit("the number of slices", slices.into(), limits.max_slices.into())
    }
}
