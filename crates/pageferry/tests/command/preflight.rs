//! What `pageferry migrate` refuses, with the guest untouched.

use std::net::TcpListener;
use std::path::Path;

use pageferry::lab::{Backing, Block, Machine, Qemu};

use crate::support::*;

#[track_caller]
fn assert_refused(source: &mut Qemu, migration: Migration, words: &str) -> serde_json::Value {
    let report = migration.end().expect("stayed");
    assert_says(&report["reason"], words);
    assert_runs(source);
    report
}

#[track_caller]
fn refuse(
    source: &mut Qemu,
    destination: &Qemu,
    options: &[&str],
    words: &str,
) -> serde_json::Value {
    let migration = Migration::start(source, destination, options);
    assert_refused(source, migration, words)
}

fn with_arguments(line: &str) -> Machine {
    Machine { extra_arguments: line.split(' ').map(str::to_owned).collect(), ..machine() }
}

#[test]
fn a_different_machine_is_named() {
    let mut source = source(&machine(), &soft(&[]));
    let larger = Machine { blocks: vec![Block::new(48 * MIB, Backing::Thp)], ..machine() };
    let split = Machine { blocks: vec![Block::new(16 * MIB, Backing::Thp); 2], ..machine() };
    for (other, words) in [
        (larger, "the RAM size is 32 MiB on the source and 48 MiB on the destination"),
        (split, "RAM block ram1 is missing on the source and 16 MiB on the destination"),
        (with_arguments("-machine q35"), "the machine type is pc-i440fx"),
        (with_arguments("-smp 2"), "the number of processors is 1 on the source and 2"),
    ] {
        refuse(&mut source, &destination(&other, &soft(&[])), &[], words);
    }
}

#[test]
fn each_side_must_be_in_its_role() {
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    refuse(&mut source, &Qemu::source(&machine(), &soft(&[])).unwrap(), &[], "-incoming defer");
    let swapped = Migration::start(&destination, &source, &[]);
    assert_refused(&mut source, swapped, "swapped");
}

#[test]
fn a_qemu_without_a_device_is_named_on_this_host_or_another() {
    if lacks("a host without RDMA devices", !Path::new("/dev/infiniband").exists()) {
        return;
    }
    let (mut plain_source, plain_destination) = pair(&machine(), &[]);
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let cure = "has no RDMA device; start its QEMU with `pageferry run`";
    refuse(&mut plain_source, &destination, &[], &format!("the source {cure}"));
    refuse(&mut source, &plain_destination, &[], &format!("the destination {cure}"));

    let remote = MonitorRelay::start(&plain_destination, |_| None);
    let migration = Migration::between(&source.spare_monitor(), &remote, &["--json"]);
    assert_refused(&mut source, migration, &format!("the destination {cure}"));
    let remote = MonitorRelay::start(&plain_source, |_| None);
    let migration = Migration::between(&remote, &destination.spare_monitor(), &["--json"]);
    assert_refused(&mut plain_source, migration, &format!("the source {cure}"));
}

#[test]
fn a_qemu_built_without_rdma_is_named() {
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let refusal = "unknown migration protocol: rdma:127.0.0.1:4444";
    let remote = MonitorRelay::start(&destination, move |command| {
        (command == "migrate-incoming").then_some(refusal)
    });
    let migration = Migration::between(&source.spare_monitor(), &remote, &["--json"]);
    assert_refused(&mut source, migration, "the destination's QEMU was built without RDMA support");
}

#[test]
fn a_busy_port_is_named_and_so_is_whether_the_destination_can_try_again() {
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = busy.local_addr().unwrap().to_string();
    let report = refuse(&mut source, &destination, &["--address", &address], "cannot listen");
    assert_says(&report["destination"]["device_error"], "in use");
    if report["advice"].to_string().contains("Start a new destination") {
        refuse(&mut source, &destination, &[], "already failed to listen");
    } else {
        Migration::start(&source, &destination, &[]).end().expect("moved");
    }
}

#[test]
fn after_an_unreachable_port_the_same_pair_can_try_again() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let address = free_address();
    let report = refuse(
        &mut source,
        &destination,
        &["--listen", &address],
        "the source cannot connect to rdma:127.0.0.1",
    );
    assert_says(&report["source"]["device_error"], "nothing listens");

    Migration::start(&source, &destination, &["--address", &address]).end().expect("moved");
    assert_moved(&mut source, &mut destination);
}

#[test]
fn a_monitor_that_cannot_be_used_is_named() {
    let mut source = source(&with_arguments("-monitor unix:human,server=on,wait=off"), &soft(&[]));
    for (name, timeout, words) in [
        ("nothing", "30s", "No such file"),
        ("own", "3s", "another client holds"),
        ("human", "30s", "does not speak QMP"),
    ] {
        let options = ["--json", "--stall-timeout", timeout];
        let migration =
            Migration::between(&source.spare_monitor(), &source.folder().join(name), &options);
        assert_refused(&mut source, migration, words);
    }
}

#[test]
fn wrong_usage_gives_status_2_and_the_cure() {
    for (to, options, words) in [
        ("a", &[][..], "the same monitor"),
        ("b", &["--bandwidth", "10G"], "bits or bytes"),
        ("b", &["--max-downtime", "30"], "has no unit"),
        ("b", &["--max-downtime", "1h"], "1ms to 2000s"),
        ("b", &["--address", "127.0.0.1:0"], "other than 0"),
        ("b", &["--plot", "/dev/null/plot.svg"], "cannot write the plot"),
    ] {
        let ended = Migration::between(Path::new("a"), Path::new(to), options).end();
        assert_eq!(ended.status, Some(2), "{ended:?}");
        assert_says(ended.stderr, words);
    }
}
