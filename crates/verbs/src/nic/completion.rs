//! Completion queues and their channels.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use pageferry_abi::*;

use super::context::Context;
use super::ffi::{Raw, created, note_leak, refused, succeeded};
use super::work;
use crate::{Completion, ConnectionError, Error, Result, Status, Wake, backend};

pub(super) struct Channel {
    raw: Raw<*mut ibv_comp_channel>,
    pub(super) context: Arc<Context>,
}

impl Channel {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (context.lib.ibv_create_comp_channel)(context.raw.0) })
            .map_err(refused("a completion channel"))?;
        let channel = Self { raw, context: context.clone() };
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(channel)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.0).fd) }
    }
}

impl backend::CompletionChannel for Channel {
    fn queue(self: Arc<Self>, entries: u32, tag: u64) -> Result<Arc<dyn backend::CompletionQueue>> {
        let Context { lib, raw: context, .. } = &*self.context;
        let entries = c_int::try_from(entries).unwrap_or(c_int::MAX);
        // SAFETY: the context and the channel exist, and the tag is never followed.
        let raw = unsafe { (lib.ibv_create_cq)(context.0, entries, tag as _, self.raw.0, 0) };
        let raw = created(raw).map_err(refused("a completion queue of this size"))?;
        Ok(Arc::new(Queue { raw, channel: self }))
    }

    fn try_next(&self) -> Result<Option<u64>> {
        let (lib, mut queue, mut tag) = (self.context.lib, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel exists, and a queue cannot be destroyed before its event is acked.
        unsafe {
            match succeeded((lib.ibv_get_cq_event)(self.raw.0, &mut queue, &mut tag)) {
                Ok(()) => (lib.ibv_ack_cq_events)(queue, 1),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Some(tag.addr() as u64))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queues held it, so they are gone.
        let result = unsafe { (self.context.lib.ibv_destroy_comp_channel)(self.raw.0) };
        note_leak("a completion channel", succeeded(result));
    }
}

pub(super) struct Queue {
    pub(super) raw: Raw<*mut ibv_cq>,
    pub(super) channel: Arc<Channel>,
}

impl backend::CompletionQueue for Queue {
    fn poll(&self) -> Result<Option<Completion>> {
        let context = &self.channel.context;
        let poll = context.ops().poll_cq.ok_or(Error::Unsupported("completion queues"))?;
        let mut entry = ibv_wc::default();
        // SAFETY: the queue exists, and there is room for one entry.
        let completion = match unsafe { poll(self.raw.0, 1, &mut entry) } {
            0 => return Ok(None),
            1 => work::completion(&entry),
            _ => return Err(refused("to poll a completion queue")(rustix::io::Errno::IO.into())),
        };
        // InfiniBand and RoCE would leave the connection up, with a dead queue pair.
        if !matches!(completion.status, Status::Success | Status::Flushed) {
            context
                .report_fault(entry.qp_num, ConnectionError::Local(completion.status.to_string()));
        }
        Ok(Some(completion))
    }

    fn arm(&self, wake: Wake) -> Result<()> {
        let arm = self.channel.context.ops().req_notify_cq;
        let arm = arm.ok_or(Error::Unsupported("completion events"))?;
        // SAFETY: the queue exists.
        Ok(succeeded(unsafe { arm(self.raw.0, (wake == Wake::Solicited).into()) })?)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it, so they are gone, and every event has been acked.
        let result = unsafe { (self.channel.context.lib.ibv_destroy_cq)(self.raw.0) };
        note_leak("a completion queue", succeeded(result));
    }
}
