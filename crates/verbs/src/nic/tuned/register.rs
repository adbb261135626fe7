//! Registering on a real device.

use std::borrow::Cow;
use std::ffi::{c_uint, c_void};
use std::io;

use pageferry_abi::*;
use pageferry_memory::{HostAddr, HostRange, Intent, Layout};
use scopeguard::{ScopeGuard, guard};

use super::ledger::{Ledger, RegionEntry};
use super::release::{MIN_DEFERRED_BYTES, release};
use super::{background, fork_marks};
use crate::nic::ffi::{Raw, created, succeeded};
use crate::nic::query;
use crate::registration::Registrar;
use crate::{Access, DeviceAddr, Error, LocalKey, LocalSlice, Policy, Result};

/// The length in a prefetch has 32 bits. This one also suits every size of huge page.
const PREFETCH_PIECE_BYTES: u32 = 1 << 30;

/// `ibv_reg_mr_iova2`, by the plan for `policy`.
///
/// # Safety
/// `pd` is allocated, and the device may use the range as `access` says until it is deregistered.
pub unsafe fn reg_mr(
    lib: &'static LibVerbs,
    pd: *mut ibv_pd,
    (start, len): (*mut c_void, usize),
    iova: u64,
    access: c_uint,
    policy: Policy,
) -> Result<*mut ibv_mr> {
    let range = HostRange::new(HostAddr(start as usize), len)
        .ok_or(Error::Invalid("the region would pass the end of the address space"))?;
    let (known, policy) = {
        let mut ledger = Ledger::lock();
        let policy = if ledger.may_page(Raw(pd)) { policy } else { Policy::Pinned };
        (ledger.domain(Raw(pd)).map(|entry| entry.device.clone()), policy)
    };
    let device = match known {
        Some(device) => device,
        // SAFETY: a domain's context is open.
        None => unsafe { query::describe(lib, (*pd).context) }?.attributes,
    };
    let (addr, asked) = (DeviceAddr(iova), Access::from_bits_retain(access));
    // SAFETY: the program has not been given the region.
    let give_up = |mr| _ = unsafe { release(lib, mr, None) };
    let registrar = Registrar {
        device: &device,
        len,
        access: asked,
        policy,
        layout: &|| Layout::of(range).map(Cow::Owned),
        // SAFETY: the caller's promises.
        register: &|access| unsafe {
            Ok(guard(register_once(lib, Raw(pd), range, addr, access)?, give_up))
        },
        // SAFETY: the domain is allocated, and the region is registered.
        prefetch: &|mr, intent| unsafe {
            let whole = LocalSlice { addr, len, key: LocalKey((*mr.0).lkey) };
            Ok(prefetch(lib, Raw(pd), whole, intent)?)
        },
    };
    let (region, got) = registrar.execute()?;
    if got.strategy.apply(asked).difference(asked).contains(Access::ON_DEMAND)
        && !Ledger::lock().start_paging(Raw(pd))
    {
        // Another thread has made a queue pair meanwhile that would not survive a fault.
        drop(region);
        // SAFETY: the same arguments, with the same promises.
        return unsafe { reg_mr(lib, pd, (start, len), iova, access, Policy::Pinned) };
    }
    Ok(ScopeGuard::into_inner(region).0)
}

/// One step of a plan. The promises are those of [`reg_mr`].
#[inline]
pub(in crate::nic) unsafe fn register_once(
    lib: &LibVerbs,
    pd: Raw<*mut ibv_pd>,
    range: HostRange,
    addr: DeviceAddr,
    access: Access,
) -> io::Result<Raw<*mut ibv_mr>> {
    let is_marked = fork_marks::are_on() && !access.contains(Access::ON_DEMAND);
    let takes_windows = access.bits() & IBV_ACCESS_MW_BIND != 0;
    let cover = is_marked.then(|| fork_marks::cover_range(range)).flatten().map(|wide| {
        // SAFETY: the domain is allocated. A cover gives no right, and nobody learns its key.
        unsafe { ask_device(lib, pd, wide, DeviceAddr(wide.start().0 as u64), Access::empty()) }
    });
    let cover = cover.transpose()?;
    // SAFETY: nobody else has the cover.
    let uncover = |_: &io::Error| _ = cover.map(|cover| unsafe { (lib.ibv_dereg_mr)(cover.0) });
    // SAFETY: the caller's promise.
    let mr = unsafe { ask_device(lib, pd, range, addr, access) }.inspect_err(uncover)?;
    if range.len() >= MIN_DEFERRED_BYTES || is_marked || takes_windows {
        let entry = RegionEntry { domain: pd, cover, is_marked, takes_windows };
        Ledger::lock().regions.insert(mr, entry);
        // Ahead of the first release, which a paused guest may be waiting for.
        background::start();
    }
    Ok(mr)
}

#[inline(always)]
unsafe fn ask_device(
    lib: &LibVerbs,
    pd: Raw<*mut ibv_pd>,
    range: HostRange,
    addr: DeviceAddr,
    access: Access,
) -> io::Result<Raw<*mut ibv_mr>> {
    let (start, len) = (range.start().0 as *mut c_void, range.len());
    // SAFETY: the callers' promise.
    let call =
        || created(unsafe { (lib.ibv_reg_mr_iova2)(pd.0, start, len, addr.0, access.bits()) });
    let pending = Some(background::latest()).filter(|&ticket| background::is_pending(ticket));
    // A program that goes on registering must not pile up pinned memory.
    if let Some(ticket) = pending {
        background::hurry(ticket);
    }
    match (call(), pending) {
        // Pages count against the memlock limit until they are really released.
        (Err(error), Some(ticket)) if error.raw_os_error() == Some(libc::ENOMEM) => {
            background::wait_for(ticket).and_then(|()| call())
        }
        (outcome, _) => outcome,
    }
}

/// Maps `slice` of an on-demand region, and waits for that. `pd` must be allocated.
pub(in crate::nic) unsafe fn prefetch(
    lib: &LibVerbs,
    pd: Raw<*mut ibv_pd>,
    slice: LocalSlice,
    intent: Intent,
) -> io::Result<()> {
    let advice = match intent {
        Intent::Read => IBV_ADVISE_MR_ADVICE_PREFETCH,
        Intent::Write => IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
    };
    for done in (0..slice.len).step_by(PREFETCH_PIECE_BYTES as usize) {
        let length = u32::try_from(slice.len - done).unwrap_or(u32::MAX).min(PREFETCH_PIECE_BYTES);
        let piece = ibv_sge { addr: slice.addr.offset(done).0, length, lkey: slice.key.0 };
        // SAFETY: the caller's promise. The kernel checks the range by its key.
        succeeded(unsafe { lib.ibv_advise_mr(pd.0, advice, IBV_ADVISE_MR_FLAG_FLUSH, piece) })?;
    }
    Ok(())
}
