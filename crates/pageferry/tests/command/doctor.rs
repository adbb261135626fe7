//! `pageferry doctor`, on this host and on real QEMUs.

use std::process::{Command, Output};

use pageferry_lab::{Backing, Block, Machine};
use pageferry_verbs::memory::PageSize;
use serde_json::{Value, json};

use crate::support::*;

fn doctor(options: &[&str]) -> Output {
    Command::new(PAGEFERRY).arg("doctor").args(options).output().unwrap()
}

#[test]
fn it_finds_the_real_pages_of_each_block() {
    if lacks("16 free 2 MiB huge pages", Backing::Huge2M.has_room_for(32 * MIB)) {
        return;
    }
    let blocks = vec![Block::new(32 * MIB, Backing::Huge2M), Block::new(48 * MIB, Backing::Base)];
    let qemu = source(&Machine { blocks, preallocate: true, ..machine() }, &soft(&[]));
    let pid = qemu.pid().to_string();
    let report: Value = serde_json::from_slice(&doctor(&["--pid", &pid, "--json"]).stdout).unwrap();
    let mappings = report["process"]["mappings"].as_array().unwrap();
    let of_size =
        |bytes| mappings.iter().find(|m| m["bytes"] == bytes && m["shared"] == true).unwrap();
    assert!(mappings.iter().all(|mapping| mapping["name"] != "[heap]"), "{mappings:?}");
    let (huge, base) = (of_size(32 * MIB), of_size(48 * MIB));

    assert_eq!(huge["pages"], json!([{"page_bytes": 2 * MIB, "bytes": 32 * MIB}]));
    assert_eq!((&huge["hugetlb"], &base["hugetlb"]), (&json!(true), &json!(false)));
    assert_eq!(base["plan"], json!(["unpinned"]));
    assert!(base["pin_ms"].as_f64().unwrap() > 0.0);
    if report["why_no_nic"].is_string() && report["transparent"]["shared"] == "never" {
        assert_eq!(huge["entries"], 16);
        assert_eq!(base["entries"], 48 * MIB / PageSize::base().bytes() as u64);
        assert_says(
            &report["advice"],
            &format!("{} has base pages", base["start"].as_str().unwrap()),
        );
    }
    let text = String::from_utf8(doctor(&["--pid", &pid]).stdout).unwrap();
    assert_says(&text, "32.0 MiB on 2.00 MiB (hugetlb)");
    assert_says(&text, "estimates for a NIC");
}

#[test]
fn it_shows_the_memlock_limit_that_it_was_given() {
    let mut command = Command::new("prlimit");
    let output = command.args(["--memlock=65536", PAGEFERRY, "doctor", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["memlock"]["limit_bytes"], 65536);
    assert_eq!(report["devices"].as_array().unwrap().last().unwrap()["pins"], false);
}

#[test]
fn a_missing_process_is_an_error() {
    let output = doctor(&["--pid", "4294967295"]);
    assert_eq!(output.status.code(), Some(1));
    assert_says(String::from_utf8_lossy(&output.stderr), "there is no process 4294967295");
}
