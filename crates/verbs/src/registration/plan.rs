//! Which ways of registering to try, in which order.

use std::str::FromStr;

use crate::{Access, DeviceAttributes, Error, Strategy};

/// What to prefer when a device can register memory in several ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Policy {
    /// Pin, and page on demand where pinning is refused.
    #[default]
    Auto,
    /// Pin, or fail.
    Pinned,
    /// Page on demand, and pin where that is refused.
    OnDemand,
}

impl Policy {
    /// The environment variable in which `pageferry run` hands the policy to its libraries.
    pub const VARIABLE: &str = "PAGEFERRY_REGISTRATION";

    /// The policy in that variable, or the default if it is unset or empty.
    pub fn from_environment() -> Result<Self, Error> {
        let text = std::env::var_os(Self::VARIABLE).unwrap_or_default();
        if text.is_empty() { Ok(Self::default()) } else { text.to_string_lossy().parse() }
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
            "auto" => Ok(Self::Auto),
            "pinned" => Ok(Self::Pinned),
            "ondemand" => Ok(Self::OnDemand),
            _ => Err(Error::Invalid("the registration policy is auto, pinned or on-demand")),
        }
    }
}

impl Strategy {
    /// `access` with the paging flags of this strategy in place of its own.
    pub fn apply(self, access: Access) -> Access {
        let paging = Access::ON_DEMAND | Access::HUGETLB;
        let rights = access.difference(paging);
        match self {
            Self::Pinned | Self::Unpinned => rights,
            Self::OnDemandHuge => rights | paging,
            Self::OnDemand => rights | Access::ON_DEMAND,
        }
    }

    pub(super) fn is_on_demand(self) -> bool {
        matches!(self, Self::OnDemandHuge | Self::OnDemand)
    }
}

/// The strategies to try, in order. Never empty.
///
/// `hugetlb` says that all of the memory comes from a hugetlb pool. The kernel does not check
/// that, and fails in mid-transfer if it is untrue. A caller who asks for [`Access::ON_DEMAND`]
/// may remap the range later, so it is never pinned, and gets `HUGETLB` only by asking for it.
#[inline]
pub fn plan(
    hugetlb: bool,
    device: &DeviceAttributes,
    access: Access,
    policy: Policy,
) -> &'static [Strategy] {
    use Strategy::{OnDemand, OnDemandHuge, Pinned, Unpinned};

    if access.contains(Access::ON_DEMAND) {
        let huge = hugetlb && access.contains(Access::HUGETLB);
        return if huge { &[OnDemandHuge, OnDemand] } else { &[OnDemand] };
    }
    if !device.pins() {
        return match (policy, hugetlb) {
            (Policy::OnDemand, true) => &[OnDemandHuge, Unpinned],
            (Policy::OnDemand, false) => &[OnDemand, Unpinned],
            (Policy::Auto | Policy::Pinned, _) => &[Unpinned],
        };
    }
    if !device.on_demand.serves(access) {
        return &[Pinned];
    }
    // Pinned huge pages are released in batches; plain on-demand ones are not.
    match (policy, hugetlb) {
        (Policy::Auto, true) => &[Pinned, OnDemandHuge, OnDemand],
        (Policy::Auto, false) => &[Pinned, OnDemand],
        (Policy::OnDemand, true) => &[OnDemandHuge, Pinned, OnDemand],
        (Policy::OnDemand, false) => &[OnDemand, Pinned],
        (Policy::Pinned, _) => &[Pinned],
    }
}

#[cfg(test)]
mod tests {
    use super::Strategy::{OnDemand, OnDemandHuge, Pinned, Unpinned};
    use super::*;
    use crate::{Device, SoftConfig, Transport};

    const POLICIES: [Policy; 3] = [Policy::Auto, Policy::Pinned, Policy::OnDemand];

    fn soft() -> DeviceAttributes {
        Device::soft(SoftConfig::default()).attributes().clone()
    }

    fn nic(on_demand: crate::OnDemand) -> DeviceAttributes {
        DeviceAttributes { transport: Transport::Roce, on_demand, ..soft() }
    }

    #[test]
    fn each_policy_has_its_order() {
        let device = nic(crate::OnDemand::all());
        let order = |hugetlb, policy| plan(hugetlb, &device, Access::all_remote(), policy);
        assert_eq!(order(true, Policy::Auto), [Pinned, OnDemandHuge, OnDemand]);
        assert_eq!(order(false, Policy::Auto), [Pinned, OnDemand]);
        assert_eq!(order(true, Policy::OnDemand), [OnDemandHuge, Pinned, OnDemand]);
        assert_eq!(order(false, Policy::OnDemand), [OnDemand, Pinned]);
        assert_eq!(order(true, Policy::Pinned), [Pinned]);
    }

    #[test]
    fn on_demand_needs_every_operation_that_the_access_allows() {
        let device = nic(crate::OnDemand::all() - crate::OnDemand::ATOMIC);
        let atomic = Access::LOCAL_WRITE | Access::REMOTE_ATOMIC;
        assert_eq!(plan(true, &device, atomic, Policy::OnDemand), [Pinned]);
        assert_eq!(plan(false, &device, Access::all_remote(), Policy::OnDemand)[0], OnDemand);
    }

    #[test]
    fn on_demand_needs_shared_receives_and_rules_out_memory_windows() {
        let device = nic(crate::OnDemand::all() - crate::OnDemand::SHARED_RECEIVE);
        assert_eq!(plan(false, &device, Access::LOCAL_WRITE, Policy::Auto), [Pinned]);
        assert_eq!(plan(false, &device, Access::REMOTE_READ, Policy::Auto), [Pinned, OnDemand]);
        let windows = Access::from_bits_retain(pageferry_abi::IBV_ACCESS_MW_BIND);
        assert_eq!(plan(false, &nic(crate::OnDemand::all()), windows, Policy::OnDemand), [Pinned]);
    }

    #[test]
    fn no_request_puts_hugetlb_on_other_memory_or_pins_what_was_asked_for_on_demand() {
        for device in [soft(), nic(crate::OnDemand::all()), nic(crate::OnDemand::empty())] {
            for (bits, policy) in (0..256).flat_map(|bits| POLICIES.map(|policy| (bits, policy))) {
                let access = Access::from_bits_retain(bits);
                for strategy in plan(false, &device, access, policy) {
                    let flags = strategy.apply(access);
                    assert!(!flags.contains(Access::HUGETLB));
                    assert!(flags.contains(access - Access::HUGETLB));
                }
            }
        }
    }

    #[test]
    fn the_soft_device_touches_no_page_unless_told_to() {
        assert_eq!(plan(true, &soft(), Access::all_remote(), Policy::Auto), [Unpinned]);
        assert_eq!(plan(true, &soft(), Access::all_remote(), Policy::OnDemand)[0], OnDemandHuge);
    }

    #[test]
    fn policies_are_read_as_people_type_them() {
        for policy in POLICIES {
            assert_eq!(policy.to_string().parse::<Policy>().unwrap(), policy);
        }
        assert_eq!(" On_Demand\r\n".parse::<Policy>().unwrap(), Policy::OnDemand);
        assert!("lazy".parse::<Policy>().unwrap_err().to_string().contains("on-demand"));
    }
}
