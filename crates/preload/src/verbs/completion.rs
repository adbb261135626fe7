//! Completion queues and their channels.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::{iter, ptr};

use pageferry_abi::*;
use pageferry_verbs::{Completion, CompletionChannel, CompletionQueue, Wake};
use parking_lot::Mutex;

use super::context::{Context, ContextArgument};
use crate::boundary::{INVALID, Out, Result, catch, fit, give, or_errno, or_null, require};
use crate::events::Receipts;
use crate::object::{Object, Owned, Turn};
use crate::process::Process;
use crate::wait;

pub(super) const VECTORS: c_int = 1;

pub(crate) type Channel = Object<ibv_comp_channel, ChannelState>;

pub(crate) struct ChannelState {
    channel: CompletionChannel,
    /// By the tag under which each announces itself.
    queues: Mutex<HashMap<u64, Arc<Receipts>>>,
    _context: Arc<Context>,
}

impl Channel {
    pub(crate) fn create(context: &Context) -> Result<Arc<Self>> {
        let channel = Process::current()?.device.completion_channel()?;
        let fd = channel.as_fd().as_raw_fd();
        let state = ChannelState { channel, queues: Mutex::default(), _context: context.share() };
        Ok(Self::new(ibv_comp_channel { context: context.head(), fd, refcnt: 0 }, state))
    }

    fn fetch(&self) -> Result<Option<*mut ibv_cq>> {
        while let Some(tag) = self.channel.try_next()? {
            if let Some(cq) = self.queues.lock().get(&tag).and_then(|queue| queue.hand_out()) {
                return Ok(Some(cq));
            }
        }
        Ok(None)
    }
}

pub(crate) type Cq = Object<ibv_cq_ex, CqState>;

pub(crate) struct CqState {
    pub(super) queue: CompletionQueue,
    /// The completion that the program is looking at, from `ibv_start_poll` to `ibv_end_poll`.
    pub(super) cursor: Turn<ibv_wc>,
    receipts: Arc<Receipts>,
    channel: Option<Arc<Channel>>,
    _context: Arc<Context>,
}

fn tag(receipts: &Arc<Receipts>) -> u64 {
    Arc::as_ptr(receipts).addr() as u64
}

impl Cq {
    pub(crate) fn create(
        context: &Context,
        entries: u32,
        cq_context: *mut c_void,
        channel: Option<&Channel>,
        vector: c_int,
    ) -> Result<Arc<Self>> {
        require((0..VECTORS).contains(&vector), INVALID)?;
        let process = Process::current()?;
        let announces_on = match channel {
            Some(channel) => &channel.channel,
            None => process.unread_channel()?,
        };
        let receipts = Arc::default();
        let queue = process.device.completion_queue_on(entries, announces_on, tag(&receipts))?;

        let mut c = ibv_cq_ex::default();
        (c.cq.context, c.cq.cq_context, c.cq.cqe) = (context.head(), cq_context, fit(entries)?);
        c.cq.channel = channel.map_or(ptr::null_mut(), Channel::as_c);
        let (cursor, channel) = (Turn::default(), channel.map(Channel::share));
        let cq =
            Self::new(c, CqState { queue, cursor, receipts, channel, _context: context.share() });
        cq.receipts.name(cq.as_c::<ibv_cq>());
        if let Some(channel) = &cq.channel {
            channel.queues.lock().insert(tag(&cq.receipts), cq.receipts.clone());
        }
        Ok(cq)
    }
}

impl Drop for CqState {
    fn drop(&mut self) {
        if let Some(channel) = &self.channel {
            channel.queues.lock().remove(&tag(&self.receipts));
        }
        self.receipts.close();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: ContextArgument) -> *mut ibv_comp_channel {
    or_null(|| Ok(Channel::create(context.get()?)?.publish()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Owned<Channel>) -> c_int {
    or_errno(|| channel.take_if_unused().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: ContextArgument,
    entries: c_int,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: c_int,
) -> *mut ibv_cq {
    or_null(
        || Ok(Cq::create(context.get()?, fit(entries)?, cq_context, channel, vector)?.publish()),
    )
}

/// The soft device's queues grow by themselves and never overflow, so only the number changes.
#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Option<&Cq>, entries: c_int) -> c_int {
    or_errno(|| {
        let limit = Process::current()?.device.attributes().max_completions;
        require((1..=limit).contains(&fit(entries)?), INVALID)?;
        cq.ok_or(INVALID)?.set(|c| c.cq.cqe = entries);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Owned<Cq>) -> c_int {
    or_errno(|| {
        // Another thread may use the queue until it has acknowledged its events.
        cq.take_if_unused()?.receipts.close();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Option<&Channel>,
    mut cq_out: Out<'_, *mut ibv_cq>,
    mut context_out: Out<'_, *mut c_void>,
) -> c_int {
    wait::until(channel.map_or(-1, |channel| channel.get(|c| c.fd)), &mut || {
        let Some(cq) = channel.ok_or(INVALID)?.fetch()? else { return Ok(false) };
        give(cq_out.take(), cq)?;
        // SAFETY: the queue lives until the program acknowledges this event.
        give(context_out.take(), unsafe { (*cq).cq_context })?;
        Ok(true)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Option<&Cq>, events: c_uint) {
    // The last acknowledgement may let another thread free the queue.
    if let Some(receipts) = cq.map(|cq| cq.receipts.clone()) {
        receipts.acknowledge(events);
    }
}

pub(super) extern "C" fn arm(cq: &Cq, solicited_only: c_int) -> c_int {
    let wake = if solicited_only == 0 { Wake::Any } else { Wake::Solicited };
    or_errno(|| if cq.channel.is_some() { Ok(cq.queue.arm(wake)?) } else { Ok(()) })
}

/// QEMU calls this twice for every page, nearly always in vain, so that case does nothing else.
pub(super) unsafe extern "C" fn poll(cq: &Cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let count = catch(|| match if room > 0 { cq.queue.poll()? } else { None } {
        None => Ok(0),
        // SAFETY: the C contract.
        Some(first) => Ok(unsafe { deliver(cq, &first, room, out) }),
    });
    count.unwrap_or_else(|errno| -errno.raise())
}

/// Writes `first` and what follows it. An error is left for the next poll.
///
/// # Safety
/// `out` has room for `room` entries, which is at least one.
#[inline(never)]
unsafe fn deliver(cq: &Cq, first: &Completion, room: c_int, out: *mut ibv_wc) -> c_int {
    let completions = iter::once(*first).chain(iter::from_fn(|| cq.queue.poll().ok()?));
    let mut count = 0;
    for (index, completion) in (0..room).zip(completions) {
        // SAFETY: the caller's promise.
        unsafe { out.offset(index as isize).write(translate(&completion)) };
        count += 1;
    }
    // perftest polls one batch for each event, which works on NICs that fire for what is left.
    if count == room && room > 1 {
        cq.queue.announce_leftovers();
    }
    count
}

pub(super) fn translate(completion: &Completion) -> ibv_wc {
    ibv_wc {
        wr_id: completion.id,
        status: completion.status.into(),
        opcode: completion.kind as u32,
        byte_len: completion.len,
        imm_data: completion.immediate.unwrap_or(0).to_be(),
        wc_flags: if completion.immediate.is_some() { IBV_WC_WITH_IMM } else { 0 },
        qp_num: completion.queue_pair.0,
        ..Default::default()
    }
}
