//! What `pageferry migrate` refuses, with the guest untouched.

use std::net::TcpListener;
use std::path::Path;

use pageferry_lab::{Backing, Block, Machine, Qemu};
use pageferry_qemu::qmp::capabilities;
use serde_json::json;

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
    let swapped = Migration::start(&destination, &source, &[]).end().expect("in-doubt");
    assert_says(&swapped["reason"], "swapped");
    assert_runs(&mut source);
}

#[test]
fn a_qemu_without_a_device_is_named_behind_a_tunnel() {
    if lacks("a host without RDMA devices", !Path::new("/dev/infiniband").exists()) {
        return;
    }
    let (mut plain_source, plain_destination) = pair(&machine(), &[]);
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let cure = "cannot open an RDMA device; use --way tcp";
    let remote = MonitorRelay::start(&plain_destination, |_| None);
    let migration = Migration::between(&source.spare_monitor(), &remote, &["--json"]);
    assert_refused(&mut source, migration, &format!("the destination {cure}"));
    let remote = MonitorRelay::start(&plain_source, |_| None);
    let migration = Migration::between(&remote, &destination.spare_monitor(), &["--json"]);
    assert_refused(&mut plain_source, migration, &format!("the source {cure}"));
}

#[test]
fn after_a_busy_or_unreachable_port_the_same_pair_can_try_again() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = busy.local_addr().unwrap().to_string();
    let report = refuse(&mut source, &destination, &["--address", &address], "cannot listen");
    assert_says(report, "in use");
    refuse(&mut source, &destination, &["--listen", &free_address()], "nothing listens");
    assert_still_usable(&mut source, &mut destination);
}

#[track_caller]
fn assert_still_usable(source: &mut Qemu, destination: &mut Qemu) {
    Migration::start(source, destination, &[]).end().expect("moved");
    assert_moved(source, destination);
}

#[test]
fn firmware_of_another_size_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let file = |len: usize| {
        let path = folder.path().join(len.to_string());
        std::fs::write(&path, vec![1; len]).unwrap();
        path.display().to_string()
    };
    let rom = |len| with_arguments(&format!("-device e1000,romfile={}", file(len)));
    let destination = destination(&rom(300_000), &soft(&[]));
    refuse(&mut source(&rom(200_000), &soft(&[])), &destination, &[], "different firmware files");
}

#[test]
fn settings_and_jobs_that_do_not_fit_are_named_and_leave_the_destination_usable() {
    let disks = "-blockdev null-co,node-name=disk -blockdev null-co,node-name=copy";
    let (mut source, mut destination) = pair(&with_arguments(disks), &soft(&[]));
    let ignore_shared = |on| ("migrate-set-capabilities", capabilities([("x-ignore-shared", on)]));
    let tls = |id: &str| ("migrate-set-parameters", json!({"tls-creds": id}));
    let mirror =
        json!({"job-id": "job", "device": "disk", "target": "copy", "sync": "full", "speed": 1});
    let cancel = ("block-job-cancel", json!({"device": "job", "force": true}));
    for (set, words, undo) in [
        (ignore_shared(true), "x-ignore-shared", ignore_shared(false)),
        (tls("tls0"), "tls-creds", tls("")),
        (("blockdev-mirror", mirror), "block job (mirror)", cancel),
    ] {
        source.monitor.call(set.0, set.1).unwrap();
        refuse(&mut source, &destination, &[], words);
        source.monitor.call(undo.0, undo.1).unwrap();
    }
    wait_until("the job ends", || source.monitor.run("query-block-jobs").unwrap() == json!([]));
    assert_still_usable(&mut source, &mut destination);
}

#[test]
fn a_key_stands_in_for_tls_but_only_while_its_file_is_there() {
    let folder = tempfile::tempdir().unwrap();
    let (key, hidden) = (keygen(folder.path(), "key"), folder.path().join("hidden"));
    let (mut source, mut destination) = pair(&machine(), &soft(&["--key", &key]));
    for qemu in [&mut source, &mut destination] {
        qemu.monitor.call("migrate-set-parameters", json!({"tls-creds": "tls0"})).unwrap();
    }
    std::fs::rename(&key, &hidden).unwrap();
    refuse(&mut source, &destination, &[], "is gone");
    std::fs::rename(&hidden, &key).unwrap();
    assert_still_usable(&mut source, &mut destination);
    assert_eq!(settings(&mut destination)[1]["tls-creds"], "tls0");
}

#[test]
fn a_lack_of_descriptors_is_named() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let pid = destination.pid();
    let allow = |count: usize| {
        let words = [format!("--pid={pid}"), format!("--nofile={count}:")];
        assert!(std::process::Command::new("prlimit").args(words).status().unwrap().success());
    };
    allow(std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() + 3);
    refuse(&mut source, &destination, &[], "file descriptors left");
    allow(1024);
    assert_still_usable(&mut source, &mut destination);
}

#[test]
fn a_destination_that_would_corrupt_its_heap_is_refused_rdma() {
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let greeting = |line: String| {
        let old = json!({"QMP": {"version": {"qemu": {"major": 8, "minor": 2, "micro": 2}}}});
        Some(if line.starts_with(r#"{"QMP""#) { old.to_string() } else { line })
    };
    let remote = MonitorRelay::rewriting(&destination, |_| None, greeting);
    let migration = Migration::between(&source.spare_monitor(), &remote, &["--json", "--way=rdma"]);
    assert_refused(&mut source, migration, "8.2.0 to 8.2.2");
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
