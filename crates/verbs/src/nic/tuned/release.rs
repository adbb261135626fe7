//! Releasing a region: in the background where no peer can reach it, and otherwise at once.

use std::io;
use std::sync::Arc;

use pageferry_abi::*;
use pageferry_memory::{HostAddr, HostRange, Memory};

use super::ledger::Ledger;
use super::spare_core::LongRelease;
use super::{background, fork_marks, sharing};
use crate::nic::ffi::{Raw, succeeded};
use crate::nic::query;
use crate::{DeviceAttributes, Transport};

/// A smaller region is released sooner than its queue pairs can be queried and a thread woken.
/// It gets no entry in the ledger, and is deferred only after the program has ended its connections.
pub(super) const MIN_DEFERRED_BYTES: usize = 128 << 10;

/// `ibv_dereg_mr`. No peer can reach the memory once it has succeeded.
///
/// # Safety
/// `mr` is registered, and is not used again if this succeeds.
pub unsafe fn dereg_mr(lib: &'static LibVerbs, mr: *mut ibv_mr) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { release(lib, Raw(mr), None) }
}

/// [`dereg_mr`], which also lets go of `memory`: in the background if this is its last owner,
/// and never if a peer might still reach it.
pub(in crate::nic) unsafe fn release(
    lib: &'static LibVerbs,
    mr: Raw<*mut ibv_mr>,
    mut memory: Option<Arc<Memory>>,
) -> io::Result<()> {
    // SAFETY: the region is registered.
    let (pd, start, len) = unsafe { (Raw((*mr.0).pd), (*mr.0).addr, (*mr.0).length) };
    let mut ledger = Ledger::lock();
    let entry = ledger.regions.remove(&mr);
    let cover = entry.and_then(|entry| entry.cover);
    // SAFETY: the caller has given the region up, and only the ledger knew its cover.
    let deregister = move || unsafe {
        succeeded((lib.ibv_dereg_mr)(mr.get()))?;
        cover.map(|cover| (lib.ibv_dereg_mr)(cover.0));
        Ok(())
    };
    let small = len < MIN_DEFERRED_BYTES;
    // A queue pair's own field shows what the program did to it, without asking the device.
    // SAFETY: a queue pair leaves the ledger before it is destroyed.
    let ended =
        |qp: Raw<*mut ibv_qp>| matches!(unsafe { (*qp.0).state }, IBV_QPS_ERR | IBV_QPS_SQD);
    // SAFETY: as above.
    let dead = |qp, device: &_| (!small || ended(qp)) && unsafe { is_dead(lib, qp, device) };
    // A region of the device's own memory has no address, and its owner is freed right after it.
    let may_be_unlisted = small && !start.is_null() && !fork_marks::are_on();
    if entry.map_or(may_be_unlisted, |entry| !entry.takes_windows)
        && let Some(domain) = ledger.unreachable_domain(pd, dead)
        && (!small || domain.has_had_queue_pairs)
        // SAFETY: a region's context is open.
        && !unsafe { sharing::is_announced((*mr.0).context) }
        && background::start()
    {
        if entry.is_some_and(|entry| entry.is_marked) {
            for marked in [mr].into_iter().chain(cover) {
                // SAFETY: both are pinned and out of reach, and only `deregister` sees them again.
                unsafe { fork_marks::remove(lib, marked) };
            }
        }
        // Another owner may count on being the only one once the region is gone.
        let last_owner = memory.take_if(|memory| Arc::strong_count(memory) == 1);
        let kept = HostRange::new(HostAddr(start.addr()), len).filter(|_| last_owner.is_none());
        let long = kept.and_then(LongRelease::of);
        let job = move || {
            deregister().inspect_err(|_| {
                std::mem::forget(last_owner);
                Ledger::lock().domain(pd).into_iter().for_each(|domain| domain.is_tainted = true);
            })
        };
        domain.last_release = background::hand_over(Box::new(job), long);
        return Ok(());
    }
    drop(ledger);
    deregister().inspect_err(|_| {
        std::mem::forget(memory);
        Ledger::lock().regions.extend(entry.map(|entry| (mr, entry)));
    })
}

/// Whether the device has `qp` in the error state, where it stays until it is modified.
unsafe fn is_dead(lib: &LibVerbs, qp: Raw<*mut ibv_qp>, device: &DeviceAttributes) -> bool {
    // SAFETY: the queue pair exists.
    let state = || unsafe { query::state(lib, qp) };
    match state() {
        // iWARP calls a connection that is being closed SQD, and siw leaves it there for good.
        // The only way on is the error state, so hurry it there as destroying it would.
        Some(IBV_QPS_SQD) if device.transport == Transport::Iwarp => {
            let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
            // SAFETY: the queue pair exists.
            unsafe { (lib.ibv_modify_qp)(qp.0, &mut attr, IBV_QP_STATE) };
            state() == Some(IBV_QPS_ERR)
        }
        state => state == Some(IBV_QPS_ERR),
    }
}
