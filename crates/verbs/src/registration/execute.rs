//! Carries a plan out on any device.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::ops::Range;

use pageferry_memory::{Intent, Layout, MemoryError, prefault_during};

use super::error::diagnose;
use super::{Policy, Reason, Refusal, RegisterError, Registration, Strategy, plan};
use crate::{Access, DeviceAttributes, Error, Result};

/// Below this, starting a second thread costs more than it saves.
const WORTH_PREFAULTING: usize = 16 << 20;
/// The length in a prefetch has 32 bits. This one also suits every size of huge page.
const PREFETCH_PIECE: usize = 1 << 30;

/// What is to be registered, and where.
pub(crate) struct Wish<'a> {
    pub(crate) device: &'a DeviceAttributes,
    pub(crate) len: usize,
    pub(crate) access: Access,
    pub(crate) policy: Policy,
}

/// One range on one device. A refusal by the device is an [`Error::Io`]; other errors are final.
pub(crate) trait Registrar {
    /// Dropping it releases the registration.
    type Region;

    fn layout(&self) -> Result<Cow<'_, Layout>, MemoryError>;
    fn register(&self, access: Access) -> Result<Self::Region>;
    fn prefetch(&self, region: &Self::Region, piece: Range<usize>, intent: Intent) -> Result<()>;
}

/// Tries the planned strategies in turn.
pub(crate) fn execute<R: Registrar>(
    registrar: &R,
    wish: &Wish<'_>,
) -> Result<(R::Region, Registration)> {
    let Wish { device, len, access, policy } = *wish;
    let asked = access.contains(Access::ON_DEMAND);
    let whole_process = asked && len == usize::MAX;
    if len as u64 > device.max_region_len && !whole_process {
        return Err(RegisterError::TooLarge { len, limit: device.max_region_len }.into());
    }
    // Most registrations are small and succeed at once; those never look at the mappings.
    let layout = LazyCell::new(|| registrar.layout());
    let is_hugetlb = || layout.as_ref().is_ok_and(|layout| layout.is_hugetlb());
    let (plain, huge) = (plan(false, device, access, policy), plan(true, device, access, policy));
    let step = |n| {
        plain
            .get(n)
            .filter(|&s| Some(s) == huge.get(n))
            .or_else(|| if is_hugetlb() { huge.get(n) } else { plain.get(n) })
    };

    let mut refusals = Vec::new();
    while let Some(&strategy) = step(refusals.len()) {
        let attempt = || attempt(registrar, wish, strategy);
        // A device faults cold memory in on one core, so the others lend a hand.
        let large = device.pins() && !asked && len >= WORTH_PREFAULTING;
        let outcome = match large.then(|| &*layout) {
            Some(Ok(layout)) if layout.looks_cold() => {
                prefault_during(layout, access.intent(), attempt)
            }
            _ => attempt(),
        };
        match outcome? {
            Ok(region) => {
                let reason = reason(wish, strategy, refusals);
                return Ok((region, Registration { strategy, reason }));
            }
            Err(refusal) => refusals.push(refusal),
        }
    }
    Err(diagnose(wish, &*registrar.layout()?, refusals).into())
}

/// Cuts `range` into pieces that one prefetch can name.
pub(crate) fn prefetch_pieces(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(PREFETCH_PIECE).map(move |at| at..end.min(at.saturating_add(PREFETCH_PIECE)))
}

fn attempt<R: Registrar>(
    registrar: &R,
    wish: &Wish<'_>,
    strategy: Strategy,
) -> Result<Result<R::Region, Refusal>> {
    let refusal = |error: Error, in_prefetch| match error {
        Error::Io(_) => Ok(Err(Refusal { strategy, errno: error.errno(), in_prefetch })),
        other => Err(other),
    };
    let region = match registrar.register(strategy.apply(wish.access)) {
        Ok(region) => region,
        Err(error) => return refusal(error, false),
    };
    // A fault on arrival breaks a connection that allows no retries, as QEMU's does. So paging
    // that the program did not ask for must never have to fault.
    if strategy.is_on_demand() && !wish.access.contains(Access::ON_DEMAND) {
        for piece in prefetch_pieces(0..wish.len) {
            if let Err(error) = registrar.prefetch(&region, piece, wish.access.intent()) {
                return refusal(error, true);
            }
        }
    }
    Ok(Ok(region))
}

fn reason(wish: &Wish<'_>, strategy: Strategy, refusals: Vec<Refusal>) -> Reason {
    match strategy {
        _ if !refusals.is_empty() => Reason::Fallback(refusals),
        _ if wish.access.contains(Access::ON_DEMAND) => Reason::Asked,
        Strategy::Unpinned => Reason::NothingToPin,
        Strategy::Pinned if wish.policy == Policy::OnDemand => Reason::NoOnDemand,
        _ => Reason::FirstChoice(wish.policy),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, SoftConfig, Transport};

    struct Willing;

    impl Registrar for Willing {
        type Region = Access;

        fn layout(&self) -> Result<Cow<'_, Layout>, MemoryError> {
            panic!("before Linux 6.11 this reads /proc, at a cost that grows with the mappings")
        }

        fn register(&self, access: Access) -> Result<Access> {
            Ok(access)
        }

        fn prefetch(&self, _: &Access, _: Range<usize>, _: Intent) -> Result<()> {
            panic!("a pinned region needs no prefetch")
        }
    }

    #[test]
    fn a_chunk_that_the_device_pins_costs_no_look_at_the_mappings() {
        let soft = Device::soft(SoftConfig::default());
        let device = &DeviceAttributes { transport: Transport::Roce, ..soft.attributes().clone() };
        let wish =
            Wish { device, len: 1 << 20, access: Access::all_remote(), policy: Policy::Auto };
        assert_eq!(execute(&Willing, &wish).unwrap().0, Access::all_remote());
    }
}
