//! Registering on a real device.

use std::borrow::Cow;
use std::ffi::{c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use pageferry_abi::*;
use pageferry_memory::{HostAddr, HostRange, Intent, Layout, MemoryError};

use super::background;
use super::ledger::{Ledger, RegionEntry};
use super::release::{WORTH_DEFERRING, release};
use crate::nic::ffi::{Raw, created, succeeded};
use crate::nic::query;
use crate::registration::{Registrar, Wish, execute, prefetch_pieces};
use crate::{Access, DeviceAddr, Error, LocalKey, LocalSlice, Policy, Result};

/// Whether libibverbs keeps pinned pages out of forked children. No call of its own tells.
static FORK_SAFE: LazyLock<AtomicBool> = LazyLock::new(|| {
    ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some()).into()
});

#[inline]
pub(super) fn is_fork_safe() -> bool {
    FORK_SAFE.load(Ordering::Relaxed)
}

/// `ibv_fork_init`.
pub fn fork_init(lib: &LibVerbs) -> io::Result<()> {
    // SAFETY: it takes no argument.
    succeeded(unsafe { (lib.ibv_fork_init)() })
        .inspect(|()| FORK_SAFE.store(true, Ordering::Relaxed))
}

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
    let known = Ledger::lock().domain(Raw(pd)).map(|domain| domain.device.clone());
    let device = match known {
        Some(device) => device,
        // SAFETY: a domain's context is open.
        None => unsafe { query::describe(lib, (*pd).context) }?.attributes,
    };
    let wish = Wish { device: &device, len, access: Access::from_bits_retain(access), policy };
    let (region, _) = execute(&ProgramRange { lib, pd, range, addr: DeviceAddr(iova) }, &wish)?;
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
    mr: Raw<ibv_mr>,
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
    pd: Raw<ibv_pd>,
    range: HostRange,
    addr: DeviceAddr,
    access: Access,
) -> io::Result<Raw<ibv_mr>> {
    let marks_pages = is_fork_safe() && !access.contains(Access::ON_DEMAND);
    // SAFETY: the caller's promise.
    let cover = if marks_pages { unsafe { cover(lib, pd, range) }? } else { None };
    // SAFETY: nobody else has the cover.
    let uncover = |_: &io::Error| _ = cover.map(|cover| unsafe { (lib.ibv_dereg_mr)(cover.0) });
    // SAFETY: the caller's promise.
    let mr = unsafe { ask_device(lib, pd, range, addr, access) }.inspect_err(uncover)?;
    if range.len() >= WORTH_DEFERRING || cover.is_some() {
        Ledger::lock().add_region(mr, RegionEntry { domain: pd, cover });
        background::prepare();
    }
    Ok(mr)
}

#[inline(always)]
unsafe fn ask_device(
    lib: &LibVerbs,
    pd: Raw<ibv_pd>,
    range: HostRange,
    addr: DeviceAddr,
    access: Access,
) -> io::Result<Raw<ibv_mr>> {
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

/// After `ibv_fork_init` the library marks a range's base pages, which the kernel refuses inside a
/// huge page. It skips pages that another region has marked already, so this registers such a one.
/// It has to come first, because a refusal leaves the library's records cut at the same places.
#[cold]
unsafe fn cover(
    lib: &LibVerbs,
    pd: Raw<ibv_pd>,
    range: HostRange,
) -> io::Result<Option<Raw<ibv_mr>>> {
    let Some(wide) = whole_huge_pages(range) else { return Ok(None) };
    let addr = DeviceAddr(wide.start().0 as u64);
    // SAFETY: the caller's domain is allocated. A cover gives no right, and keeps its key.
    unsafe { ask_device(lib, pd, wide, addr, Access::empty()) }.map(Some)
}

/// `range` widened to the huge pages in which it starts and ends, if that is wider.
fn whole_huge_pages(range: HostRange) -> Option<HostRange> {
    let layout = Layout::of(range).ok()?;
    let (first, last) = (layout.mappings().first()?, layout.mappings().last()?);
    let start = range.start().align_down(first.page_size);
    let wide = HostRange::between(start, range.end().align_up(last.page_size)?);
    ((first.hugetlb || last.hugetlb) && wide != range).then_some(wide)
}

/// Maps a piece of an on-demand region, and waits for that. `pd` must be allocated.
pub(in crate::nic) unsafe fn prefetch(
    lib: &LibVerbs,
    pd: Raw<ibv_pd>,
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
