//! `pageferry relay` with real nftables and QEMUs, in network namespaces of the tests' own.

mod check;
mod command;
mod hosts;
mod pause;

use std::ffi::OsString;

use pageferry_lab::{Qemu, Transfer};
use pageferry_qemu::interrupt::Interrupt;
use rustix::process::Signal;
use serde_json::json;

use self::hosts::{DESTINATION, DESTINATION_V6, Hosts, is_root};
use crate::support::*;

/// Stands in every MiB of a guest's memory.
const SECRET: &str = "a secret in the memory of the guest";

/// A running guest on the source, and a QEMU that waits for it. `wrapper` goes before both.
fn guests(hosts: &Hosts, wrapper: &[OsString]) -> (Qemu, Qemu) {
    let machine = machine();
    let from = source(&machine, &[&hosts.source.wrapper(), wrapper].concat());
    for mib in 2..machine.ram_size() / MIB {
        from.ram.write(mib * MIB + 2048, SECRET.as_bytes()).unwrap();
    }
    (from, destination(&machine, &[&hosts.destination.wrapper(), wrapper].concat()))
}

fn tcp(host: &str, capabilities: &[&'static str]) -> Transfer {
    Transfer::new(format!("tcp:{host}:49152"), capabilities)
}

/// Starts a migration that stays in its first pass until it is [hurried](hurry).
fn start_slowly(host: &str, capabilities: &[&'static str], from: &mut Qemu, to: &mut Qemu) {
    let mut transfer = tcp(host, capabilities);
    transfer.parameters = json!({"max-bandwidth": MIB, "max-postcopy-bandwidth": MIB});
    transfer.listen(to).unwrap();
    transfer.start(from).unwrap();
    wait_for_copying(from);
}

fn hurry(from: &mut Qemu) {
    let parameters = json!({"max-bandwidth": 1_u64 << 40, "max-postcopy-bandwidth": 1_u64 << 40});
    from.monitor.call("migrate-set-parameters", parameters).unwrap();
}

/// NAT then sees no packet of the source's. A counter takes those that leave for the migration port.
fn stop_tracking(hosts: &Hosts) {
    let untrack = "chain untrack { type filter hook output priority raw; notrack; }";
    let count =
        "chain leaving { type filter hook postrouting priority 0; tcp dport 49152 counter; }";
    hosts.source.shell(&format!("nft 'table inet t {{ {untrack}; {count}; }}'"));
}

fn assert_completes(from: &mut Qemu, to: &mut Qemu) {
    wait_for_status(from, "completed");
    wait_for_status(to, "completed");
    assert_same_ram(from, to);
    to.monitor.run("cont").unwrap();
    assert_runs(to);
}

#[test]
fn a_guest_that_was_running_moves_with_no_clear_text_to_the_peers_alone() {
    let cases: [(_, &[_], _, _); 4] = [
        (DESTINATION, &[], "all", false),
        (DESTINATION_V6, &["multifd"], "all", false),
        (DESTINATION_V6, &["return-path"], "10.9.0.0/16,fd00::/64", false),
        // Shows that the capture would find it.
        (DESTINATION, &[], "10.9.0.0/16,fd00::/64", true),
    ];
    for_all(cases, |(host, capabilities, peers, is_clear)| {
        let Some(hosts) = Hosts::new() else { return };
        let (mut from, mut to) = guests(&hosts, &[]);
        let (_relays, capture) = (hosts.relays(&["--peers", peers]), hosts.capture());
        migrate(&tcp(host, capabilities), &mut from, &mut to);
        assert_eq!(capture.shows(SECRET), is_clear);
    });
}

#[test]
fn the_soft_device_passes_unless_it_would_send_clear_text_past_a_key() {
    for_all([(true, true), (false, true), (false, false)], |(device_has_key, relay_has_key)| {
        let Some(hosts) = Hosts::new() else { return };
        let security =
            |has_key| if has_key { vec!["--key", &hosts.key] } else { vec!["--insecure"] };
        let (mut from, mut to) = guests(&hosts, &soft(&security(device_has_key)));
        let options = [security(relay_has_key), vec!["--device=soft"]].concat();
        let (_near, capture) = (hosts.relay(&hosts.source, &options), hosts.capture());
        // What passes needs no relay at the destination.
        let is_carried = relay_has_key && !device_has_key;
        let _far = is_carried.then(|| hosts.relay(&hosts.destination, &options));
        migrate(&Transfer::new(format!("rdma:{DESTINATION}:49215"), PIN_ALL), &mut from, &mut to);
        assert_eq!(capture.shows(SECRET), !relay_has_key);
    });
}

#[test]
fn without_a_working_relay_at_each_end_nothing_leaves() {
    for_all(["none there", "dead here", "wrong key", "untracked"], |case| {
        let Some(hosts) = Hosts::new() else { return };
        let (mut from, mut to) = guests(&hosts, &[]);
        let [mut near, mut far] = hosts.relays(&[]);
        let victim = if case == "dead here" { &mut near } else { &mut far };
        victim.signal(Signal::KILL);
        victim.exit_code();
        let other_key = keygen(hosts.folder.path(), "other");
        let _far =
            (case == "wrong key").then(|| hosts.relay(&hosts.destination, &["--key", &other_key]));
        if case == "untracked" {
            stop_tracking(&hosts);
        }
        let capture = hosts.capture();
        let outcome =
            tcp(DESTINATION, &[]).run(&mut from, &mut to, PATIENCE, &Interrupt::default());
        assert_says(outcome.unwrap_err(), "failed");
        assert_stayed(&mut from, &mut to);
        assert!(!capture.shows(SECRET));
        match case {
            "none there" => near.wait_for_line("run `pageferry setup relay` on that host"),
            "wrong key" => near.wait_for_line("wrong key"),
            _ => {}
        }
    });
}

#[test]
fn a_stream_that_nat_forgets_does_not_go_on_in_clear() {
    for_all([DESTINATION, DESTINATION_V6], |host| {
        let Some(hosts) = Hosts::new() else { return };
        let (mut from, mut to) = guests(&hosts, &[]);
        let _relays = hosts.relays(&[]);
        start_slowly(host, &[], &mut from, &mut to);
        stop_tracking(&hosts);
        wait_for_status(&mut from, "failed");
        assert_says(hosts.source.shell("nft list chain inet t leaving"), "packets 0 ");
        assert_runs(&mut from);
    });
}

#[test]
fn flushing_the_firewall_lets_nothing_out_in_clear() {
    for_all([true, false], |is_under_way| {
        let Some(hosts) = Hosts::new() else { return };
        let (mut from, mut to) = guests(&hosts, &[]);
        let ([near, _far], capture) = (hosts.relays(&[]), hosts.capture());
        let flush = || hosts.source.shell("nft flush ruleset");
        (!is_under_way).then(flush);
        start_slowly(DESTINATION, &[], &mut from, &mut to);
        is_under_way.then(flush);
        hurry(&mut from);
        assert_completes(&mut from, &mut to);
        assert!(!capture.shows(SECRET));

        drop(near);
        wait_until("its table has gone", || hosts.source.shell("nft list tables").is_empty());
    });
}

#[test]
fn a_guest_stays_when_either_relay_is_killed_or_frozen() {
    let cases = [0, 1].map(|victim| [(victim, Signal::KILL), (victim, Signal::STOP)]);
    for_all(cases.concat(), |(victim, signal)| {
        let Some(hosts) = Hosts::new() else { return };
        let (mut from, mut to) = guests(&hosts, &[]);
        let (mut relays, capture) = (hosts.relays(&["--stall-timeout=3s"]), hosts.capture());
        start_slowly(DESTINATION, &["return-path"], &mut from, &mut to);
        relays[victim].signal(signal);
        relays[1 - victim].wait_for_line("failed");
        assert_runs(&mut from);
        if signal == Signal::STOP {
            relays[victim].signal(Signal::CONT);
            relays[victim].wait_for_line("failed");
        }
        wait_for_status(&mut from, "failed");
        assert_stayed(&mut from, &mut to);
        assert!(!capture.shows(SECRET));
    });
}

#[test]
fn a_relay_that_slept_through_the_switchover_does_not_pass_on_its_end() {
    let Some(hosts) = Hosts::new() else { return };
    let (mut from, mut to) = guests(&hosts, &[]);
    // By its own timeout, the far one would not have slept for long.
    let mut near = hosts.relay(&hosts.source, &["--stall-timeout=3s"]);
    let mut far = hosts.relay(&hosts.destination, &["--stall-timeout=60s"]);
    start_slowly(DESTINATION, &["return-path", "pause-before-switchover"], &mut from, &mut to);
    hurry(&mut from);
    wait_for_status(&mut from, "pre-switchover");
    far.signal(Signal::STOP);
    from.monitor.call("migrate-continue", json!({"state": "pre-switchover"})).unwrap();
    near.wait_for_line("failed");
    wait_for_status(&mut from, "failed");
    far.signal(Signal::CONT);
    far.wait_for_line("failed");
    assert_says(far.log(), "this relay stood still");
    assert_stayed(&mut from, &mut to);
}

#[test]
fn postcopy_pauses_when_a_relay_is_lost_and_recovers_through_the_next() {
    let Some(hosts) = Hosts::new().filter(|_| !lacks("root, for userfaultfd", is_root())) else {
        return;
    };
    let (mut from, mut to) = guests(&hosts, &[]);
    let ([near, _far], capture) = (hosts.relays(&[]), hosts.capture());
    start_slowly(DESTINATION, &["postcopy-ram"], &mut from, &mut to);
    from.monitor.run("migrate-start-postcopy").unwrap();
    wait_until("the destination has the guest", || to.run_state().unwrap() == "paused");
    // QEMU 11 is first in `postcopy-device`, where a lost link only fails the migration.
    wait_for_status(&mut from, "postcopy-active");
    drop(near);
    wait_for_status(&mut from, "postcopy-paused");
    wait_for_status(&mut to, "postcopy-paused");

    let (_near, uri) = (hosts.relay(&hosts.source, &[]), format!("tcp:{DESTINATION}:49153"));
    to.monitor.call("migrate-recover", json!({"uri": uri})).unwrap();
    from.monitor.call("migrate", json!({"uri": uri, "resume": true})).unwrap();
    wait_for_status(&mut from, "postcopy-active");
    hurry(&mut from);
    assert_completes(&mut from, &mut to);
    assert!(!capture.shows(SECRET));
}

#[test]
fn sigterm_lets_a_migration_finish_and_leaves_the_rule() {
    let Some(hosts) = Hosts::new() else { return };
    let (mut from, mut to) = guests(&hosts, &[]);
    let mut relays = hosts.relays(&[]);
    start_slowly(DESTINATION, &[], &mut from, &mut to);
    for relay in &mut relays {
        relay.signal(Signal::TERM);
        relay.wait_for_line("stopping once");
    }
    hurry(&mut from);
    assert_completes(&mut from, &mut to);
    assert_eq!(relays.each_mut().map(|relay| relay.exit_code()), [Some(0); 2]);
    assert_says(relays[0].log(), "to 10.0.0.2:49152 on pageferry0: sent");
    assert_says(relays[1].log(), "from 10.0.0.1 to port 49152 on pageferry0");
    assert_says(hosts.source.shell("nft list table inet pageferry"), "redirect");
}

#[test]
fn no_thread_keeps_privilege_and_a_second_relay_changes_nothing() {
    let Some(hosts) = Hosts::new() else { return };
    let relay = hosts.relay(&hosts.source, &[]);
    let threads = Vec::from_iter(std::fs::read_dir(format!("/proc/{}/task", relay.pid())).unwrap());
    assert!(threads.len() > 1);
    for thread in threads {
        let status = std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        // Only CAP_DAC_READ_SEARCH.
        assert_says(&status, "CapPrm:\t0000000000000004");
        assert_says(&status, "NoNewPrivs:\t1");
        assert!(!status.contains("Uid:\t0"), "{status}");
    }
    let mut second = hosts.start_relay(&hosts.source, &["--ports=5000"]);
    second.wait_for_line("a relay may be running already");
    assert_eq!(second.exit_code(), Some(1));
    assert_says(hosts.source.shell("nft list table inet pageferry"), "49152-49215");
}

#[test]
fn wrong_options_load_no_rule() {
    let Some(hosts) = Hosts::new() else { return };
    for (option, words) in [
        ("--ports=7000-8000", "the relay itself uses"),
        ("--ports=9-8", "write it like 49152-49215"),
        ("--device=nic", "not encrypted"),
        ("--key=/nonexistent", "pageferry keygen"),
    ] {
        let mut relay = hosts.start_relay(&hosts.source, &[option]);
        relay.wait_for_line(words);
        assert_ne!(relay.exit_code(), Some(0));
    }
    assert_eq!(hosts.source.shell("nft list tables"), "");
}
