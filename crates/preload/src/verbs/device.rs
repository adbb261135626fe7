//! The device list, opening the device with its table of operations, and its asynchronous events.

use std::ffi::{c_char, c_int, c_uint};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::{Arc, OnceLock};

use pageferry_abi::*;

use super::attributes::{self, GUID, c_text};
use super::context::{Context, ContextArgument, ContextState};
use super::{Qp, Srq, completion, creation, cursor, memory, post};
use crate::boundary::{INVALID, Out, Result, give, or_minus_one, or_null, slot};
use crate::events::{self, Inbox};
use crate::object::{Object, Owned};
use crate::process::Process;
use crate::{loader, unsupported, wait};

pub(crate) fn open(permanent: bool) -> Result<Arc<Context>> {
    let events = Arc::new(Inbox::new()?);
    let mut c = verbs_context { sz: size_of::<verbs_context>(), ..Default::default() };
    c.context.device = the_device()?;
    c.context.async_fd = events.as_fd().as_raw_fd();
    // It takes no commands, but programs expect to be able to duplicate it.
    c.context.cmd_fd = c.context.async_fd;
    c.context.num_comp_vectors = completion::VECTORS;
    c.context.abi_compat = VERBS_ABI_IS_EXTENDED;
    // SAFETY: each function has the arguments of its slot.
    unsafe {
        c.context.ops.poll_cq = slot!(completion::poll, _, _, _);
        c.context.ops.req_notify_cq = slot!(completion::arm, _, _);
        c.context.ops.post_send = slot!(post::send, _, _, _);
        c.context.ops.post_recv = slot!(post::receive, _, _, _);
        c.context.ops.post_srq_recv = slot!(post::shared_receive, _, _, _);
        c.query_port = slot!(attributes::query_port, _, _, _, _);
        c.advise_mr = slot!(memory::advise, _, _, _, _, _);
        c.query_device_ex = slot!(attributes::query_device_ex, _, _, _, _);
        c.create_cq_ex = slot!(cursor::create_cq_ex, _, _);
        c.create_qp_ex = slot!(creation::create_qp_ex, _, _);
    }
    unsupported::fill_slots(&mut c);
    Ok(Context::new(c, ContextState { events, permanent }))
}

fn the_device() -> Result<*mut ibv_device> {
    // libmlx5 and libefa look behind the struct to see whether a device is theirs.
    type Zeros = [usize; 32];
    static DEVICE: OnceLock<Arc<Object<ibv_device, Zeros>>> = OnceLock::new();
    let name = &Process::current()?.device.attributes().name;
    let describe = || ibv_device {
        node_type: IBV_NODE_RNIC,
        transport_type: IBV_TRANSPORT_IWARP,
        name: c_text(name),
        dev_name: c_text(name),
        // Nothing is there, so programs that look for optional files find none.
        dev_path: c_text(&format!("/sys/class/infiniband_verbs/{name}")),
        ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
        ..Default::default()
    };
    Ok(DEVICE.get_or_init(|| Object::new(describe(), Zeros::default())).as_c())
}

/// A null-terminated list of one device or context. It comes back as the box that it is.
pub(crate) fn publish_list<T>(only: *mut T, count: Out<'_, c_int>) -> *mut *mut T {
    let _optional = give(count, 1);
    Box::into_raw(Box::new([only, ptr::null_mut()])).cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Out<'_, c_int>) -> *mut *mut ibv_device {
    or_null(|| {
        loader::note_ucx();
        Ok(publish_list(the_device()?, count))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(list: Option<Box<[*mut ibv_device; 2]>>) {
    drop(list);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: Option<&ibv_device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_device: *mut ibv_device) -> u64 {
    GUID
}

/// The kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_device: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Option<&ibv_device>) -> *mut ibv_context {
    or_null(|| {
        device.ok_or(INVALID)?;
        let context = open(false)?;
        let head = context.head();
        context.publish::<verbs_context>();
        Ok(head)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: ContextArgument) -> c_int {
    or_minus_one(|| {
        let context = context.get()?;
        if context.permanent {
            return Ok(());
        }
        // SAFETY: `ibv_open_device` published it, and the program is done with it.
        unsafe { Owned::<Context>::from_c(context.as_c::<verbs_context>()) }.take().map(drop)
    })
}

/// Nothing is pinned, so a fork cannot take pages away from the device.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_uint {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: ContextArgument,
    mut event: Out<'_, ibv_async_event>,
) -> c_int {
    let fd = context.get().map_or(-1, |context| context.get(|c| c.context.async_fd));
    wait::until(fd, &mut || {
        let out = event.as_mut().ok_or(INVALID)?;
        let fetched = events::fetch(&context.get()?.events);
        Ok(fetched
            .map(|(element, event_type)| out.write(ibv_async_event { element, event_type }))
            .is_some())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: Option<&ibv_async_event>) {
    let Some(event) = event else { return };
    // SAFETY: the type tells what the element is, and it lives until this acknowledgement.
    let outbox = unsafe {
        match event.event_type {
            IBV_EVENT_SRQ_LIMIT_REACHED => Srq::from_c(event.element).map(|srq| &srq.events),
            _ => Qp::from_c(event.element).map(|qp| &qp.events),
        }
    };
    if let Some(receipts) = outbox.map(|outbox| outbox.receipts.clone()) {
        receipts.acknowledge(1);
    }
}
