//! Protection domains: a key opens a region only to queue pairs of the same domain.

use std::sync::Arc;

use pageferry_memory::{Memory, Pages};

use crate::{
    Access, Device, DeviceAddr, Error, QueuePair, QueuePairConfig, Region, Result,
    SharedReceiveQueue, backend,
};

/// A protection domain. Clones share it.
#[derive(Clone)]
pub struct Domain {
    pub(crate) backend: Arc<dyn backend::Domain>,
    pub(crate) device: Device,
}

impl Domain {
    /// The device that the domain is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Allocates `len` zeroed bytes on the largest pages to be had, and registers them.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        self.register(Memory::allocate(len, Pages::Best)?, access)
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
        let backend = self.backend.register(memory.clone(), addr, access)?;
        Ok(Region::new(backend, memory, addr, access))
    }

    /// Creates a reliable-connection queue pair.
    pub fn queue_pair(&self, config: QueuePairConfig) -> Result<QueuePair> {
        self.check_queue(config.send_depth, config.max_slices)?;
        self.check_queue(config.receive_depth, config.max_slices)?;
        let limit = self.device.attributes().max_inline;
        Error::check_limit("the inline size", config.max_inline.into(), limit.into())?;
        Ok(QueuePair::new(self.backend.queue_pair(&config)?, config, self.device.clone()))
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
