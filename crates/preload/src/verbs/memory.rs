//! Protection domains and regions.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use pageferry_abi::*;
use pageferry_verbs::memory::{HostAddr, HostRange, Intent, Memory};
use pageferry_verbs::{Access, DeviceAddr, Domain, Error, Region};

use super::context::{Context, ContextArgument};
use super::request::slice;
use crate::boundary::{INVALID, Result, array, or_errno, or_null, require, supports, unsupported};
use crate::object::{Object, Owned};
use crate::process::Process;

pub(crate) type Pd = Object<ibv_pd, PdState>;

pub(crate) struct PdState {
    pub(super) domain: Domain,
    pub(super) context: Arc<Context>,
}

impl Pd {
    pub(crate) fn create(context: &Context) -> Result<Arc<Self>> {
        let process = Process::current()?;
        let domain = process.device.domain()?.with_policy(process.policy);
        let c = ibv_pd { context: context.head(), handle: 0 };
        Ok(Self::new(c, PdState { domain, context: context.share() }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: ContextArgument) -> *mut ibv_pd {
    or_null(|| Ok(Pd::create(context.get()?)?.publish()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Owned<Pd>) -> c_int {
    or_errno(|| pd.take_if_unused().map(drop))
}

/// A region does not keep its domain busy: on iWARP, `ib_send_bw` leaves one behind when it
/// connects by hand, and fails unless the domain can be freed.
type Mr = Object<ibv_mr, Region>;

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    or_null(|| {
        let pd = pd.ok_or(INVALID)?;
        let whole_address_space = addr.is_null() && length == usize::MAX;
        supports(!whole_address_space, "implicit on-demand paging")?;
        let ignored = IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED;
        let access = Access::from_bits(flags & !ignored).ok_or_else(|| {
            unsupported("these access flags");
            INVALID
        })?;
        let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };

        let range = HostRange::new(HostAddr(addr.expose_provenance()), length).ok_or(INVALID)?;
        // SAFETY: by the C contract the program keeps the range mapped while requests use it.
        let memory = unsafe { Memory::foreign(range, Box::new(())) }.map_err(Error::from)?;
        let region = pd.domain.register_at(memory, DeviceAddr(iova), access)?;
        let (lkey, rkey) = (region.local_key().0, region.remote_key().0);
        let (context, handle) = (pd.context.head(), lkey);
        let c = ibv_mr { context, pd: pd.as_c(), addr, length, handle, lkey, rkey };
        Ok(Mr::new(c, region).publish())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    flags: c_uint,
) -> *mut ibv_mr {
    ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, flags)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova(
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    ibv_reg_mr_iova2(pd, addr, length, iova, flags)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Owned<Mr>) -> c_int {
    or_errno(|| mr.take().map(drop))
}

/// `ibv_advise_mr`. It always waits, which callers that did not ask for that cannot tell.
pub(super) unsafe extern "C" fn advise(
    pd: Option<&Pd>,
    advice: c_uint,
    flags: u32,
    ranges: *mut ibv_sge,
    count: u32,
) -> c_int {
    or_errno(|| {
        require(flags & !IBV_ADVISE_MR_FLAG_FLUSH == 0, INVALID)?;
        let domain = &pd.ok_or(INVALID)?.domain;
        let intent = match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH => Intent::Read,
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => Intent::Write,
            // The soft device reaches every page that is present already.
            IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => return Ok(()),
            _ => return Err(unsupported("this advice for a region")),
        };
        // SAFETY: the C contract.
        for range in unsafe { array(ranges, count) }? {
            domain.prefetch(slice(range), intent)?;
        }
        Ok(())
    })
}
