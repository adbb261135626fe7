//! What a real VMM needs: deadlines, paused guests, unplugged memory and figures.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use pageferry_migrate::verbs::{Device, SoftConfig};
use pageferry_migrate::vm_memory::{Bytes, GuestAddress, GuestRegionMmap};
use pageferry_migrate::{
    BitmapTracker, BlackoutSplit, Deadline, DestinationVm, DirtyPages, DirtyTracker, Error,
    GuestRange, Handover, HookResult, Ram, SourceVm, Vm,
};

use crate::fixture::{
    GuestMemory, HIGH, Hosts, MIB, Puppet, assert_same, empty_memory, filled_memory, handed_over,
};
use crate::relay::Relay;

/// A VMM that is its own tracker, and has no throttle.
struct Vmm {
    memory: GuestMemory,
    log: BitmapTracker,
    hooks: Puppet,
    is_paused: bool,
    unplugged: Vec<GuestRange>,
    /// Runs at the end of each round.
    meddle: fn(&mut GuestMemory),
}

impl Vmm {
    fn new(memory: GuestMemory) -> Self {
        let (log, hooks) = (BitmapTracker::new(&memory), Puppet::new());
        Self { memory, log, hooks, is_paused: false, unplugged: Vec::new(), meddle: |_| {} }
    }

    /// Its guest rewrites 8 MiB in every round.
    fn restless() -> Self {
        let meddle = |memory: &mut GuestMemory| {
            memory.write_slice(&vec![fastrand::u8(1..); 8 * MIB], GuestAddress(0)).unwrap();
        };
        Self { meddle, ..Self::new(filled_memory(1)) }
    }
}

impl DirtyTracker for Vmm {
    fn start(&mut self) -> io::Result<()> {
        self.log.start()
    }
    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        (self.meddle)(&mut self.memory);
        self.log.collect(dirty)
    }
    fn stop(&mut self) {}
}

impl SourceVm for Vmm {
    fn ram(&self) -> HookResult<Ram> {
        Ok(Ram::new(&self.memory)?)
    }
    fn tracker(&mut self) -> &mut dyn DirtyTracker {
        self
    }
    fn pause(&mut self) -> HookResult {
        self.hooks.pause()
    }
    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.hooks.save()
    }
    fn resume(&mut self) -> HookResult {
        self.hooks.resume()
    }
    fn is_paused(&self) -> bool {
        self.is_paused
    }
    fn unplugged(&self) -> Vec<GuestRange> {
        self.unplugged.clone()
    }
}

impl DestinationVm for Vmm {
    fn ram(&self) -> HookResult<Ram> {
        Ok(Ram::new(&self.memory)?)
    }
    fn load(&mut self, state: &[u8]) -> HookResult {
        self.hooks.load(state)
    }
    fn resume(&mut self) -> HookResult {
        self.hooks.resume()
    }
}

fn hosts_behind_relay(bytes_per_second: u32) -> (Hosts, Relay) {
    let config = SoftConfig { stall_timeout: Duration::from_secs(2), ..SoftConfig::default() };
    let mut hosts = Hosts::on(&Device::soft(config), Ipv4Addr::LOCALHOST.into());
    let relay = Relay::to(hosts.address, bytes_per_second);
    hosts.address = relay.address;
    (hosts, relay)
}

#[test]
fn the_manual_shows_the_first_example_as_it_is() {
    let manual = include_str!("../../../../docs/engine.md");
    assert!(manual.contains(include_str!("../../examples/first.rs")));
}

#[test]
fn a_region_added_in_round_one_keeps_the_guest_here_whatever_the_tracker() {
    let (mut from, mut to) = (Vmm::new(filled_memory(1)), Vmm::new(empty_memory()));
    from.meddle = |memory| {
        let region = GuestRegionMmap::from_range(GuestAddress(2 * HIGH), MIB, None).unwrap();
        *memory = memory.insert_region(region.into()).unwrap_or_else(|_| memory.clone());
    };
    let (here, there) = Hosts::new().hand_over(&mut from, &mut to);
    assert!(matches!(here.unwrap_err().cause, Error::OtherMemory { address: 0x2_0000_0000, .. }));
    assert!(there.is_err() && to.hooks.calls.is_empty());
    assert_eq!(from.hooks.calls, ["pause", "save", "resume"]);
}

#[test]
fn a_deadline_cancels_in_the_middle_of_a_round_and_leaves_figures() {
    let (mut hosts, _relay) = hosts_behind_relay(2_000_000);
    hosts.source.deadline = Some(Deadline::Cancel(Duration::from_secs(1)));
    let (mut from, mut to) = (Vmm::new(filled_memory(1)), Vmm::new(empty_memory()));
    let (here, there) = hosts.hand_over(&mut from, &mut to);
    let stayed = here.unwrap_err();
    assert!(matches!(stayed.cause, Error::Deadline(_)) && there.is_err(), "{stayed}");
    assert!(stayed.report.rounds <= 1 && stayed.report.traffic.wire_bytes > 0);
    assert!(stayed.report.to_string().ends_with("never paused") && from.hooks.calls.is_empty());
}

#[test]
fn a_deadline_that_passes_while_the_guest_is_paused_cancels_nothing() {
    let (mut hosts, time) = (Hosts::new(), Duration::from_secs(2));
    hosts.source.deadline = Some(Deadline::Cancel(time));
    let (mut from, mut to) = (Vmm::new(empty_memory()), Vmm::new(empty_memory()));
    from.hooks = slow_in("save", time);
    handed_over(hosts.hand_over(&mut from, &mut to));
}

#[test]
fn a_deadline_moves_a_guest_that_never_fits() {
    let (mut hosts, time) = (Hosts::new(), Duration::from_millis(300));
    hosts.source.max_downtime = Duration::ZERO;
    hosts.source.deadline = Some(Deadline::SwitchOver(time));
    // Longer than the round trip that was measured, on a host of any speed.
    let (began, setup) = (std::time::Instant::now(), std::sync::OnceLock::new());
    hosts.source.on_progress = Some(Arc::new(move |progress| {
        if progress.sent_bytes == 0 {
            sleep(*setup.get_or_init(|| began.elapsed()));
        }
    }));
    let (mut from, mut to) = (Vmm::restless(), Vmm::new(empty_memory()));
    let (report, _) = handed_over(hosts.hand_over(&mut from, &mut to));
    assert!(report.forced && report.total >= time, "{report}");
    assert_eq!((report.blackout_bytes, report.throttle_percent), (8 << 20, 0));
    assert_same(&from.memory, &to.memory);
}

#[test]
fn a_paused_guest_is_neither_paused_nor_resumed_whether_it_moves_or_stays() {
    let (mut from, mut to) = (Vmm::new(filled_memory(1)), Vmm::new(empty_memory()));
    (from.is_paused, to.hooks) = (true, Puppet::failing_in("load"));
    assert!(matches!(Hosts::new().hand_over(&mut from, &mut to), (Err(_), Err(_))));
    to.hooks = Puppet::new();
    let (_, arrival) = handed_over(Hosts::new().hand_over(&mut from, &mut to));
    assert!(arrival.paused);
    assert_eq!((from.hooks.calls, to.hooks.calls), (vec!["save", "save"], vec!["load"]));
    assert_same(&from.memory, &to.memory);
}

#[test]
fn unplugged_memory_arrives_as_zeros_but_for_what_is_plugged_and_written_meanwhile() {
    let (mut from, mut to) = (Vmm::new(empty_memory()), Vmm::new(filled_memory(2)));
    from.memory.write_slice(&vec![1; 12 * MIB], GuestAddress(HIGH)).unwrap();
    from.unplugged = vec![GuestRange { start: GuestAddress(HIGH + (2 << 20)), len: 8 * MIB }];
    from.meddle =
        |memory| memory.write_slice(&vec![2; MIB], GuestAddress(HIGH + (4 << 20))).unwrap();
    handed_over(Hosts::new().hand_over(&mut from, &mut to));
    let expected = empty_memory();
    for (mebibyte, byte) in [(0, 1), (1, 1), (4, 2), (10, 1), (11, 1)] {
        expected.write_slice(&vec![byte; MIB], GuestAddress(HIGH + (mebibyte << 20))).unwrap();
    }
    assert_same(&expected, &to.memory);
}

#[test]
fn doubt_is_no_error_on_either_host() {
    for hook in ["load", "resume"] {
        let (hosts, relay) = hosts_behind_relay(u32::MAX);
        let (mut from, mut to) = (Vmm::new(empty_memory()), Vmm::new(empty_memory()));
        to.hooks = Puppet::scripted(move |called| {
            if called == hook {
                relay.fall_silent();
            }
            Ok(())
        });
        match (hook, hosts.hand_over(&mut from, &mut to)) {
            ("load", (Err(_), Ok(Handover::InDoubt(..)))) => {}
            ("resume", (Ok(Handover::InDoubt(_, report)), Ok(Handover::Moved(_)))) => {
                assert!(report.rounds > 0 && from.hooks.calls == ["pause", "save"]);
            }
            other => panic!("{other:?}"),
        }
    }
}

fn slow_in(hook: &'static str, time: Duration) -> Puppet {
    Puppet::scripted(move |called| {
        sleep(if called == hook { time } else { Duration::ZERO });
        Ok(())
    })
}

#[test]
fn a_slow_hook_shows_in_its_own_part_of_the_blackout() {
    let time = Duration::from_millis(300);
    for hook in ["pause", "save", "load", "resume"] {
        let (mut from, mut to) = (Vmm::new(empty_memory()), Vmm::new(empty_memory()));
        (from.hooks, to.hooks) = (slow_in(hook, time), slow_in(hook, time));
        let (report, _) = handed_over(Hosts::new().hand_over(&mut from, &mut to));
        let BlackoutSplit { pause, save, memory, load, resume, .. } = report.split;
        let parts =
            [(pause, "pause"), (save, "save"), (memory, ""), (load, "load"), (resume, "resume")];
        assert_eq!(parts.iter().max().unwrap().1, hook, "{report}");
        assert_eq!(report.blackout, parts.iter().map(|part| part.0).sum());
    }
}

#[test]
fn each_round_ends_with_rates_that_the_link_bears_out() {
    const LINK_RATE: u32 = 40_000_000;
    let (mut hosts, _relay) = hosts_behind_relay(LINK_RATE);
    let rounds = Arc::new(Mutex::new(Vec::new()));
    let seen = rounds.clone();
    hosts.source.on_progress = Some(Arc::new(move |progress| {
        seen.lock().unwrap().extend(progress.round_is_over.then_some(progress));
    }));
    let (mut from, mut to) = (Vmm::new(empty_memory()), Vmm::new(empty_memory()));
    from.meddle = |memory| {
        let mut noise = vec![0; 4 * MIB];
        fastrand::fill(&mut noise);
        memory.write_slice(&noise, GuestAddress(0)).unwrap();
    };
    let (report, _) = handed_over(hosts.hand_over(&mut from, &mut to));
    let rounds = rounds.lock().unwrap();
    assert!(rounds.iter().map(|progress| progress.round).eq(1..=report.rounds));
    let last = rounds.last().unwrap();
    assert_eq!(last.bytes_per_second, last.dirty_bytes_per_second);
    let least = last.round_bytes * 1000 / u64::try_from(report.total.as_millis() + 1).unwrap();
    assert!((least..2 * u64::from(LINK_RATE)).contains(&last.bytes_per_second), "{last:?}");
}
