//! Slow, silent and broken links. The relay speaks TCP, so these always use the soft device.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pageferry_migrate::verbs::{Device, SoftConfig};
use pageferry_migrate::vm_memory::{Bytes, GuestAddress};
use pageferry_migrate::{BitmapTracker, Cancel, DirtyPages, DirtyTracker, Failure};

use crate::fixture::{
    Hosts, MIB, Puppet, REGION, assert_same, empty_memory, filled_memory, moved, stayed,
};
use crate::relay::Relay;

const TIMEOUT: Duration = Duration::from_secs(3);

fn hosts_behind_relay(bytes_per_second: u32) -> (Hosts, Relay) {
    let device = Device::soft(SoftConfig { stall_timeout: TIMEOUT, ..SoftConfig::default() });
    let mut hosts = Hosts::on(&device, Ipv4Addr::LOCALHOST.into());
    let relay = Relay::to(hosts.address, bytes_per_second);
    hosts.address = relay.address;
    (hosts.source.stall_timeout, hosts.destination.stall_timeout) = (TIMEOUT, TIMEOUT);
    (hosts, relay)
}

fn silencing_in(hook: &'static str, relay: Relay) -> Puppet {
    Puppet::scripted(move |called| {
        if called == hook {
            relay.fall_silent();
        }
        Ok(())
    })
}

#[test]
fn a_copy_that_takes_longer_than_the_timeout_finishes() {
    let (hosts, _relay) = hosts_behind_relay(4_500_000);
    let (from, to) = (filled_memory(1), empty_memory());
    let report = moved(hosts.migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())));
    assert!(report.total > TIMEOUT, "the link is too fast for this test");
    assert_same(&from, &to);
}

#[test]
fn silence_in_precopy_leaves_the_guest_untouched() {
    let (mut hosts, relay) = hosts_behind_relay(u32::MAX);
    hosts.source.on_progress = Some(Arc::new(move |_| relay.fall_silent()));
    let (mut leaving, mut arriving) = (Puppet::new(), Puppet::new());
    stayed(hosts.migrate((&filled_memory(3), &mut leaving), (&empty_memory(), &mut arriving)));
    assert!(leaving.calls.is_empty() && arriving.calls.is_empty());
}

#[test]
fn silence_before_the_commit_resumes_the_source_alone() {
    let (hosts, relay) = hosts_behind_relay(u32::MAX);
    let (mut leaving, mut arriving) = (Puppet::new(), silencing_in("load", relay));
    let outcomes = hosts.migrate((&empty_memory(), &mut leaving), (&empty_memory(), &mut arriving));
    assert!(
        matches!(outcomes, (Err(Failure::Stayed(_)), Err(Failure::InDoubt(_)))),
        "{outcomes:?}"
    );
    assert_eq!((leaving.calls, arriving.calls), (vec!["pause", "save", "resume"], vec!["load"]));
}

#[test]
fn silence_after_the_commit_leaves_the_source_paused_and_in_doubt() {
    let (hosts, relay) = hosts_behind_relay(u32::MAX);
    let (mut leaving, mut arriving) = (Puppet::new(), silencing_in("resume", relay));
    let outcomes = hosts.migrate((&empty_memory(), &mut leaving), (&empty_memory(), &mut arriving));
    assert!(matches!(outcomes, (Err(Failure::InDoubt(_)), Ok(_))), "{outcomes:?}");
    assert_eq!((leaving.calls, arriving.calls), (vec!["pause", "save"], vec!["load", "resume"]));
}

#[test]
fn a_retry_has_the_pages_of_a_log_that_was_read_and_lost() {
    struct Cutting(BitmapTracker, Relay);
    impl DirtyTracker for Cutting {
        fn start(&mut self) -> io::Result<()> {
            self.0.start()
        }
        fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
            self.0.collect(dirty).inspect(|()| self.1.cut())
        }
        fn stop(&mut self) {}
    }

    let (hosts, relay) = hosts_behind_relay(u32::MAX);
    let (from, to) = (filled_memory(4), empty_memory());
    let (mut guest, mut tracker) =
        (Puppet::writing(&from, 8), Cutting(BitmapTracker::new(&from), relay));
    stayed(hosts.migrate_with(
        &mut tracker,
        (&from, &mut guest),
        (&empty_memory(), &mut Puppet::new()),
    ));
    assert!(guest.calls.last().is_none_or(|&last| last == "resume"));
    moved(Hosts::new().migrate_with(
        &mut tracker.0,
        (&from, &mut guest),
        (&to, &mut Puppet::new()),
    ));
    assert_same(&from, &to);
}

/// A destination that has the state may end in doubt, and its copy may then be all that is left.
#[test]
fn a_state_never_arrives_with_what_the_guest_wrote_after_it_was_resumed() {
    // The first fits into the sockets, and the second is still being read when the source gives up.
    for (len, arrives) in [(MIB / 8, true), (REGION, false)] {
        let (mut hosts, relay) = hosts_behind_relay(u32::MAX);
        hosts.source.cancel = Cancel::default();
        let (from, to) = (empty_memory(), empty_memory());
        from.write_slice(&vec![3; len], GuestAddress(0)).unwrap();
        let (guest, cancel) = (from.clone(), hosts.source.cancel.clone());
        let mut leaving = Puppet::scripted(move |hook| {
            let fill = if hook == "resume" { 2 } else { 1 };
            guest.write_slice(&vec![fill; len], GuestAddress(0))?;
            if hook == "save" {
                relay.stick_for(Duration::from_millis(900));
                let cancel = cancel.clone();
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(500));
                    cancel.cancel();
                });
            }
            Ok(())
        });
        let mut arriving = Puppet::new();
        let (departure, _) = hosts.migrate((&from, &mut leaving), (&to, &mut arriving));
        assert!(matches!(departure, Err(Failure::Stayed(_))), "{departure:?}");
        let mut copy = vec![0; len];
        to.read_slice(&mut copy, GuestAddress(0)).unwrap();
        assert!(!copy.contains(&2), "a byte of the resumed guest arrived, of {len}");
        assert_eq!(arriving.calls == ["load"], arrives);
    }
}
