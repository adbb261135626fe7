//! What to change, as a pure function of the findings.

use pageferry_units::human;

use super::host::{DeviceFacts, Host, Memlock};
use super::process::{Examined, Mapping};

const SWITCHES: &str = "/sys/kernel/mm/transparent_hugepage";
const RAISE_MEMLOCK: &str =
    "raise it with `ulimit -l`, systemd's LimitMEMLOCK or libvirt's <memtune><hard_limit>";

pub(super) fn size(bytes: usize) -> String {
    human::size(bytes as u64)
}

pub(super) fn advise(host: &Host, process: Option<&Examined>) -> Vec<String> {
    let down = host.devices.iter().filter(|device| !device.active);
    let mut advice: Vec<_> = down
        .map(|nic| format!("The link of {} is down: `rdma link` names its interface.", nic.name))
        .collect();
    if host.transparent.as_ref().is_some_and(|pages| pages.anonymous == "never") {
        advice.push(format!(
            "Transparent huge pages are off, so guests get base pages: `echo madvise > {SWITCHES}/enabled`."
        ));
    }
    let Some(process) = process else {
        let limit = host.nic().and(host.memlock.binding_limit());
        advice.extend(limit.map(|limit| {
            let limit = human::size(limit);
            format!(
                "A program started from here can pin {limit}. For a larger guest, {RAISE_MEMLOCK}."
            )
        }));
        return advice;
    };
    let nic = host.nic().filter(|_| process.device.as_deref() != Some("soft"));
    if process.device.is_none() {
        let loss = match nic {
            Some(_) => "its guest stays paused while pages are released",
            None => "it has no RDMA device",
        };
        advice.push(format!(
            "pageferry did not start this process, so {loss}: restart it under `pageferry run`, or after `pageferry setup libvirt`."
        ));
    }
    if let Some(nic) = nic {
        advice.extend(on_memlock(&process.memlock, &process.mappings));
        advice.extend(process.mappings.iter().filter_map(|mapping| on_size(mapping, nic)));
    }
    for mapping in &process.mappings {
        advice.extend(on_pages(host, mapping, nic.is_some()));
        advice.extend((mapping.swapped_bytes > 0).then(|| {
            let (swapped, start) = (size(mapping.swapped_bytes), &mapping.start);
            format!("{swapped} of {start} is in swap. A migration must read it back, which no estimate includes.")
        }));
    }
    advice
}

fn on_memlock(memlock: &Memlock, mappings: &[Mapping]) -> Option<String> {
    let wanted: usize = mappings.iter().map(|mapping| mapping.bytes).sum();
    let limit = memlock.binding_limit().filter(|&limit| limit < wanted as u64)?;
    Some(format!(
        "Pinning needs {} and the memlock limit is {}: {RAISE_MEMLOCK}, or use `--device soft`. libvirt raises it to hard_limit only while it migrates.",
        size(wanted),
        human::size(limit)
    ))
}

fn on_size(mapping: &Mapping, nic: &DeviceFacts) -> Option<String> {
    (mapping.bytes as u64 > nic.max_region_bytes).then(|| {
        let (start, name, most) = (&mapping.start, &nic.name, human::size(nic.max_region_bytes));
        format!(
            "{start} is over the {most} that {name} takes as one region: leave rdma-pin-all off."
        )
    })
}

fn on_pages(host: &Host, mapping: &Mapping, is_pinned: bool) -> Option<String> {
    let is_small = |page_bytes| page_bytes == host.base_page_bytes;
    let small =
        mapping.pages.iter().find(|part| is_small(part.page_bytes)).map_or(0, |part| part.bytes);
    // Where nothing is pinned, a few small pages cost nothing.
    let matters =
        !mapping.transparent_eligible || small > if is_pinned { 0 } else { mapping.bytes / 2 };
    if mapping.hugetlb || !matters {
        return None;
    }
    let transparent = host.transparent.as_ref();
    let usual =
        host.pools.iter().find(|pool| Some(pool.page_bytes) == transparent.map(|t| t.page_bytes));
    let pool = usual.or(host.pools.first()).filter(|pool| pool.page_bytes <= mapping.bytes)?;
    let mut text = format!(
        "{} has base pages. Give the guest hugetlb pages (QEMU: memory-backend-memfd,hugetlb=on; libvirt: <memoryBacking><hugepages/>)",
        mapping.start
    );
    let missing = mapping.bytes.div_ceil(pool.page_bytes).saturating_sub(pool.available);
    if missing > 0 {
        let (pages, kib) = (pool.total + missing, pool.page_bytes >> 10);
        text += &format!(
            " after `echo {pages} > /sys/kernel/mm/hugepages/hugepages-{kib}kB/nr_hugepages`"
        );
    }
    if mapping.shared && transparent.is_some_and(|pages| pages.shared == "never") {
        text += &format!(", or transparent ones with `echo advise > {SWITCHES}/shmem_enabled`");
    }
    Some(text + ".")
}

#[cfg(test)]
mod tests {
    use super::super::host::Pool;
    use super::super::process::tests::costs;
    use super::*;

    fn memlock() -> Memlock {
        Memlock { limit_bytes: Some(8 << 20), pinned_bytes: 0, exempt: false }
    }

    /// The advice for 3 GiB on an Arm host with 64 KiB pages and a NIC.
    fn advice(device: Option<&str>, hugetlb: bool) -> String {
        let nic = DeviceFacts {
            name: "nic0".into(),
            transport: "RoCE".into(),
            active: true,
            pins: true,
            on_demand: Vec::new(),
            max_region_bytes: 2 << 30,
            plan_for_hugetlb: Vec::new(),
            plan_for_other: Vec::new(),
        };
        let host = Host {
            devices: vec![nic],
            why_no_nic: None,
            memlock: memlock(),
            base_page_bytes: 64 << 10,
            pools: vec![Pool { page_bytes: 512 << 20, total: 4, available: 1 }],
            transparent: None,
        };
        let process = Examined {
            pid: 1,
            name: String::new(),
            device: device.map(str::to_owned),
            memlock: memlock(),
            mappings: vec![Mapping { bytes: 3 << 30, hugetlb, ..Mapping::default() }],
            costs: costs(),
        };
        advise(&host, Some(&process)).join("\n")
    }

    #[test]
    fn each_fault_comes_with_its_numbers_and_cure() {
        let advice = advice(None, false);
        for words in [
            "restart it under `pageferry run`",
            "needs 3.00 GiB and the memlock limit is 8.00 MiB",
            "over the 2.00 GiB that nic0 takes",
            "echo 9 > /sys/kernel/mm/hugepages/hugepages-524288kB/nr_hugepages",
        ] {
            assert!(advice.contains(words), "expected {words:?} in: {advice}");
        }
    }

    #[test]
    fn the_limits_of_a_nic_do_not_bind_the_soft_device() {
        assert_eq!(advice(Some("soft"), true), "");
    }
}
