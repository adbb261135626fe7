//! Revoke now, unpin later. "later" in the log marks a call from the background.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pageferry_abi::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_SQE};
use pageferry_verbs::memory::{Memory, Pages};
use pageferry_verbs::{Access, Domain, QueuePairConfig, Region};

use crate::MIB;
use crate::stand_in::{StandIn, config, open_gate};

fn region(domain: &Domain) -> Region {
    domain.allocate_on(MIB, Pages::Plain, Access::all_remote()).unwrap()
}

/// Runs `action` while releases hang, and lets them go once it has had time to overtake them.
fn race_releases<T>(action: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(50));
            open_gate();
        });
        action()
    })
}

#[test]
fn after_the_connection_has_ended_nothing_waits_for_the_unpinning() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let (queue_pair, region) = (device.connected(&domain), region(&domain));
    let (target, memory) = (region.remote(0), Arc::downgrade(region.memory()));
    assert!(device.peer_reaches(target, 1));
    device.set_state(&queue_pair, IBV_QPS_ERR);

    device.hold_releases();
    drop(region);
    assert!(!device.peer_reaches(target, 1));
    drop((queue_pair, domain));
    assert!(device.calls().is_empty());
    assert!(memory.upgrade().is_some(), "the memory must outlive the registration");
    assert_eq!(device.finish_releases(), ["release later", "dealloc later", "close later"]);
    assert!(memory.upgrade().is_none());
}

#[test]
fn one_queue_pair_that_is_not_in_the_error_state_makes_the_release_immediate() {
    for state in [IBV_QPS_INIT, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_SQE] {
        let Some((device, domain)) = StandIn::new("") else { return };
        let region = region(&domain);
        let queue_pairs = [IBV_QPS_ERR, state, IBV_QPS_ERR].map(|state| {
            let queue_pair = device.connected(&domain);
            device.set_state(&queue_pair, state);
            queue_pair
        });
        let target = region.remote(0);
        drop(region);
        assert!(!device.peer_reaches(target, 1));
        assert_eq!(device.calls(), ["release"], "in state {state}");
        drop(queue_pairs);
    }
}

#[test]
fn an_iwarp_connection_that_is_closing_is_brought_to_the_error_state_first() {
    let Some((device, domain)) = StandIn::new("iwarp") else { return };
    let (region, queue_pair) = (region(&domain), device.connected(&domain));
    device.set_state(&queue_pair, IBV_QPS_SQD);
    drop(region);
    assert_eq!(device.finish_releases(), ["to error", "release later"]);
}

#[test]
fn only_queue_pairs_that_can_reach_the_domain_count() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let (first, second, other) =
        (region(&domain), region(&domain), domain.device().domain().unwrap());
    let _unrelated = device.connected(&other);
    drop(first);
    assert_eq!(device.finish_releases(), ["release later"]);

    let shared_receives = Some(domain.shared_receive_queue(4, 1).unwrap());
    let _draws_on_it =
        other.queue_pair(QueuePairConfig { shared_receives, ..config(&other) }).unwrap();
    device.calls();
    drop(second);
    assert_eq!(device.calls(), ["release"]);
}

#[test]
fn a_new_queue_pair_waits_for_pending_releases() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let region = region(&domain);
    device.hold_releases();
    drop(region);
    let _new = race_releases(|| domain.queue_pair(config(&domain)).unwrap());
    assert_eq!(device.calls(), ["release later", "create", "to init"]);
}

#[test]
fn a_queue_pair_that_is_revived_waits_too_and_counts_again() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let (first, second, queue_pair) = (region(&domain), region(&domain), device.connected(&domain));
    queue_pair.fail().unwrap();
    device.hold_releases();
    drop(first);
    race_releases(|| queue_pair.reset().unwrap());
    drop(second);
    assert_eq!(device.calls(), ["release later", "to reset", "to init", "release"]);
}

#[test]
fn ending_a_queue_pair_again_does_not_wait() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let (region, queue_pair) = (region(&domain), device.connected(&domain));
    device.set_state(&queue_pair, IBV_QPS_ERR);
    device.hold_releases();
    drop(region);
    queue_pair.fail().unwrap();
    assert_eq!(device.finish_releases(), ["to error", "release later"]);
}

#[test]
fn a_registration_that_lacks_locked_memory_waits_for_it() {
    let Some((device, domain)) = StandIn::new("odp memlock=1048576") else { return };
    let first = region(&domain);
    let memory = first.memory().clone();
    device.hold_releases();
    drop(first);
    assert_eq!(Arc::strong_count(&memory), 1, "the program's memory is its own again at once");
    let _second = race_releases(|| domain.register(memory, Access::all_remote()).unwrap());
    assert_eq!(device.calls().last().unwrap(), "pin");
}

#[test]
fn a_small_region_is_deferred_only_once_the_program_has_ended_its_connections() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let last_call = || {
        drop(domain.allocate(4096, Access::LOCAL_WRITE).unwrap());
        device.finish_releases().pop().unwrap()
    };
    assert_eq!(last_call(), "release");
    let queue_pair = device.connected(&domain);
    assert_eq!(last_call(), "release");
    queue_pair.fail().unwrap();
    assert_eq!(last_call(), "release later");
}

#[test]
fn a_region_that_the_device_keeps_stays_mapped_and_out_of_reach() {
    let Some((device, domain)) = StandIn::alone(&format!("release={}", libc::EBUSY)) else {
        return;
    };
    let (region, queue_pair) = (region(&domain), device.connected(&domain));
    let memory = Arc::downgrade(region.memory());
    queue_pair.fail().unwrap();
    drop(region);
    assert_eq!(device.finish_releases(), ["to error", "release refused later"]);
    assert!(memory.upgrade().is_some());
    assert!(queue_pair.reset().is_err() && domain.queue_pair(config(&domain)).is_err());
    let other = domain.device().domain().unwrap();
    assert!(queue_pair.fail().is_ok() && other.queue_pair(config(&other)).is_ok());
}

#[test]
fn a_long_release_stays_out_of_the_handover_unless_its_memory_is_wanted() {
    let Some((device, domain)) = StandIn::new("") else { return };
    let long = || domain.allocate_on(64 * MIB, Pages::Plain, Access::REMOTE_READ).unwrap();
    let is_released_within = |tenths_of_a_second| {
        (0..tenths_of_a_second).any(|_| {
            thread::sleep(Duration::from_millis(100));
            device.calls().contains(&"release later".into())
        })
    };
    // Left alone, it starts after 2 to 10 s.
    let guest_ram = long().memory().clone();
    assert!(!is_released_within(2));
    let _small = domain.register(Memory::slice(&guest_ram, 0, 4096).unwrap(), Access::empty());
    assert!(is_released_within(15), "a registration hurries it");
    drop(long());
    assert!(is_released_within(15), "so does giving the memory up");

    drop(domain.register(guest_ram.clone(), Access::REMOTE_READ).unwrap());
    assert!(is_released_within(600), "nobody has to ask for it");
}

#[test]
fn releases_go_on_after_an_owner_of_memory_has_panicked() {
    struct Panics;
    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("as this test wants");
        }
    }
    let Some((device, domain)) = StandIn::new("") else { return };
    let mapped = Memory::allocate(MIB, Pages::Plain).unwrap();
    // SAFETY: the owner keeps the range mapped.
    let memory = unsafe { Memory::foreign(mapped.range().unwrap(), Box::new((mapped, Panics))) };
    let second = region(&domain);
    drop((domain.register(memory.unwrap(), Access::all_remote()).unwrap(), second));
    assert_eq!(device.finish_releases()[2..], ["release later", "release later"]);
}

#[test]
fn on_mlx5_polling_cannot_copy_into_a_released_region() {
    let Some((device, domain)) = StandIn::new("mlx5") else { return };
    let (region, _queue_pair) = (region(&domain), domain.queue_pair(config(&domain)).unwrap());
    drop(region);
    assert_eq!(device.calls(), ["pin", "create", "no data in completions", "to init", "release"]);
}
