//! The fine print of the C API, checked by `contract.c` against the system's own headers.

use std::fs;
use std::process::Command;

use crate::support::{Running, present, run, scratch};

#[test]
fn every_case_holds() {
    let headers = fs::exists("/usr/include/rdma/rdma_cma.h").unwrap();
    if !present(headers, "librdmacm-dev") {
        return;
    }
    let folder = scratch();
    let program = folder.path().join("contract");
    let built = Command::new("cc")
        .args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
        .arg(&program)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/contract.c"))
        .args(["-libverbs", "-lrdmacm"])
        .status();
    assert!(built.unwrap().success());

    let start = |arguments: &[&str]| Running::start(run("--").arg(&program).args(arguments));
    let cases = start(&[]).succeed();
    assert!(cases.lines().count() > 10, "{cases}");
    let failed: Vec<_> = cases
        .lines()
        .map(|case| (case, start(&[case]).finish()))
        .filter(|(_, (status, _))| *status != Some(0))
        .collect();
    assert!(failed.is_empty(), "{failed:#?}");
}
