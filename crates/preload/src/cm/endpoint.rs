//! The shorthand calls for synchronous ids: `rdma_create_ep` and its kin.

use std::ffi::{c_int, c_uint};
use std::ptr;

use pageferry_abi::*;

use super::address::AddressArgument;
use super::channel::acknowledge;
use super::connect::{rdma_resolve_addr, rdma_resolve_route};
use super::id::{Id, Stage};
use crate::boundary::{Errno, INVALID, Out, Result, fit, give, or_errno, or_minus_one, require};
use crate::object::{Object, Owned};

fn check(result: c_int) -> Result {
    require(result == 0, Errno::from(std::io::Error::last_os_error()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_ep(
    out: Out<'_, *mut rdma_cm_id>,
    info: Option<&rdma_addrinfo>,
    pd: *mut ibv_pd,
    mut init: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    or_minus_one(|| {
        let info = info.filter(|_| out.is_some()).ok_or(INVALID)?;
        let id = Id::create(None, ptr::null_mut(), fit(info.ai_port_space)?)?;
        // SAFETY: the C contract.
        let [source, peer] =
            [info.ai_src_addr, info.ai_dst_addr].map(|addr| unsafe { AddressArgument::new(addr) });
        let qp_type: c_uint = fit(info.ai_qp_type)?;
        let template = init.as_deref_mut().map(|init| {
            init.qp_type = qp_type;
            init.extended(pd)
        });
        id.set(|c| c.pd = pd);
        if info.ai_flags & RAI_PASSIVE != 0 {
            id.bind(&source)?;
            *id.template.lock() = template.map(|template| Object::new(template, ()));
            return give(out, id.publish());
        }
        // Resolving gives its events at once, so nothing blocks here.
        let prepared = check(rdma_resolve_addr(Some(&id), source, peer, 0))
            .and_then(|()| check(rdma_resolve_route(Some(&id), 0)));
        id.keep_event(ptr::null_mut());
        prepared?;
        if let Some((init, mut template)) = init.zip(template) {
            // SAFETY: the C contract.
            unsafe { id.create_qp(&mut template) }?;
            init.cap = template.cap;
        }
        give(out, id.publish())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_ep(id: Owned<Id>) {
    or_errno(|| {
        let id = id.take()?;
        id.destroy_qp();
        id.destroy_srq();
        id.close();
        Ok(())
    });
}

/// Gives the id of the next caller, with its event in it.
///
/// # Safety
/// `event` has just been fetched from the channel of `listener`.
unsafe fn adopt(listener: &Id, event: *mut rdma_cm_event) -> Result<*mut rdma_cm_id> {
    // SAFETY: the caller's promise; a listener's events are requests, each with a new id.
    let id = unsafe { Owned::<Id>::from_c((*event).id) }.take()?;
    if let Some(template) = &*listener.template.lock() {
        // SAFETY: by the C contract, what `rdma_create_ep` was given is still alive.
        unsafe { id.create_qp(&mut template.get(|c| *c)).inspect_err(|_| acknowledge(event)) }?;
    }
    id.keep_event(event);
    Ok(id.publish())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_request(
    listener: Option<&Id>,
    mut out: Out<'_, *mut rdma_cm_id>,
) -> c_int {
    let listens =
        |id: &&Id| id.is_synchronous() && matches!(*id.stage.lock(), Stage::Listening { .. });
    match listener.filter(listens).and_then(|id| Some((id, id.channel()?))) {
        Some((listener, channel)) if out.is_some() => {
            // SAFETY: the event comes from the listener's own channel.
            channel.wait(&mut |event| give(out.take(), unsafe { adopt(listener, event) }?))
        }
        _ => or_minus_one(|| Err(INVALID)),
    }
}
