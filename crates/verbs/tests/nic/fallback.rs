//! Every refusal in the planner's chains, and what is said when nothing works.

use std::sync::Arc;

use libc::{EFAULT, EINVAL, ENOMEM, EOPNOTSUPP};
use pageferry_verbs::memory::{Intent, Memory, PageSize, Pages, Part};
use pageferry_verbs::{
    Access, Device, Error, Policy, Reason, Region, RegisterError, SoftConfig, Strategy, Transport,
};

use crate::MIB;
use crate::stand_in::{StandIn, hugetlb};

fn plain(len: usize) -> Arc<Memory> {
    Arc::new(Memory::allocate(len, Pages::Plain).unwrap())
}

fn message(outcome: Result<Region, Error>) -> String {
    outcome.err().expect("the registration must fail").to_string()
}

#[test]
fn each_refusal_leads_to_the_next_strategy() {
    use Policy::{Auto, OnDemand, Pinned};
    let no_pin = format!("odp pin={EOPNOTSUPP}");
    let no_huge = format!("odp hugetlb={EOPNOTSUPP}");
    let neither = format!("odp memlock=0 hugetlb={EINVAL}");
    let no_prefetch = format!("odp prefetch={EOPNOTSUPP}");
    let cases = [
        ("odp", Auto, true, "pin"),
        ("odp", Pinned, true, "pin"),
        ("odp memlock=65536", Auto, true, "pin refused, odp-huge, prefetch"),
        (&no_pin, Auto, false, "pin refused, odp, prefetch"),
        (&neither, Auto, true, "pin refused, odp-huge refused, odp, prefetch"),
        ("odp", OnDemand, true, "odp-huge, prefetch"),
        ("odp", OnDemand, false, "odp, prefetch"),
        (&no_huge, OnDemand, true, "odp-huge refused, pin"),
        (&neither, OnDemand, true, "odp-huge refused, pin refused, odp, prefetch"),
        (&no_prefetch, OnDemand, true, "odp-huge, prefetch refused, release, pin"),
        (&no_prefetch, OnDemand, false, "odp, prefetch refused, release, pin"),
        ("", OnDemand, true, "pin"),
    ];
    for (script, policy, huge, expected) in cases {
        let Some((device, domain)) = StandIn::new(script) else { return };
        let memory = if huge { hugetlb(4 * MIB, PageSize::HUGE_2M) } else { Some(plain(4 * MIB)) };
        let Some(memory) = memory else { return };
        let _peer = device.connected(&domain);
        let region = domain.with_policy(policy).register(memory, Access::all_remote()).unwrap();
        assert_eq!(device.calls().join(", "), expected, "{script:?} under {policy}");
        assert!(device.peer_reaches(region.remote(0), 4 * MIB), "{script:?} under {policy}");
    }
}

#[test]
fn a_region_says_what_it_got_and_why() {
    let Some((_device, domain)) = StandIn::new("odp memlock=65536") else { return };
    let Some(memory) = hugetlb(8 * MIB, PageSize::HUGE_2M) else { return };
    let report = domain.register(memory, Access::LOCAL_WRITE).unwrap().report();
    assert_eq!(report.access, Access::LOCAL_WRITE | Access::ON_DEMAND | Access::HUGETLB);
    assert_eq!((report.page_size, report.entries), (PageSize::HUGE_2M, 4));
    assert_eq!(report.registration.strategy, Strategy::OnDemandHuge);
    let Reason::Fallback(refusals) = &report.registration.reason else { panic!("{report}") };
    assert_eq!((refusals[0].strategy, refusals[0].errno), (Strategy::Pinned, ENOMEM));
    assert!(report.to_string().contains("\"pinned\" was refused"), "{report}");
}

#[test]
fn memory_that_is_only_partly_hugetlb_never_gets_the_flag() {
    let Some((device, domain)) = StandIn::new("odp") else { return };
    let Some(huge) = hugetlb(4 * MIB, PageSize::HUGE_2M) else { return };
    let mixed = crate::stand_in::with_plain_second_half(&huge);
    let domain = domain.with_policy(Policy::OnDemand);
    let _chosen = domain.register(mixed.clone(), Access::all_remote()).unwrap();
    let asked = domain.register(mixed, Access::ON_DEMAND | Access::HUGETLB).unwrap();
    assert_eq!(device.calls(), ["odp", "prefetch", "odp"]);
    assert_eq!(asked.access(), Access::ON_DEMAND);
}

#[test]
fn a_block_over_4_gib_is_prefetched_to_its_last_byte() {
    let Some((device, domain)) = StandIn::new("odp") else { return };
    let len = (4 << 30) + 2 * MIB;
    // Read-only access takes no memory: every page is the zero page.
    let memory =
        Memory::allocate(len, Pages::Transparent).or_else(|_| Memory::allocate(len, Pages::Plain));
    let _peer = device.connected(&domain);
    let region = domain
        .with_policy(Policy::OnDemand)
        .register(memory.unwrap(), Access::REMOTE_READ)
        .unwrap();
    assert_eq!(region.registration().strategy, Strategy::OnDemand);
    assert!(device.peer_reaches(region.remote(len - 1), 1));
}

#[test]
fn paging_that_the_caller_asked_for_is_prefetched_only_on_request() {
    let Some((device, domain)) = StandIn::new("odp") else { return };
    let _peer = device.connected(&domain);
    let region = domain.register(plain(MIB), Access::all_remote() | Access::ON_DEMAND).unwrap();
    assert!(!device.peer_reaches(region.remote(0), MIB));
    domain.prefetch(region.whole(), Intent::Write).unwrap();
    assert!(device.peer_reaches(region.remote(0), MIB));
    assert!(domain.prefetch(region.slice(0..MIB + 1), Intent::Write).is_err());
}

#[test]
fn part_of_a_huge_page_registers_after_fork_init_and_shows_no_more_than_was_asked() {
    let Some((device, domain)) = StandIn::alone("") else { return };
    let Some(page) = hugetlb(2 * MIB, PageSize::HUGE_2M) else { return };
    pageferry_verbs::tuned::fork_init(pageferry_abi::LibVerbs::get().unwrap()).unwrap();
    let peer = device.connected(&domain);
    let middle = Memory::slice(&page, MIB / 2, MIB).unwrap();
    let region = domain.register(middle, Access::all_remote()).unwrap();
    assert!(device.peer_reaches(region.remote(0), MIB));
    assert!(!device.peer_reaches(region.remote(0), MIB + 1));
    assert_eq!(device.calls(), ["pin", "pin"]);
    drop((peer, region));
    let released = ["unmark 1048576", "unmark 2097152", "release later", "release later"];
    assert_eq!(device.finish_releases(), released);
}

#[test]
fn a_region_over_the_largest_is_refused_and_never_cut_short() {
    let Some((device, domain)) = StandIn::new("largest=2147483648") else { return };
    let said = message(domain.register(plain(3 << 30), Access::all_remote()));
    assert!(said.contains("3 GiB") && said.contains("largest is 2 GiB"), "{said}");
    assert!(device.calls().is_empty());
}

#[test]
fn when_all_is_refused_every_attempt_is_named_and_nothing_is_kept() {
    let Some((device, domain)) = StandIn::new(&format!("odp pin={EOPNOTSUPP} prefetch={EFAULT}"))
    else {
        return;
    };
    let memory = plain(MIB);
    let error = domain.register(memory.clone(), Access::all_remote()).err().unwrap();
    assert_eq!(error.errno(), EOPNOTSUPP);
    let said = error.to_string();
    assert!(
        said.contains("1 MiB") && said.contains("was not prefetched") && said.contains("DAX"),
        "{said}"
    );
    assert_eq!(
        device.finish_releases(),
        ["pin refused", "odp", "prefetch refused", "release later"]
    );
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[test]
fn an_empty_pool_is_named() {
    let Some((_device, domain)) = StandIn::new(&format!("pin={EFAULT}")) else { return };
    let Some(more_than_any_pool) = hugetlb(1 << 40, PageSize::HUGE_2M) else { return };
    let said = message(domain.register(more_than_any_pool, Access::LOCAL_WRITE));
    assert!(said.contains("524288 huge pages of 2 MiB") && said.contains("nr_hugepages"), "{said}");
}

#[test]
fn a_scatter_list_is_taken_only_if_its_addresses_are_consecutive() {
    let Some((_device, domain)) = StandIn::new("") else { return };
    let memory = plain(3 * MIB);
    let join = |offsets: [usize; 2]| {
        let parts = offsets.map(|offset| Part { memory: memory.clone(), offset, len: MIB });
        domain.register(Memory::scatter(&parts, PageSize::base(), 0).unwrap(), Access::all_remote())
    };
    assert_eq!(join([0, MIB]).unwrap().memory().len(), 2 * MIB);
    assert!(matches!(
        join([0, 2 * MIB]),
        Err(Error::Register(RegisterError::Scattered { runs: 2 }))
    ));
}

#[test]
fn a_missing_or_dead_device_is_named_and_auto_goes_on_without_it() {
    let Some((_device, _domain)) = StandIn::new("down") else { return };
    let said = |name| Device::nic(name).err().unwrap().to_string();
    assert!(said(Some("mlx5_0")).contains("\"mlx5_0\"; this host has standin0"));
    assert!(said(None).contains("down on standin0"));
    assert!(!Device::nics().unwrap()[0].attributes().active);
    assert_eq!(Device::auto(SoftConfig::default()).attributes().transport, Transport::Soft);
}
