//! Registering and releasing on a real device.

use std::borrow::Cow;
use std::ffi::{c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use pageferry_abi::*;
use pageferry_memory::{HostAddr, HostRange, Intent, Layout, Memory, MemoryError};

use super::ledger::{Ledger, RegionEntry};
use super::releases;
use crate::nic::ffi::{Raw, created, succeeded};
use crate::nic::query;
use crate::registration::{Registrar, Wish, execute};
use crate::{
    Access, DeviceAddr, DeviceAttributes, Error, LocalKey, LocalSlice, Policy, Result, Transport,
};

/// A smaller region is released sooner than its queue pairs can be queried and a thread woken.
/// It gets no entry in the ledger, and is deferred only after the program has ended its connections.
const WORTH_DEFERRING: usize = 128 << 10;

/// Whether libibverbs keeps pinned pages out of forked children. No call of its own tells.
static FORK_SAFE: LazyLock<AtomicBool> = LazyLock::new(|| {
    ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some()).into()
});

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
        None => Arc::new(unsafe { query::describe(lib, (*pd).context) }?.attributes),
    };
    let wish = Wish { device: &device, len, access: Access::from_bits_retain(access), policy };
    let (region, _) = execute(&ProgramRange { lib, pd, range, addr: DeviceAddr(iova) }, &wish)?;
    Ok(ManuallyDrop::new(region).mr.0)
}

/// `ibv_dereg_mr`. No peer can reach the memory once it has succeeded.
///
/// # Safety
/// `mr` is registered, and is not used again if this succeeds.
pub unsafe fn dereg_mr(lib: &'static LibVerbs, mr: *mut ibv_mr) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { release(lib, Raw(mr), None) }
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

    fn prefetch(&self, region: &Candidate, piece: Range<usize>, intent: Intent) -> Result<()> {
        // SAFETY: a candidate is registered.
        let key = LocalKey(unsafe { (*region.mr.0).lkey });
        let piece = LocalSlice { addr: self.addr.offset(piece.start), len: piece.len(), key };
        // SAFETY: the promises of `reg_mr`'s caller.
        Ok(unsafe { prefetch(self.lib, Raw(self.pd), piece, intent) }?)
    }
}

/// One step of a plan. The promises are those of [`reg_mr`].
pub(in crate::nic) unsafe fn register_once(
    lib: &LibVerbs,
    pd: Raw<ibv_pd>,
    range: HostRange,
    addr: DeviceAddr,
    access: Access,
) -> io::Result<Raw<ibv_mr>> {
    let call = |range: HostRange, iova, access: Access| {
        let start = range.start().0 as *mut c_void;
        // SAFETY: the caller's promise. A cover is wider, but gives no right and keeps its key.
        created(unsafe { (lib.ibv_reg_mr_iova2)(pd.0, start, range.len(), iova, access.bits()) })
    };
    let register = |range, iova, access| {
        let pending = Some(releases::latest()).filter(|&ticket| releases::is_pending(ticket));
        match (call(range, iova, access), pending) {
            // Pages count against the memlock limit until they are really released.
            (Err(error), Some(ticket)) if error.raw_os_error() == Some(libc::ENOMEM) => {
                releases::wait_for(ticket).and_then(|()| call(range, iova, access))
            }
            (outcome, _) => outcome,
        }
    };
    // After `ibv_fork_init` the library marks the range's base pages, which the kernel refuses
    // inside a huge page. It skips pages that another region has marked already. The cover has to
    // come first, because a refusal leaves the library's records cut at the same places.
    let marks_pages = FORK_SAFE.load(Ordering::Relaxed) && !access.contains(Access::ON_DEMAND);
    let wide = marks_pages.then(|| whole_huge_pages(range)).flatten();
    let cover =
        wide.map(|wide| register(wide, wide.start().0 as u64, Access::empty())).transpose()?;
    // SAFETY: nobody else has the cover.
    let uncover = |_: &io::Error| _ = cover.map(|cover| unsafe { (lib.ibv_dereg_mr)(cover.0) });
    let mr = register(range, addr.0, access).inspect_err(uncover)?;
    if range.len() >= WORTH_DEFERRING || cover.is_some() {
        Ledger::lock().add_region(mr, RegionEntry { domain: pd, cover });
        releases::prepare();
    }
    Ok(mr)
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

/// [`dereg_mr`], which also lets go of `memory`: in the background if this is its last owner,
/// and never if a peer might still reach it.
pub(in crate::nic) unsafe fn release(
    lib: &'static LibVerbs,
    mr: Raw<ibv_mr>,
    mut memory: Option<Arc<Memory>>,
) -> io::Result<()> {
    // SAFETY: the region is registered.
    let (pd, len, has_address) =
        unsafe { (Raw((*mr.0).pd), (*mr.0).length, !(*mr.0).addr.is_null()) };
    let mut ledger = Ledger::lock();
    let entry = ledger.remove_region(mr);
    let cover = entry.and_then(|entry| entry.cover);
    // SAFETY: the caller has given the region up, and only the ledger knew its cover.
    let deregister = move || unsafe {
        succeeded((lib.ibv_dereg_mr)(mr.get()))?;
        cover.map(|cover| (lib.ibv_dereg_mr)(cover.0));
        Ok(())
    };
    let small = len < WORTH_DEFERRING;
    // A queue pair's own field shows what the program did to it, without asking the device.
    // SAFETY: a queue pair leaves the ledger before it is destroyed.
    let ended = |qp: Raw<ibv_qp>| matches!(unsafe { (*qp.0).state }, IBV_QPS_ERR | IBV_QPS_SQD);
    // SAFETY: as above.
    let dead = |qp, device: &_| (!small || ended(qp)) && unsafe { is_dead(lib, qp, device) };
    // A region of the device's own memory has no address, and its owner is freed right after it.
    // A fork-safe library counts marks by address, so a late release would keep the pages from a
    // child forked meanwhile, and leave a new mapping at the same address unmarked.
    if (entry.is_some() || small && has_address)
        && !FORK_SAFE.load(Ordering::Relaxed)
        && let Some(domain) = ledger.unreachable_domain(pd, dead)
        && (!small || domain.has_had_queue_pairs)
    {
        // Another owner may count on being the only one once the region is gone.
        let last_owner = memory.take_if(|memory| Arc::strong_count(memory) == 1);
        let job = move || {
            deregister().inspect_err(|_| {
                std::mem::forget(last_owner);
                Ledger::lock().domain(pd).into_iter().for_each(|domain| domain.is_tainted = true);
            })
        };
        return match releases::hand_over(job) {
            Ok(ticket) => {
                domain.last_release = ticket;
                Ok(())
            }
            Err(job) => {
                drop(ledger);
                job()
            }
        };
    }
    drop(ledger);
    deregister().inspect_err(|_| {
        std::mem::forget(memory);
        entry.into_iter().for_each(|entry| Ledger::lock().add_region(mr, entry));
    })
}

/// Whether the device has `qp` in the error state, where it stays until it is modified.
unsafe fn is_dead(lib: &LibVerbs, qp: Raw<ibv_qp>, device: &DeviceAttributes) -> bool {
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
