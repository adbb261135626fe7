//! Refusals, failing hooks and cancelling: the guest stays, and both hosts know why.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use pageferry_migrate::verbs::chunked::{Channel, ChunkError};
use pageferry_migrate::vm_memory::GuestAddress;
use pageferry_migrate::{BitmapTracker, Error, Failure, Pinning, Ram};

use crate::fixture::{
    GuestMemory, HIGH, Hosts, MIB, Puppet, REGION, assert_same, empty_memory, filled_memory, moved,
    site, stayed,
};

fn attempt(hosts: &Hosts, leaving: &mut Puppet, arriving: &mut Puppet) -> [String; 2] {
    stayed(hosts.migrate((&empty_memory(), leaving), (&empty_memory(), arriving)))
}

#[test]
fn the_hooks_run_in_order_and_a_large_state_arrives_whole() {
    let (mut leaving, mut arriving) = (Puppet::new(), Puppet::new());
    leaving.state = (0..=250).cycle().take(3 * MIB + 1).collect();
    moved(Hosts::new().migrate((&empty_memory(), &mut leaving), (&empty_memory(), &mut arriving)));
    assert!(arriving.state == leaving.state);
    assert_eq!((leaving.calls, arriving.calls), (vec!["pause", "save"], vec!["load", "resume"]));
}

#[test]
fn another_layout_is_refused_before_memory_moves() {
    let smaller = [(GuestAddress(0), REGION), (GuestAddress(HIGH), MIB)];
    let [to, untouched] = [0, 1].map(|_| GuestMemory::from_ranges(&smaller).unwrap());
    let mut leaving = Puppet::new();
    let outcomes =
        Hosts::new().migrate((&filled_memory(1), &mut leaving), (&to, &mut Puppet::new()));
    let [here, there] = stayed(outcomes);
    assert!(
        there.starts_with("memory region 1 is 16777216 bytes at 0x100000000 at the source but")
    );
    assert_eq!(here, format!("the other host gave up: {there}"));
    assert!(leaving.calls.is_empty());
    assert_same(&to, &untouched);
}

#[test]
fn another_version_is_refused_in_words_that_both_get() {
    let hosts = Hosts::new();
    thread::scope(|scope| {
        let refusal = scope.spawn(|| hosts.destination.accept(&hosts.listener).err().unwrap());
        let mut newer = Channel::connect(&site().0, hosts.address).unwrap();
        newer.send(&[0, 9, 0, 0, 0]).unwrap();
        let Err(ChunkError::Aborted(heard)) = newer.receive() else { panic!("no refusal") };
        drop(newer);
        assert!(heard.contains("versions 9 and 1"), "{heard}");
        assert_eq!(refusal.join().unwrap().cause().to_string(), heard);
    });
}

#[test]
fn a_destination_sees_the_description_and_may_refuse() {
    let (mut hosts, memory) = (Hosts::new(), empty_memory());
    hosts.source.description = b"64 processors".to_vec();
    let ram = Ram::new(&memory).unwrap();
    let failure = thread::scope(|scope| {
        scope.spawn(|| {
            let incoming = hosts.destination.accept(&hosts.listener).unwrap();
            assert_eq!(
                (incoming.description(), incoming.layout()),
                (&b"64 processors"[..], ram.layout())
            );
            incoming.refuse("too many")
        });
        hosts.source.send(hosts.address, &ram, &mut BitmapTracker::new(&memory), &mut Puppet::new())
    });
    assert!(matches!(failure, Err(Failure::Stayed(Error::Peer(why))) if why == "too many"));
}

#[test]
fn pinning_all_beyond_the_peers_budget_is_refused_on_both_hosts() {
    let mut hosts = Hosts::new();
    (hosts.source.pinning, hosts.destination.pinning) = (Pinning::All, Pinning::Within(8 << 20));
    for cause in attempt(&hosts, &mut Puppet::new(), &mut Puppet::new()) {
        assert!(cause.contains("allows only 8388608"), "{cause}");
    }
}

#[test]
fn any_hook_that_fails_leaves_the_guest_running_on_the_source() {
    for (at_source, at_destination) in [("pause", ""), ("save", ""), ("", "load"), ("", "resume")] {
        let (mut leaving, mut arriving) =
            (Puppet::failing_in(at_source), Puppet::failing_in(at_destination));
        for cause in attempt(&Hosts::new(), &mut leaving, &mut arriving) {
            assert!(cause.contains(&format!("cannot {at_source}{at_destination} ")), "{cause}");
            assert!(cause.ends_with("no luck"), "{cause}");
        }
        assert_eq!(leaving.calls.last(), Some(&"resume"));
    }
}

#[test]
fn a_source_that_cannot_resume_says_so() {
    let (mut leaving, mut arriving) = (Puppet::failing_in("resume"), Puppet::failing_in("load"));
    let [cause, _] = attempt(&Hosts::new(), &mut leaving, &mut arriving);
    assert!(cause.contains("cannot load") && cause.contains("still paused"), "{cause}");
}

/// With the default timeout, whose heartbeats use up the source's credits.
#[test]
fn after_a_load_that_takes_too_long_both_know_that_the_guest_stayed() {
    let (resumed, has_resumed) = mpsc::channel();
    let mut leaving = Puppet::scripted(move |hook| Ok(resumed.send(hook)?));
    let mut arriving = Puppet::scripted(move |_| {
        has_resumed.iter().find(|&hook| hook == "resume").ok_or("never")?;
        thread::sleep(Duration::from_secs(2));
        Ok(())
    });
    for cause in attempt(&Hosts::new(), &mut leaving, &mut arriving) {
        assert!(cause.contains("silent"), "{cause}");
    }
    assert_eq!(arriving.calls, ["load"]);
}

#[test]
fn a_resume_that_takes_longer_than_the_timeout_leaves_no_doubt() {
    let mut hosts = Hosts::new();
    hosts.source.stall_timeout = Duration::from_secs(2);
    let mut arriving = Puppet::scripted(|hook| {
        thread::sleep(Duration::from_secs(if hook == "resume" { 3 } else { 0 }));
        Ok(())
    });
    moved(hosts.migrate((&empty_memory(), &mut Puppet::new()), (&empty_memory(), &mut arriving)));
}

#[test]
fn a_state_and_a_description_arrive_below_64_mib_and_are_named_beyond() {
    let (mut hosts, mut leaving, mut arriving) = (Hosts::new(), Puppet::new(), Puppet::new());
    (hosts.source.description, leaving.state) = (vec![1; 64 * MIB - 1], vec![2; 64 * MIB - 1]);
    moved(hosts.migrate((&empty_memory(), &mut leaving), (&empty_memory(), &mut arriving)));
    assert!(arriving.state == leaving.state);
    leaving.state.push(2);
    for (description_len, what) in [(0, "the saved state"), (64 * MIB, "the description")] {
        hosts.source.description.resize(description_len, 1);
        for cause in attempt(&hosts, &mut leaving, &mut arriving) {
            assert!(cause.contains(&format!("{what} has 67108864 bytes")), "{cause}");
        }
    }
}

#[test]
fn either_end_can_cancel_the_copy() {
    for at_source in [true, false] {
        let mut hosts = Hosts::new();
        hosts.destination.cancel = Default::default();
        let cancel = if at_source { &hosts.source } else { &hosts.destination }.cancel.clone();
        hosts.source.on_progress = Some(Arc::new(move |_| cancel.cancel()));
        let mut arriving = Puppet::new();
        let causes = stayed(
            hosts
                .migrate((&filled_memory(1), &mut Puppet::new()), (&empty_memory(), &mut arriving)),
        );
        assert!(causes.iter().all(|cause| cause.ends_with("cancelled")), "{causes:?}");
        assert!(arriving.calls.is_empty());
    }
}

#[test]
fn cancelling_after_the_commit_changes_nothing() {
    let hosts = Hosts::new();
    let cancel = hosts.source.cancel.clone();
    let mut arriving = Puppet::scripted(move |hook| {
        if hook == "resume" {
            cancel.cancel();
            thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    });
    moved(hosts.migrate((&empty_memory(), &mut Puppet::new()), (&empty_memory(), &mut arriving)));
}

#[test]
fn waiting_for_a_source_can_be_cancelled() {
    let hosts = Hosts::new();
    hosts.destination.cancel.cancel();
    let failure = hosts.destination.accept(&hosts.listener).err();
    assert!(matches!(failure, Some(Failure::Stayed(Error::Cancelled))));
}
