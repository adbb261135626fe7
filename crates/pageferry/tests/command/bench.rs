//! `pageferry bench migrate`, which is also the demo.

use std::process::{Command, Output};

use serde_json::Value;

use crate::support::*;

fn bench(line: &str) -> Output {
    Command::new(PAGEFERRY).args(["bench", "migrate"]).args(line.split(' ')).output().unwrap()
}

#[test]
fn every_way_delivers_the_same_ram() {
    let output = bench(
        "--size=32M --backing=thp --dirty=8MiB/s --rounds=1 --json tcp,multifd,multifd-zstd,multifd-tls,rdma,rdma-pin-all,engine,bare-tcp",
    );
    assert!(output.status.success(), "{output:?}");
    let standings: Value = serde_json::from_slice(&output.stdout).unwrap();
    let ways = standings["ways"].as_array().unwrap();
    assert_eq!(ways.len(), 8);
    for way in ways {
        assert!(
            way["ram_identical"] == true && way["blackout_ms"].as_f64() < way["total_ms"].as_f64(),
            "{way}"
        );
    }
}

#[test]
fn a_way_that_fails_is_shown_beside_the_others() {
    let output = bench("--size=16M --backing=4k --rounds=1 --key=/nonexistent tcp rdma");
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
        ("--max-downtime=0.5ms", 2, "from 1ms"),
        ("--backing=1g --size=512M", 2, "whole number of 1 GiB"),
        ("--backing=2m --size=1000T", 1, "nr_hugepages"),
        ("--size=1000T", 1, "is available"),
        ("--qemu=/nonexistent", 1, "install QEMU"),
    ] {
        let output = bench(line);
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert_says(String::from_utf8_lossy(&output.stderr), words);
    }
}
