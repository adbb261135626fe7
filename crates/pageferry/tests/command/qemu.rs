//! Stock QEMU on the soft device, driven by plain QMP, with RAM compared byte for byte.

use std::ffi::OsString;
use std::net::Ipv6Addr;

use pageferry_lab::{Backing, Block, Machine, Mix, Qemu, Transfer, free_port};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Starts a copy so slow that it is still under way when this returns.
fn start_slowly(transfer: &Transfer, source: &mut Qemu, destination: &mut Qemu) {
    let slow = Transfer {
        parameters: json!({"max-bandwidth": MIB, "downtime-limit": 1}),
        ..transfer.clone()
    };
    slow.listen(destination).unwrap();
    slow.start(source).unwrap();
    wait_for_copying(source);
}

/// Migrates in both modes, into RAM that is not empty, so that zeros have to arrive too.
fn migrate_blocks(blocks: &[Block]) {
    let machine = Machine { blocks: blocks.to_vec(), dirty_rate: 20 * MIB, ..machine() };
    for mode in [PIN_ALL, DYNAMIC] {
        let (mut source, mut destination) = pair(&machine, &soft(&[]));
        destination.ram.fill(Mix::EVEN, 2).unwrap();
        migrate(&transfer(mode), &mut source, &mut destination);
    }
}

fn migrate_shared_and_private(backing: Backing) {
    for shared in [true, false] {
        migrate_blocks(&[Block { size: 32 * MIB, backing, shared }]);
    }
}

#[test]
fn the_comparison_notices_one_wrong_byte() {
    let (mut source, mut destination) = pair(&machine(), &[]);
    migrate(&Transfer::new(format!("tcp:{}", free_address()), &[]), &mut source, &mut destination);
    assert_moved(&mut source, &mut destination);
    destination.monitor.run("stop").unwrap();
    assert!(
        source.ram.pages_unlike(&destination.ram).unwrap().len() > 1,
        "the guest writes nothing"
    );
    destination.ram.write(0x8fff, &[1]).unwrap();
    assert_eq!(source.ram.pages_unlike_successor(&destination.ram).unwrap(), [0x8000]);
}

#[test]
fn base_pages() {
    migrate_shared_and_private(Backing::Base);
}

#[test]
fn transparent_huge_pages() {
    migrate_shared_and_private(Backing::Thp);
}

#[test]
fn hugetlb_pages_of_2_mib() {
    if !lacks("128 free 2 MiB huge pages", Backing::Huge2M.has_room_for(256 * MIB)) {
        migrate_shared_and_private(Backing::Huge2M);
    }
}

#[test]
fn hugetlb_pages_of_1_gib() {
    if !lacks("two free 1 GiB huge pages", Backing::Huge1G.has_room_for(2 << 30)) {
        let machine = Machine { blocks: vec![Block::new(1 << 30, Backing::Huge1G)], ..machine() };
        let (mut source, mut destination) = pair(&machine, &soft(&[]));
        migrate(&transfer(PIN_ALL), &mut source, &mut destination);
    }
}

#[test]
fn several_blocks_with_different_pages() {
    if !lacks("128 free 2 MiB huge pages", Backing::Huge2M.has_room_for(256 * MIB)) {
        migrate_blocks(
            &[Backing::Huge2M, Backing::Base, Backing::Thp]
                .map(|backing| Block::new(16 * MIB, backing)),
        );
    }
}

#[test]
fn the_return_path() {
    for mode in [PIN_ALL, DYNAMIC] {
        let (mut source, mut destination) = pair(&machine(), &soft(&[]));
        // Before 8.0, only postcopy makes QEMU open the second connection.
        let second_connection =
            if source.monitor.version().major < 8 { "postcopy-ram" } else { "switchover-ack" };
        let userfaultfd =
            rustix::process::geteuid().is_root() || second_connection != "postcopy-ram";
        if !lacks("QEMU 8 or root", userfaultfd) {
            migrate(
                &transfer(&[mode, &["return-path", second_connection]].concat()),
                &mut source,
                &mut destination,
            );
        }
    }
}

#[test]
fn a_cancelled_migration_can_be_tried_again() {
    for mode in [PIN_ALL, DYNAMIC] {
        let (mut source, mut first) = pair(&machine(), &soft(&[]));
        start_slowly(&transfer(mode), &mut source, &mut first);
        source.monitor.run("migrate_cancel").unwrap();
        wait_until("it ends", || {
            ["cancelled", "failed"]
                .iter()
                .any(|end| source.monitor.run("query-migrate").unwrap()["status"] == *end)
        });
        assert_stayed(&mut source, &mut first);
        migrate(&transfer(mode), &mut source, &mut destination(&machine(), &soft(&[])));
    }
}

#[test]
fn a_guest_migrates_onward() {
    let mut here = source(&machine(), &soft(&[]));
    for mode in [PIN_ALL, DYNAMIC, PIN_ALL] {
        let mut next = destination(&machine(), &soft(&[]));
        migrate(&transfer(mode), &mut here, &mut next);
        here = next;
    }
}

#[test]
fn a_killed_destination_can_listen_again_on_the_same_port_at_once() {
    let ipv6 = free_port(Ipv6Addr::LOCALHOST.into());
    let ipv6 = (!lacks("IPv6 on loopback", ipv6.is_ok())).then(|| ipv6.unwrap().to_string());
    for address in ipv6.into_iter().chain([free_address()]) {
        let transfer = Transfer::new(format!("rdma:{address}"), PIN_ALL);
        let (mut source, mut first) = pair(&machine(), &soft(&[]));
        let mut second = destination(&machine(), &soft(&[]));
        start_slowly(&transfer, &mut source, &mut first);
        drop(first);
        wait_for_status(&mut source, "failed");
        assert_runs(&mut source);
        migrate(&transfer, &mut source, &mut second);
    }
}

#[test]
fn an_unprivileged_user_needs_no_locked_memory() {
    // The one capability lets it reach the build tree, wherever that is.
    let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups --securebits=+no_setuid_fixup \
                  --inh-caps=+dac_override --ambient-caps=+dac_override";
    let line = format!(
        "prlimit --memlock=65536 {}",
        if rustix::process::geteuid().is_root() { nobody } else { "" }
    );
    let wrapper: Vec<OsString> = line.split_whitespace().map(Into::into).chain(soft(&[])).collect();
    let machine = Machine { blocks: vec![Block::new(256 * MIB, Backing::Thp)], ..machine() };
    let (mut source, mut destination) = pair(&machine, &wrapper);
    migrate(&transfer(PIN_ALL), &mut source, &mut destination);
}

#[test]
fn a_destination_fails_when_its_source_dies() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    start_slowly(&transfer(PIN_ALL), &mut source, &mut destination);
    signal(source.pid(), Signal::KILL);
    wait_until("the destination exits", || destination.run_state().is_err());
    assert_says(destination.log(), "load of migration failed");
}

#[test]
fn a_peer_that_talks_nonsense_leaves_the_guest_running() {
    for_all([true, false], |from_the_start| {
        let (mut source, mut destination) = pair(&machine(), &soft(&["--stall-timeout=3s"]));
        let relay = Relay::new();
        if from_the_start {
            relay.link.garble();
        }
        let migration = Migration::start(
            &source,
            &destination,
            &[&relay.options()[..], &["--bandwidth=1MiB/s"]].concat(),
        );
        if !from_the_start {
            wait_for_copying(&mut source);
            relay.link.garble();
        }
        migration.end().expect("stayed");
        assert_stayed(&mut source, &mut destination);
    });
}

#[test]
fn a_key_must_be_the_same_on_both_sides() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| soft(&["--key", &keygen(folder.path(), name)]));
    let mut source = source(&machine(), &ours);
    for wrapper in [theirs, soft(&[])] {
        let mut destination = destination(&machine(), &wrapper);
        let report = Migration::start(&source, &destination, &[]).end().expect("stayed");
        assert_says(&report["source"]["device_error"], "key");
        assert_stayed(&mut source, &mut destination);
    }
    migrate(&transfer(PIN_ALL), &mut source, &mut destination(&machine(), &ours));
}

#[test]
fn beyond_loopback_each_side_needs_insecure() {
    let Some(own_network) = in_own_network("ip address add 192.0.2.1/32 dev lo") else { return };
    let mut willing_source = source(&machine(), &[own_network, soft(&["--insecure"])].concat());
    let enter = beside(&willing_source);
    let beside_it = |options| [enter.clone(), soft(options)].concat();
    let (mut careful_source, careful_destination) = pair(&machine(), &beside_it(&[]));
    let mut willing_destination = destination(&machine(), &beside_it(&["--insecure"]));

    let run = |source: &Qemu, destination: &Qemu, options: &[&str]| {
        Migration::start(source, destination, &[&["--address", "192.0.2.1"], options].concat())
            .end()
    };
    let refused_to_listen = run(&willing_source, &careful_destination, &[]).expect("stayed");
    let refused_to_connect =
        run(&careful_source, &willing_destination, &["--listen", "[::]"]).expect("stayed");
    for error in [
        &refused_to_listen["destination"]["device_error"],
        &refused_to_connect["source"]["device_error"],
    ] {
        assert_says(error, "--key");
        assert_says(error, "--insecure");
    }
    assert_stayed(&mut careful_source, &mut willing_destination);
    run(&willing_source, &willing_destination, &[]).expect("moved");
    assert_moved(&mut willing_source, &mut willing_destination);
}

#[test]
fn a_destination_that_cannot_load_the_devices_leaves_the_guest_on_the_source() {
    let mut source = source(&with_arguments("-device virtio-rng-pci"), &soft(&[]));
    let (mut destination, transfer) = (destination(&machine(), &soft(&[])), transfer(PIN_ALL));
    transfer.listen(&mut destination).unwrap();
    transfer.start(&mut source).unwrap();
    wait_for_event(&mut source, "STOP");
    wait_for_status(&mut source, "failed");
    assert_stayed(&mut source, &mut destination);
}
