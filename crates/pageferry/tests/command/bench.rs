//! `pageferry bench migrate`, which is also the demo.

use std::cell::RefCell;
use std::os::unix::fs::FileExt;
use std::process::{Command, Output};

use pageferry_lab::Content;
use serde_json::Value;

use crate::support::*;

fn bench(line: &str) -> Output {
    Command::new(PAGEFERRY).args(["bench", "migrate"]).args(line.split(' ')).output().unwrap()
}

/// The ways of one round. The downtime limit lets a guest converge on however slow a host.
#[track_caller]
fn race(line: &str) -> Vec<Value> {
    let output = bench(&format!("--backing=thp --rounds=1 --max-downtime=10s --json {line}"));
    assert!(output.status.success(), "{output:?}");
    let standings: Value = serde_json::from_slice(&output.stdout).unwrap();
    let ways = standings["ways"].as_array().unwrap();
    for way in ways {
        assert!(way["ram_identical"] == true && way["total_ms"].as_f64() > Some(0.0), "{way}");
    }
    ways.clone()
}

#[test]
fn every_way_delivers_the_same_ram() {
    let ways = "tcp,tcp-tls,multifd,multifd-zstd,multifd-tls,xbzrle,rdma,rdma-pin-all,command,relay,relay-multifd,engine,bare-tcp,memcpy";
    assert_eq!(race(&format!("--size=16M --dirty=2MiB/s --write-size=512B {ways}")).len(), 14);
}

#[test]
fn postcopy_delivers_the_same_ram() {
    if !lacks("root, for userfaultfd", rustix::process::geteuid().is_root()) {
        // This guest is too busy to move in any other way.
        let line = "--size=16M --backing=thp --rounds=1 --dirty=50MiB/s --link-rate=200Mbit --max-downtime=1ms postcopy";
        assert_says(String::from_utf8_lossy(&bench(line).stdout), "identical");
    }
}

#[test]
fn a_link_delays_every_way() {
    for way in race("--size=16M --mix=9:0:1 --round-trip=100ms tcp rdma command engine") {
        assert!(way["total_ms"].as_f64() > Some(150.0), "{way}");
    }
}

#[test]
fn only_a_way_of_ours_fails_the_race_by_not_finishing() {
    for (way, status) in [("tcp", 0), ("command", 1)] {
        let output =
            bench(&format!("--size=16M --backing=thp --link-rate=20Mbit --timeout=300ms {way}"));
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert_says(String::from_utf8_lossy(&output.stdout), "unfinished");
    }
}

#[test]
fn guests_with_an_image_move_side_by_side() {
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(16 * MIB).unwrap();
    image.as_file().write_all_at(&[7; 10_000], 3 * MIB - 5000).unwrap();
    let options = "--at-once=2 --dirty=2MiB/s --pattern=sequential --channels=1,3";
    let ways = race(&format!("--image={} {options} rdma-pin-all memcpy", image.path().display()));
    let channels: Vec<_> = ways.iter().map(|way| way["channels"].as_u64()).collect();
    assert_eq!(channels, [None, Some(1), Some(3)]);
}

#[test]
fn an_image_is_poured_in_without_its_zero_pages() {
    let image = tempfile::tempfile().unwrap();
    image.set_len(4 * MIB).unwrap();
    for offset in [0, 2 * MIB - 1, 3 * MIB + 4095] {
        image.write_all_at(&[7, 7], offset).unwrap();
    }
    let runs = RefCell::new(Vec::new());
    let note = |offset, bytes: &[u8]| {
        runs.borrow_mut().push((offset, bytes.len()));
        Ok(())
    };
    Content::Image(image).pour(4 * MIB, note).unwrap();
    assert_eq!(runs.take(), [(2 * MIB - 4096, 4096), (2 * MIB, 4096), (3 * MIB, 8192)]);
}

#[test]
fn a_way_that_fails_is_shown_beside_the_others() {
    let output =
        bench("--size=16M --backing=4k --rounds=1 --at-once=2 --key=/nonexistent tcp rdma");
    assert_eq!(output.status.code(), Some(1));
    for words in ["identical", "failed", "QEMU did not start"] {
        assert_says(String::from_utf8_lossy(&output.stdout), words);
    }
}

#[test]
fn what_cannot_be_run_is_refused_with_the_cure() {
    for (line, status, words) in [
        ("--size=2048", 2, "512M or 2G"),
        ("--mix=0:0:0", 2, "three weights"),
        ("--write-size=12B", 2, "power of two"),
        ("--round-trip=1ms memcpy", 2, "name other ways"),
        ("--saved=/dev/null engine", 2, "name other ways"),
        ("--max-downtime=0.5ms", 2, "from 1ms"),
        ("--backing=1g --size=512M", 2, "whole number of 1 GiB"),
        ("--backing=2m --size=1000T", 1, "nr_hugepages"),
        ("--size=1000T", 1, "is available"),
        ("--image=/dev/null", 2, "at least 16"),
        ("--image=/nonexistent", 1, "cannot read"),
        ("--qemu=/nonexistent", 1, "install QEMU"),
    ] {
        let output = bench(line);
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert_says(String::from_utf8_lossy(&output.stderr), words);
    }
}
