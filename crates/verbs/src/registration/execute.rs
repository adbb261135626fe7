//! Carries a plan out on any device.

use std::borrow::Cow;

use pageferry_memory::{
    Intent, Layout, Mapping, Memlock, MemoryError, Process, prefault, prefault_during,
};

use super::diagnose::diagnose;
use super::plan::{Policy, RegionRequest, plan};
use super::report::{Reason, Registration};
use crate::{Access, Error, LocalSlice, Refusal, RegisterError, Result, Strategy};

/// Below this, starting a second thread costs more than it saves.
const MIN_PREFAULT_BYTES: usize = 16 << 20;
/// The length in a prefetch has 32 bits. This one also suits every size of huge page.
const PREFETCH_PIECE_BYTES: usize = 1 << 30;

/// One range on one device. A refusal by the device is an [`Error::Io`]; other errors are final.
pub(crate) trait Registrar {
    /// Dropping it releases the registration.
    type Region;

    fn layout(&self) -> Result<Cow<'_, Layout>, MemoryError>;
    fn register(&self, access: Access) -> Result<Self::Region>;
    /// Maps all of an on-demand region, and waits for that.
    fn prefetch(&self, region: &Self::Region, intent: Intent) -> Result<()>;
}

/// Tries the planned strategies in turn.
///
/// Most registrations are small and succeed at once. All that they do not need is kept out of line.
#[inline]
pub(crate) fn execute<R: Registrar>(
    registrar: &R,
    request: &RegionRequest<'_>,
) -> Result<(R::Region, Registration)> {
    let RegionRequest { device, len, access, .. } = *request;
    let whole_process = access.contains(Access::ON_DEMAND) && len == usize::MAX;
    if len as u64 > device.max_region_len && !whole_process {
        return Err(RegisterError::TooLarge { len, limit: device.max_region_len }.into());
    }
    let may_prefault =
        len >= MIN_PREFAULT_BYTES && device.pins() && !access.contains(Access::ON_DEMAND);
    let mut refusals = Vec::new();
    while let Some(strategy) = step(registrar, request, refusals.len()) {
        let outcome = if may_prefault {
            attempt_with_prefault(registrar, request, strategy)
        } else {
            attempt(registrar, request, strategy)
        };
        match outcome? {
            Ok(region) => {
                let reason = reason(request, strategy, refusals);
                return Ok((region, Registration { strategy, reason }));
            }
            Err(refusal) => refusals.push(refusal),
        }
    }
    Err(diagnose(request, &*registrar.layout()?, refusals).into())
}

/// The plan's step number `n`. It looks at the mappings only if they make a difference.
#[inline(always)]
fn step(registrar: &impl Registrar, request: &RegionRequest<'_>, n: usize) -> Option<Strategy> {
    let on =
        |hugetlb| plan(hugetlb, request.device, request.access, request.policy).get(n).copied();
    let (plain, huge) = (on(false), on(true));
    if plain != huge && registrar.layout().is_ok_and(|layout| layout.is_hugetlb()) {
        huge
    } else {
        plain
    }
}

/// A device faults cold memory in on one core, so the others lend a hand.
#[inline(never)]
fn attempt_with_prefault<R: Registrar>(
    registrar: &R,
    request: &RegionRequest<'_>,
    strategy: Strategy,
) -> Result<Result<R::Region, Refusal>> {
    let attempt = || attempt(registrar, request, strategy);
    match registrar.layout() {
        Ok(layout) if layout.looks_cold() => {
            if strategy == Strategy::Pinned && stays_clean_if_read(&layout, request.len) {
                // An error shows again when the device pins the pages.
                let _ = prefault(&layout, Intent::Read);
                return attempt();
            }
            prefault_during(&layout, request.access.intent(), attempt)
        }
        _ => attempt(),
    }
}

/// Whether to fault the memory in by reading. Shared memory then gets pages that can be pinned
/// for writing but are not yet dirty, and only at such pages does the kernel let other threads
/// run while it unpins them. Nothing is faulted in for a pin that the memlock limit will refuse.
fn stays_clean_if_read(layout: &Layout, len: usize) -> bool {
    let in_memory = |m: &Mapping| m.file().is_some_and(|(id, _)| rustix::fs::major(id.device) == 0);
    let fits = |memlock: Memlock| memlock.available_bytes().is_none_or(|free| len as u64 <= free);
    layout.mappings().iter().all(|m| m.shared && m.writable && !m.hugetlb && in_memory(m))
        && Process::Current.memlock().is_ok_and(fits)
}

#[inline(always)]
fn attempt<R: Registrar>(
    registrar: &R,
    request: &RegionRequest<'_>,
    strategy: Strategy,
) -> Result<Result<R::Region, Refusal>> {
    let region = match registrar.register(strategy.apply(request.access)) {
        Ok(region) => region,
        Err(error) => return refusal(strategy, error, false).map(Err),
    };
    // Each fault stalls the connection, and a bad range should fail now as a pin would. So paging
    // that the program did not ask for starts with every page mapped.
    if strategy.is_on_demand()
        && !request.access.contains(Access::ON_DEMAND)
        && let Err(error) = registrar.prefetch(&region, request.access.intent())
    {
        return refusal(strategy, error, true).map(Err);
    }
    Ok(Ok(region))
}

#[cold]
fn refusal(strategy: Strategy, error: Error, in_prefetch: bool) -> Result<Refusal> {
    match error {
        Error::Io(_) => Ok(Refusal { strategy, errno: error.errno(), in_prefetch }),
        other => Err(other),
    }
}

/// Cuts `whole` into pieces that one prefetch can name.
pub(crate) fn prefetch_pieces(whole: LocalSlice) -> impl Iterator<Item = LocalSlice> {
    (0..whole.len).step_by(PREFETCH_PIECE_BYTES).map(move |at| LocalSlice {
        addr: whole.addr.offset(at),
        len: PREFETCH_PIECE_BYTES.min(whole.len - at),
        ..whole
    })
}

#[inline]
fn reason(request: &RegionRequest<'_>, strategy: Strategy, refusals: Vec<Refusal>) -> Reason {
    match strategy {
        _ if !refusals.is_empty() => Reason::Fallback(refusals),
        _ if request.access.contains(Access::ON_DEMAND) => Reason::Asked,
        Strategy::Unpinned => Reason::NothingToPin,
        Strategy::Pinned if request.policy == Policy::OnDemand => Reason::NoOnDemand,
        _ => Reason::FirstChoice(request.policy),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, DeviceAttributes, SoftConfig, Transport};

    struct Willing;

    impl Registrar for Willing {
        type Region = Access;

        fn layout(&self) -> Result<Cow<'_, Layout>, MemoryError> {
            panic!("before Linux 6.11 this reads /proc, at a cost that grows with the mappings")
        }

        fn register(&self, access: Access) -> Result<Access> {
            Ok(access)
        }

        fn prefetch(&self, _: &Access, _: Intent) -> Result<()> {
            panic!("a pinned region needs no prefetch")
        }
    }

    #[test]
    fn a_chunk_that_the_device_pins_costs_no_look_at_the_mappings() {
        let soft = Device::soft(SoftConfig::default());
        let device = &DeviceAttributes { transport: Transport::Roce, ..soft.attributes().clone() };
        let request = RegionRequest {
            device,
            len: 1 << 20,
            access: Access::all_remote(),
            policy: Policy::Auto,
        };
        assert_eq!(execute(&Willing, &request).unwrap().0, Access::all_remote());
    }
}
