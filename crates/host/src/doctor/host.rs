//! The host's devices, limits and pages.

use pageferry_verbs::memory::{self, HugePool, PageSize, Process, TransparentMode};
use pageferry_verbs::{Access, Device, DeviceAttributes, Policy, SoftConfig, plan};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(super) struct Host {
    /// The NICs, and then the soft device.
    pub devices: Vec<DeviceFacts>,
    pub why_no_nic: Option<String>,
    pub memlock: Memlock,
    pub base_page_bytes: usize,
    pub pools: Vec<Pool>,
    pub transparent: Option<Transparent>,
}

#[derive(Debug, Serialize)]
pub(super) struct DeviceFacts {
    pub name: String,
    pub transport: String,
    pub active: bool,
    pub pins: bool,
    /// The operations that work on memory paged on demand.
    pub on_demand: Vec<String>,
    pub max_region_bytes: u64,
    pub plan_for_hugetlb: Vec<String>,
    pub plan_for_other: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Memlock {
    pub limit_bytes: Option<u64>,
    pub pinned_bytes: u64,
    pub exempt: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Pool {
    pub page_bytes: usize,
    pub total: usize,
    pub available: usize,
}

#[derive(Debug, Serialize)]
pub(super) struct Transparent {
    pub page_bytes: usize,
    pub anonymous: String,
    pub shared: String,
}

/// What QEMU asks for on a destination.
pub(super) const GUEST_ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

/// The strategies that the planner would try for guest memory, in order.
pub(super) fn strategies(hugetlb: bool, device: &DeviceAttributes, policy: Policy) -> Vec<String> {
    plan(hugetlb, device, GUEST_ACCESS, policy).iter().map(ToString::to_string).collect()
}

impl Host {
    pub(super) fn examine(nics: &pageferry_verbs::Result<Vec<Device>>) -> anyhow::Result<Self> {
        let soft = Device::soft(SoftConfig::default());
        let devices = nics.iter().flatten().chain([&soft]);
        let pool = |pool: &HugePool| Pool {
            page_bytes: pool.page_size.bytes(),
            total: pool.total,
            available: pool.available(),
        };
        Ok(Self {
            devices: devices.map(|device| DeviceFacts::of(device.attributes())).collect(),
            why_no_nic: nics.as_ref().err().map(ToString::to_string),
            memlock: Memlock::of(Process::Current)?,
            base_page_bytes: PageSize::base().bytes(),
            pools: memory::huge_pools().iter().map(pool).collect(),
            transparent: memory::transparent_page_size().map(|page| Transparent {
                page_bytes: page.bytes(),
                anonymous: TransparentMode::anonymous().to_string(),
                shared: TransparentMode::shared().to_string(),
            }),
        })
    }

    /// The NIC that `pageferry run` would use.
    pub(super) fn nic(&self) -> Option<&DeviceFacts> {
        self.devices.iter().find(|device| device.pins && device.active)
    }
}

impl DeviceFacts {
    fn of(device: &DeviceAttributes) -> Self {
        let operations = device.on_demand.iter_names();
        Self {
            name: device.name.clone(),
            transport: device.transport.to_string(),
            active: device.active,
            pins: device.pins(),
            on_demand: operations.map(|(name, _)| name.to_lowercase().replace('_', "-")).collect(),
            max_region_bytes: device.max_region_len,
            plan_for_hugetlb: strategies(true, device, Policy::Auto),
            plan_for_other: strategies(false, device, Policy::Auto),
        }
    }
}

impl Memlock {
    pub(super) fn of(process: Process) -> anyhow::Result<Self> {
        let memory::Memlock { limit_bytes, pinned_bytes, exempt } = process.memlock()?;
        Ok(Self { limit_bytes, pinned_bytes, exempt })
    }

    /// The limit, unless a capability lifts it.
    pub(super) fn binding_limit(&self) -> Option<u64> {
        self.limit_bytes.filter(|_| !self.exempt)
    }
}
