//! The verbs of the real libibverbs, with the planner and "revoke now, unpin later".
//!
//! The `nic` device is built on these, and the tuner library exports them to C programs. Each has
//! the contract of the `ibv_` or `rdma_` function that it is named after.
//!
//! A region is released in the background only if nothing can reach it: every queue pair of its
//! domain is destroyed, or has been seen in the error state on a device that stops there. Whatever could bring a queue pair to
//! life first waits for the domain's releases, so a process must make all of its calls through here.
#![allow(unsafe_code)]

mod background;
mod fork_marks;
mod ledger;
mod paging;
mod register;
mod release;
mod sharing;
mod spare_core;

use std::ffi::{c_int, c_uint};
use std::io;

use pageferry_abi::*;
use pageferry_iwarp::qemu;

pub use self::fork_marks::fork_init;
use self::ledger::{Change, DomainEntry, Domains, Ledger, QueuePairEntry};
pub use self::paging::{attributes_for_paging, terms_for_paging};
pub use self::register::reg_mr;
pub(super) use self::register::{prefetch, register_once};
pub use self::release::dereg_mr;
pub(super) use self::release::release;
use super::ffi::{Raw, created, succeeded};
use super::query;
use crate::Result;

/// Waits until every release that was handed to the background has happened.
pub fn wait_for_releases() -> io::Result<()> {
    background::wait_for(background::latest())
}

/// Declares that the process has queue pairs that these functions do not see. From here on every
/// region is released at once.
pub fn stop_deferring() -> io::Result<()> {
    Ledger::lock().has_unlisted_queue_pairs = true;
    wait_for_releases()
}

/// `ibv_alloc_pd`.
///
/// # Safety
/// `context` is open.
pub unsafe fn alloc_pd(lib: &LibVerbs, context: *mut ibv_context) -> Result<*mut ibv_pd> {
    // SAFETY: the caller's promise.
    let device = unsafe { query::describe(lib, context) }?.attributes;
    // SAFETY: the caller's promise.
    let pd = created(unsafe { (lib.ibv_alloc_pd)(context) })?;
    Ledger::lock().domains.insert(pd, DomainEntry::new(Raw(context), device));
    Ok(pd.0)
}

/// `ibv_dealloc_pd`, behind the domain's pending releases.
///
/// # Safety
/// `pd` is allocated, and is not used again if this succeeds.
pub unsafe fn dealloc_pd(lib: &'static LibVerbs, pd: *mut ibv_pd) -> io::Result<()> {
    let pd = Raw(pd);
    // SAFETY: the caller's promise.
    let dealloc = move || succeeded(unsafe { (lib.ibv_dealloc_pd)(pd.get()) });
    // The entry goes first, because another thread may be given the same pointer at once.
    let Some(entry) = Ledger::lock().remove_unused_domain(pd) else { return dealloc() };
    if background::is_pending(entry.last_release) {
        background::hand_over(Box::new(dealloc), None);
        return Ok(());
    }
    dealloc().inspect_err(|_| _ = Ledger::lock().domains.insert(pd, entry))
}

/// `ibv_close_device`, behind all pending releases.
///
/// # Safety
/// `context` is open, and is not used again.
pub unsafe fn close_device(lib: &'static LibVerbs, context: *mut ibv_context) -> io::Result<()> {
    let context = Raw(context);
    Ledger::lock().forget_device(context);
    // SAFETY: the caller's promise.
    let close = move || succeeded(unsafe { (lib.ibv_close_device)(context.get()) });
    if background::is_pending(background::latest()) {
        background::hand_over(Box::new(close), None);
        return Ok(());
    }
    close()
}

/// `ibv_create_qp`.
///
/// # Safety
/// `pd` is allocated, and `init` is valid for the real function.
pub unsafe fn create_qp(
    lib: &LibVerbs,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> io::Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    unsafe {
        let domains = domains(pd, (*init).srq);
        let change = begin_change(domains, (*init).qp_type)?;
        admit(change.as_ref(), domains, (*init).qp_type)?;
        let qp = created((lib.ibv_create_qp)(pd, init))?;
        Ledger::lock().add_queue_pair(qp, entry_of(qp.0));
        Ok(qp.0)
    }
}

/// `ibv_modify_qp`. This is also where queue pairs made by inline functions first show.
///
/// # Safety
/// `qp` exists, and `attr` is valid for the real function.
pub unsafe fn modify_qp(
    lib: &LibVerbs,
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let entry = entry_of(qp);
        let change = begin_change(entry.domains, (*qp).qp_type)?;
        // Ending a queue pair needs no wait, and programs often disconnect a second time.
        if mask & IBV_QP_STATE == 0 || (*attr).qp_state != IBV_QPS_ERR {
            admit(change.as_ref(), entry.domains, (*qp).qp_type)?;
        }
        Ledger::lock().add_queue_pair(Raw(qp), entry);
        succeeded((lib.ibv_modify_qp)(qp, attr, mask))
    }
}

/// `ibv_destroy_qp`.
///
/// # Safety
/// `qp` exists, and is not used again if this succeeds.
pub unsafe fn destroy_qp(lib: &LibVerbs, qp: *mut ibv_qp) -> io::Result<()> {
    // SAFETY: the caller's promise.
    let entry = unsafe { entry_of(qp) };
    // It counts as alive until it is gone, but must not be queried meanwhile.
    let _change = Ledger::lock().remove_queue_pair(Raw(qp), &entry);
    // SAFETY: the caller's promise.
    succeeded(unsafe { (lib.ibv_destroy_qp)(qp) })
        .inspect_err(|_| Ledger::lock().add_queue_pair(Raw(qp), entry))
}

/// Comes before `rdma_connect` or `rdma_accept`, with which iWARP's kernel driver brings the queue
/// pair `number` to life by itself.
pub fn before_connecting(number: u32, private_data: &[u8]) -> io::Result<()> {
    // One that is known has waited when it was created, and has held releases back ever since.
    let known = Ledger::lock().note_connection(number, qemu::is_greeting(private_data));
    if known { Ok(()) } else { stop_deferring() }
}

/// Waits until a queue pair of this `kind` may come to life, or refuses where that is unsafe.
fn admit(change: Option<&Change>, domains: Domains, kind: c_uint) -> io::Result<()> {
    if kind != IBV_QPT_RC {
        paging::bar(domains)?;
    }
    change.map(|change| background::wait_for(change.last_release)).transpose()?;
    // If a deferred release has failed, only dead queue pairs keep peers from its region.
    if change.is_some_and(Change::is_tainted) {
        boundary::complain(
            "the device would not release a region of this domain, so it gets no more live queue \
             pairs: use a new domain",
        );
        return Err(io::Error::from_raw_os_error(libc::EBUSY));
    }
    Ok(())
}

unsafe fn domains(pd: *mut ibv_pd, srq: *mut ibv_srq) -> Domains {
    // SAFETY: the callers pass null, or a queue that exists.
    [Raw(pd), Raw(if srq.is_null() { pd } else { unsafe { (*srq).pd } })]
}

unsafe fn entry_of(qp: *mut ibv_qp) -> QueuePairEntry {
    // SAFETY: the callers pass a queue pair that exists.
    unsafe { QueuePairEntry { number: (*qp).qp_num, domains: domains((*qp).pd, (*qp).srq) } }
}

/// Stops releases in a queue pair's domains from being deferred.
unsafe fn begin_change(domains: Domains, kind: c_uint) -> io::Result<Option<Change>> {
    // Other kinds, such as XRC and DC, reach regions through queues that we do not track.
    let ordinary = matches!(kind, IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD);
    let change = ordinary.then(|| Ledger::lock().begin_change(domains)).flatten();
    if change.is_none() {
        // SAFETY: the domain is null, as for an XRC receiver, or has an open context.
        if let Some(pd) = unsafe { domains[0].0.as_ref() } {
            // SAFETY: as above.
            unsafe { sharing::announce(pd.context) };
        }
        stop_deferring()?;
    }
    Ok(change)
}
