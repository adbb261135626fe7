//! What a queue pair stands on: a protection domain, and perhaps a shared receive queue.
#![allow(unsafe_code)]

use std::sync::Arc;

use pageferry_abi::*;

use super::context::Context;
use super::ffi::{Raw, note_leak, refused, succeeded};
use super::{tuned, work};
use crate::backend::{self, Handler};
use crate::{LocalSlice, Result};

pub(super) struct Pd {
    pub(super) raw: Raw<*mut ibv_pd>,
    pub(super) context: Arc<Context>,
}

impl Pd {
    pub(super) fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let pd = unsafe { tuned::alloc_pd(context.lib, context.raw.0) }?;
        Ok(Arc::new(Self { raw: Raw(pd), context: context.clone() }))
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: everything in the domain held it, so it is gone or queued before us.
        note_leak("a domain", unsafe { tuned::dealloc_pd(self.context.lib, self.raw.0) });
    }
}

pub(super) struct SharedReceiveQueue {
    pub(super) raw: Raw<*mut ibv_srq>,
    pub(super) pd: Arc<Pd>,
}

impl backend::SharedReceiveQueue for SharedReceiveQueue {
    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        let context = &self.pd.context;
        // SAFETY: the queue exists, and that is its context's function.
        unsafe { work::post_receive(context, context.ops().post_srq_recv, self.raw, id, buffers) }
    }

    fn watch(&self, limit: u32, handler: Handler<()>) -> Result<()> {
        let context = &self.pd.context;
        context.watch_events()?;
        context.watchers.lock().insert(self.raw.0.addr(), handler);
        let mut attr = ibv_srq_attr { srq_limit: limit, ..Default::default() };
        // SAFETY: the queue exists.
        succeeded(unsafe { (context.lib.ibv_modify_srq)(self.raw.0, &mut attr, IBV_SRQ_LIMIT) })
            .map_err(refused("this limit for a shared receive queue"))
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        let _watcher = self.pd.context.watchers.lock().remove(&self.raw.0.addr());
        // SAFETY: its queue pairs held it, so they are gone.
        let result = unsafe { (self.pd.context.lib.ibv_destroy_srq)(self.raw.0) };
        note_leak("a shared receive queue", succeeded(result));
    }
}
