//! Carries a plan out on any device.

use std::borrow::Cow;

use pageferry_memory::{
    Intent, Layout, Mapping, Memlock, MemoryError, Process, prefault, prefault_during,
};

use super::diagnose::diagnose;
use super::plan::{Policy, plan};
use super::report::{Reason, Registration};
use crate::{Access, DeviceAttributes, Error, Refusal, RegisterError, Result, Strategy};

/// Below this, starting a second thread costs more than it saves.
const MIN_PREFAULT_BYTES: usize = 16 << 20;

/// One range that is to be registered, and the calls with which its device does that.
pub(crate) struct Registrar<'a, Region> {
    pub device: &'a DeviceAttributes,
    pub len: usize,
    pub access: Access,
    pub policy: Policy,
    pub layout: &'a dyn Fn() -> Result<Cow<'a, Layout>, MemoryError>,
    /// A refusal is an [`Error::Io`]; other errors are final. Dropping the region releases it.
    pub register: &'a dyn Fn(Access) -> Result<Region>,
    /// Maps all of an on-demand region, and waits for that.
    pub prefetch: &'a dyn Fn(&Region, Intent) -> Result<()>,
}

impl<Region> Registrar<'_, Region> {
    /// Tries the planned strategies in turn.
    ///
    /// Most registrations are small and succeed at once. All that they do not need is kept out of line.
    #[inline]
    pub(crate) fn execute(&self) -> Result<(Region, Registration)> {
        let Self { device, len, access, .. } = *self;
        let whole_process = access.contains(Access::ON_DEMAND) && len == usize::MAX;
        if len as u64 > device.max_region_len && !whole_process {
            return Err(RegisterError::TooLarge { len, limit: device.max_region_len }.into());
        }
        let may_prefault =
            len >= MIN_PREFAULT_BYTES && device.pins() && !access.contains(Access::ON_DEMAND);
        let mut refusals = Vec::new();
        while let Some(strategy) = self.step(refusals.len()) {
            let outcome = match may_prefault {
                true => self.attempt_with_prefault(strategy),
                false => self.attempt(strategy),
            };
            match outcome? {
                Ok(region) => {
                    let reason = self.reason(strategy, refusals);
                    return Ok((region, Registration { strategy, reason }));
                }
                Err(refusal) => refusals.push(refusal),
            }
        }
        Err(diagnose(len, access, &*(self.layout)()?, refusals).into())
    }

    /// The plan's step number `n`. It looks at the mappings only if they make a difference.
    #[inline(always)]
    fn step(&self, n: usize) -> Option<Strategy> {
        let on = |hugetlb| plan(hugetlb, self.device, self.access, self.policy).get(n).copied();
        let is_hugetlb = || (self.layout)().is_ok_and(|layout| layout.is_hugetlb());
        on(on(false) != on(true) && is_hugetlb())
    }

    /// A device faults cold memory in on one core, so the others lend a hand.
    #[inline(never)]
    fn attempt_with_prefault(&self, strategy: Strategy) -> Result<Result<Region, Refusal>> {
        let attempt = || self.attempt(strategy);
        match (self.layout)() {
            Ok(layout) if layout.looks_cold() => {
                if strategy == Strategy::Pinned && stays_clean_if_read(&layout, self.len) {
                    // An error shows again when the device pins the pages.
                    let _ = prefault(&layout, Intent::Read);
                    return attempt();
                }
                prefault_during(&layout, self.access.intent(), attempt)
            }
            _ => attempt(),
        }
    }

    #[inline(always)]
    fn attempt(&self, strategy: Strategy) -> Result<Result<Region, Refusal>> {
        let region = match (self.register)(strategy.apply(self.access)) {
            Ok(region) => region,
            Err(error) => return refusal(strategy, error, false).map(Err),
        };
        // Each fault stalls the connection, and a bad range should fail now as a pin would. So
        // paging that the program did not ask for starts with every page mapped.
        if strategy.is_on_demand()
            && !self.access.contains(Access::ON_DEMAND)
            && let Err(error) = (self.prefetch)(&region, self.access.intent())
        {
            return refusal(strategy, error, true).map(Err);
        }
        Ok(Ok(region))
    }

    #[inline]
    fn reason(&self, strategy: Strategy, refusals: Vec<Refusal>) -> Reason {
        match strategy {
            _ if !refusals.is_empty() => Reason::Fallback(refusals),
            _ if self.access.contains(Access::ON_DEMAND) => Reason::Asked,
            Strategy::Unpinned => Reason::NothingToPin,
            Strategy::Pinned if self.policy == Policy::OnDemand => Reason::NoOnDemand,
            _ => Reason::FirstChoice(self.policy),
        }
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

#[cold]
fn refusal(strategy: Strategy, error: Error, in_prefetch: bool) -> Result<Refusal> {
    match error {
        Error::Io(_) => Ok(Refusal { strategy, errno: error.errno(), in_prefetch }),
        other => Err(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, SoftConfig, Transport};

    #[test]
    fn a_chunk_that_the_device_pins_costs_no_look_at_the_mappings() {
        let soft = Device::soft(SoftConfig::default());
        let device = &DeviceAttributes { transport: Transport::Roce, ..soft.attributes().clone() };
        let registrar = Registrar {
            device,
            len: 1 << 20,
            access: Access::all_remote(),
            policy: Policy::Auto,
            layout: &|| {
                panic!("before Linux 6.11 this reads /proc, at a cost that grows with the mappings")
            },
            register: &Ok,
            prefetch: &|_, _| panic!("a pinned region needs no prefetch"),
        };
        assert_eq!(registrar.execute().unwrap().0, Access::all_remote());
    }
}
