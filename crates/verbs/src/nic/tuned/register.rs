//! Registering on a real device.

use std::borrow::Cow;
use std::ffi::{c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;

use pageferry_abi::*;
use pageferry_memory::{HostAddr, HostRange, Intent, Layout, MemoryError};

use super::ledger::{Ledger, RegionEntry};
use super::release::{MIN_DEFERRED_BYTES, release};
use super::{background, fork_marks};
use crate::nic::ffi::{Raw, created, succeeded};
use crate::nic::query;
use crate::registration::{RegionRequest, Registrar, execute, prefetch_pieces};
use crate::{Access, DeviceAddr, Error, LocalKey, LocalSlice, Policy, Result};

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
    let request =
        RegionRequest { device: &device, len, access: Access::from_bits_retain(access), policy };
    let (region, got) =
        execute(&ProgramRange { lib, pd, range, addr: DeviceAddr(iova) }, &request)?;
    if got.strategy.apply(request.access).difference(request.access).contains(Access::ON_DEMAND)
        && !Ledger::lock().start_paging(Raw(pd))
    {
        // Another thread has made a queue pair meanwhile that would not survive a fault.
        drop(region);
        // SAFETY: the same arguments, with the same promises.
        return unsafe { reg_mr(lib, pd, (start, len), iova, access, Policy::Pinned) };
    }
    Ok(ManuallyDrop::new(region).mr.0)
}

/// The arguments of [`reg_mr`], with its caller's promises.
struct ProgramRange {
    lib: &'static LibVerbs,
    pd: *mut ibv_pd,
    range: HostRange,
    addr: DeviceAddr,
}

/// A region that the program has not been given yet.
struct Candidate {
    lib: &'static LibVerbs,
    mr: Raw<*mut ibv_mr>,
}

impl Drop for Candidate {
    fn drop(&mut self) {
        // SAFETY: nobody else has the region.
        let _ = unsafe { release(self.lib, self.mr, None) };
    }
}

impl Registrar for ProgramRange {
    type Region = Candidate;

    fn layout(&self) -> Result<Cow<'_, Layout>, MemoryError> {
        Layout::of(self.range).map(Cow::Owned)
    }

    fn register(&self, access: Access) -> Result<Candidate> {
        // SAFETY: the promises of `reg_mr`'s caller.
        let mr = unsafe { register_once(self.lib, Raw(self.pd), self.range, self.addr, access) }?;
        Ok(Candidate { lib: self.lib, mr })
    }

    fn prefetch(&self, region: &Candidate, intent: Intent) -> Result<()> {
        // SAFETY: a candidate is registered.
        let key = LocalKey(unsafe { (*region.mr.0).lkey });
        Ok(prefetch_pieces(LocalSlice { addr: self.addr, len: self.range.len(), key })
            // SAFETY: the promises of `reg_mr`'s caller.
            .try_for_each(|piece| unsafe { prefetch(self.lib, Raw(self.pd), piece, intent) })?)
    }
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
        Ledger::lock().add_region(mr, RegionEntry { domain: pd, cover, is_marked, takes_windows });
        background::prepare();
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

/// Maps a piece of an on-demand region, and waits for that. `pd` must be allocated.
pub(in crate::nic) unsafe fn prefetch(
    lib: &LibVerbs,
    pd: Raw<*mut ibv_pd>,
    piece: LocalSlice,
    intent: Intent,
) -> io::Result<()> {
    let advice = match intent {
        Intent::Read => IBV_ADVISE_MR_ADVICE_PREFETCH,
        Intent::Write => IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
    };
    let length = u32::try_from(piece.len).map_err(|_| io::ErrorKind::InvalidInput)?;
    let range = ibv_sge { addr: piece.addr.0, length, lkey: piece.key.0 };
    // SAFETY: the caller's promise. The kernel checks the range by its key.
    succeeded(unsafe { lib.ibv_advise_mr(pd.0, advice, IBV_ADVISE_MR_FLAG_FLUSH, range) })
}
