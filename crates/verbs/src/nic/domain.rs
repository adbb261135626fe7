//! What a domain makes: regions, queue pairs and shared receive queues.
#![allow(unsafe_code)]

use std::sync::Arc;

use pageferry_abi::*;
use pageferry_memory::{Intent, Memory};

use super::ffi::{created, note_leak, refused};
use super::pd::{Pd, SharedReceiveQueue};
use super::queue_pair::QueuePair;
use super::tuned;
use crate::{Access, DeviceAddr, LocalKey, LocalSlice, RegisterError, RemoteKey, Result, backend};

impl backend::Domain for Arc<Pd> {
    fn register(
        &self,
        memory: Arc<Memory>,
        addr: DeviceAddr,
        access: Access,
    ) -> Result<backend::Region> {
        let scattered = || RegisterError::Scattered { runs: memory.table().runs().len() };
        let range = memory.range().ok_or_else(scattered)?;
        // SAFETY: the region keeps the memory mapped, and `Memory` lends no reference to it.
        let raw = unsafe { tuned::register_once(self.context.lib, self.raw, range, addr, access) }?;
        // SAFETY: it has just been registered.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw.0 };
        let _guard = Box::new(scopeguard::guard(self.clone(), move |pd| {
            // SAFETY: the region is registered, and this is its last use.
            note_leak("a region", unsafe { tuned::release(pd.context.lib, raw, Some(memory)) });
        }));
        Ok(backend::Region { local_key: LocalKey(lkey), remote_key: RemoteKey(rkey), _guard })
    }

    fn prefetch(&self, slice: LocalSlice, intent: Intent) -> Result<()> {
        // SAFETY: the domain is allocated.
        Ok(unsafe { tuned::prefetch(self.context.lib, self.raw, slice, intent) }?)
    }

    fn queue_pair(&self, config: &backend::QueuePairParts) -> Result<Arc<dyn backend::QueuePair>> {
        Ok(QueuePair::new(self, config)?)
    }

    fn shared_receive_queue(
        &self,
        depth: u32,
        slices: u32,
    ) -> Result<Arc<dyn backend::SharedReceiveQueue>> {
        let attr = ibv_srq_attr { max_wr: depth, max_sge: slices, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is allocated.
        let raw = created(unsafe { (self.context.lib.ibv_create_srq)(self.raw.0, &mut init) })
            .map_err(refused("a shared receive queue of this size"))?;
        Ok(Arc::new(SharedReceiveQueue { raw, pd: self.clone() }))
    }
}
