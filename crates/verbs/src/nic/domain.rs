//! What a domain makes: regions, queue pairs and shared receive queues.
#![allow(unsafe_code)]

use std::sync::Arc;

use pageferry_abi::*;
use pageferry_memory::{Intent, Memory};

use super::context::Context;
use super::ffi::{Raw, created, note_leak, refused};
use super::pd::{Pd, SharedReceiveQueue};
use super::queue_pair::QueuePair;
use super::tuned;
use crate::{Access, DeviceAddr, LocalKey, LocalSlice, RegisterError, RemoteKey, Result, backend};

pub(super) struct Domain(Arc<Pd>);

impl Domain {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the context is open.
        let pd = unsafe { tuned::alloc_pd(context.lib, context.raw.0) }?;
        Ok(Self(Arc::new(Pd { raw: Raw(pd), context: context.clone() })))
    }
}

impl backend::Domain for Domain {
    fn register(
        &self,
        memory: Arc<Memory>,
        addr: DeviceAddr,
        access: Access,
    ) -> Result<Box<dyn backend::Region>> {
        let scattered = || RegisterError::Scattered { runs: memory.table().runs().len() };
        let range = memory.range().ok_or_else(scattered)?;
        // SAFETY: the region keeps the memory mapped, and `Memory` lends no reference to it.
        let raw =
            unsafe { tuned::register_once(self.0.context.lib, self.0.raw, range, addr, access) }?;
        Ok(Box::new(Region { raw, memory: Some(memory), pd: self.0.clone() }))
    }

    fn prefetch(&self, slice: LocalSlice, intent: Intent) -> Result<()> {
        // SAFETY: the domain is allocated.
        Ok(unsafe { tuned::prefetch(self.0.context.lib, self.0.raw, slice, intent) }?)
    }

    fn queue_pair(&self, config: &backend::QueuePairParts) -> Result<Arc<dyn backend::QueuePair>> {
        Ok(QueuePair::new(&self.0, config)?)
    }

    fn shared_receive_queue(
        &self,
        depth: u32,
        slices: u32,
    ) -> Result<Arc<dyn backend::SharedReceiveQueue>> {
        let attr = ibv_srq_attr { max_wr: depth, max_sge: slices, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is allocated.
        let raw = created(unsafe { (self.0.context.lib.ibv_create_srq)(self.0.raw.0, &mut init) })
            .map_err(refused("a shared receive queue of this size"))?;
        Ok(Arc::new(SharedReceiveQueue { raw, pd: self.0.clone() }))
    }
}

struct Region {
    raw: Raw<*mut ibv_mr>,
    memory: Option<Arc<Memory>>,
    pd: Arc<Pd>,
}

impl backend::Region for Region {
    fn keys(&self) -> (LocalKey, RemoteKey) {
        // SAFETY: the region is registered.
        unsafe { (LocalKey((*self.raw.0).lkey), RemoteKey((*self.raw.0).rkey)) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is registered, and this is its last use.
        let released = unsafe { tuned::release(self.pd.context.lib, self.raw, self.memory.take()) };
        note_leak("a region", released);
    }
}
