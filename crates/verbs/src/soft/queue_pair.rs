//! The program's handle on a queue pair.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::binding::Binding;
use super::core::Core;
use super::quota::Share;
use super::setup::Rendezvous;
use crate::{
    Access, Gid, LocalSlice, Operation, QueuePairNumber, QueuePairState, Request, Result, backend,
};

pub(super) struct QueuePair {
    pub binding: Arc<Binding>,
    pub rendezvous: Arc<Rendezvous>,
    pub _share: Share,
}

impl QueuePair {
    fn end(&self) {
        self.binding.end(self.binding.queues.generation(), None);
    }
}

impl backend::QueuePair for QueuePair {
    fn number(&self) -> QueuePairNumber {
        self.binding.queues.number
    }

    fn state(&self) -> QueuePairState {
        self.binding.queues.with_core(|core| core.state())
    }

    fn post(&self, request: &Request<'_>) -> Result<()> {
        self.post_all(std::slice::from_ref(request))
    }

    fn post_all(&self, requests: &[Request<'_>]) -> Result<()> {
        if self.binding.queues.post(requests)?
            && let Some(link) = self.binding.link()
        {
            match requests {
                [Request { operation: Operation::Write { immediate: None, .. }, .. }] => {
                    link.kick_write()
                }
                _ => link.kick(),
            }
        }
        Ok(())
    }

    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        if self.binding.queues.post_receive(id, buffers)?
            && let Some(link) = self.binding.link()
        {
            link.kick();
        }
        Ok(())
    }

    fn connect_by_hand(&self, peer: Gid, number: QueuePairNumber) -> Result<()> {
        self.rendezvous.port()?.connect(&self.binding, peer, number)
    }

    fn allow(&self, access: Access) -> Result<()> {
        self.binding.queues.allowed.store(access.bits(), SeqCst);
        Ok(())
    }

    fn state_for_connection(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(self.binding.clone())
    }

    fn carry_migration(&self, is_target: bool) {
        match is_target {
            true => self.binding.queues.is_migration_target.store(true, SeqCst),
            false => self.binding.queues.with_core(Core::carry_migration),
        }
    }

    fn lend_pages(&self, may: bool) {
        if let Some(link) = self.binding.link() {
            link.context.dispatcher.lends_pages.store(may, SeqCst);
        }
    }

    fn fail(&self) -> Result<()> {
        self.end();
        Ok(())
    }

    fn reset(&self) -> Result<()> {
        self.binding.queues.reset(|| self.end());
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.binding.queues.reset(|| self.end());
    }
}
