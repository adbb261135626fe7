//! The large mappings of a process, and what a NIC would make of each.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use pageferry_qemu::environment::Settings;
use pageferry_verbs::memory::{MappingUsage, PageSize, Process, transparent_page_size};
use pageferry_verbs::{Device, DeviceAttributes, SoftConfig};
use serde::Serialize;

use super::costs::{Costs, Estimate};
use super::host::{Memlock, strategies};

#[derive(Debug, Serialize)]
pub(super) struct Examined {
    pub pid: u32,
    pub name: String,
    /// `soft` or `nic`, if `pageferry run` started it.
    pub device: Option<String>,
    pub memlock: Memlock,
    pub mappings: Vec<Mapping>,
    pub costs: Costs,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Mapping {
    pub start: String,
    pub name: String,
    pub bytes: usize,
    pub shared: bool,
    pub hugetlb: bool,
    /// Resident bytes by page size, largest first.
    pub pages: Vec<Resident>,
    pub swapped_bytes: usize,
    pub transparent_eligible: bool,
    /// What one entry of a NIC's translation table covers.
    pub entry_bytes: usize,
    pub entries: usize,
    pub plan: Vec<String>,
    #[serde(flatten)]
    pub estimate: Estimate,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub(super) struct Resident {
    pub page_bytes: usize,
    pub bytes: usize,
}

impl Examined {
    pub(super) fn of(pid: u32, min_size: u64, nic: Option<&Device>) -> anyhow::Result<Self> {
        let folder = Path::new("/proc").join(pid.to_string());
        ensure!(folder.exists(), "there is no process {pid}; `pgrep -a qemu` lists QEMUs");
        let usage = (Process::Id(pid).mappings())
            .with_context(|| format!("examine process {pid} as its owner or as root"))?;
        let Settings { device, policy, .. } = Settings::of(&folder).unwrap_or_default();
        let name = fs::read(folder.join("comm")).unwrap_or_default();

        let soft = Device::soft(SoftConfig::default());
        let planned =
            nic.filter(|_| device.as_deref() != Some("soft")).unwrap_or(&soft).attributes();
        let costs = Costs::measure(nic);
        let large = usage.iter().filter(|usage| {
            // An emulator's translated code is large and writable too.
            let is_code = usage.flags.iter().any(|flag| flag == "ex");
            let is_heap = usage.name == Path::new("[heap]");
            usage.mapping.writable
                && !is_code
                && !is_heap
                && usage.mapping.range.len() as u64 >= min_size
        });
        let mappings = large.map(|usage| Mapping {
            plan: strategies(usage.mapping.hugetlb, planned, policy),
            ..Mapping::of(usage, transparent_page_size(), nic.map(Device::attributes), &costs)
        });
        Ok(Self {
            pid,
            name: String::from_utf8_lossy(&name).trim_end().to_owned(),
            device,
            memlock: Memlock::of(Process::Id(pid))?,
            mappings: mappings.collect(),
            costs,
        })
    }
}

impl Mapping {
    fn of(
        usage: &MappingUsage,
        transparent: Option<PageSize>,
        nic: Option<&DeviceAttributes>,
        costs: &Costs,
    ) -> Self {
        let (range, sure) = (usage.mapping.range, usage.mapping.page_size);
        let transparent = transparent.unwrap_or(sure);
        let (on_transparent, on_sure) =
            (usage.transparent_bytes, usage.resident_bytes.saturating_sub(usage.transparent_bytes));
        let absent = range.len().saturating_sub(usage.resident_bytes);

        // Pinning faults in what is absent, on huge pages where the mapping may have them.
        let fills_huge = usage.transparent_eligible && usage.swapped_bytes == 0;
        let sure_rates =
            if sure > PageSize::base() { &costs.huge_pages } else { &costs.base_pages };
        let absent_rates = if fills_huge { &costs.huge_pages } else { sure_rates };
        // One small page makes every entry of a region small.
        let all_transparent =
            on_sure == 0 && (absent == 0 || fills_huge) && range.is_aligned(transparent);
        let smallest = if all_transparent { transparent.max(sure) } else { sure };
        let entry = nic.map_or(smallest, |nic| nic.entry_size(smallest));

        let pages = [(transparent, on_transparent), (sure, on_sure)].into_iter();
        Self {
            start: format!("{:#x}", range.start().0),
            name: usage.name.to_string_lossy().trim_end_matches(" (deleted)").to_owned(),
            bytes: range.len(),
            shared: usage.mapping.shared,
            hugetlb: usage.mapping.hugetlb,
            pages: (pages.filter(|(_, bytes)| *bytes > 0))
                .map(|(page, bytes)| Resident { page_bytes: page.bytes(), bytes })
                .collect(),
            swapped_bytes: usage.swapped_bytes,
            transparent_eligible: usage.transparent_eligible,
            entry_bytes: entry.bytes(),
            entries: range.pages(entry),
            plan: Vec::new(),
            estimate: costs.huge_pages.estimate(on_transparent, 0)
                + sure_rates.estimate(on_sure, 0)
                + absent_rates.estimate(0, absent),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use pageferry_verbs::memory::parse_smaps;

    use super::super::costs::Rates;
    use super::*;

    pub(in crate::doctor) fn costs() -> Costs {
        let rates = |pin_untouched_ms_per_gib, pin_ms_per_gib, release_ms_per_gib| Rates {
            pin_untouched_ms_per_gib,
            pin_ms_per_gib,
            release_ms_per_gib,
            measured: true,
            basis: String::new(),
        };
        Costs { base_pages: rates(400.0, 32.0, 8.0), huge_pages: rates(100.0, 2.0, 1.0) }
    }

    fn gibibyte(fields: &str) -> Mapping {
        let smaps = format!("40000000-80000000 rw-p 00000000 00:00 0\n{fields}");
        Mapping::of(&parse_smaps(smaps.as_bytes())[0], Some(PageSize::HUGE_2M), None, &costs())
    }

    #[test]
    fn a_gibibyte_of_transparent_pages_has_512_entries() {
        let mapping = gibibyte("Rss: 1048576 kB\nAnonHugePages: 1048576 kB\n");
        assert_eq!(mapping.entries, 512);
        assert_eq!(mapping.estimate, Estimate { pin_ms: 2.0, release_ms: 1.0 });
    }

    #[test]
    fn some_small_pages_make_every_entry_small_but_cost_only_their_share() {
        let mapping = gibibyte("Rss: 786432 kB\nAnonHugePages: 524288 kB\nTHPeligible: 1\n");
        assert_eq!(mapping.entry_bytes, PageSize::base().bytes());
        assert_eq!(mapping.estimate, Estimate { pin_ms: 1.0 + 8.0 + 25.0, release_ms: 2.75 });
    }

    #[test]
    fn hugetlb_pages_of_any_size_count_even_if_untouched() {
        let mapping = gibibyte("KernelPageSize: 524288 kB\n");
        assert_eq!((mapping.entries, mapping.estimate.pin_ms), (2, 100.0));
    }
}
