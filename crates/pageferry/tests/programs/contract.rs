//! The fine print of the C API, checked by `contract.c` against the system's own headers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Running, present, run, scratch};

/// Builds `source`, of this folder, as `program`.
fn build(source: &str, program: &Path, options: &[&str]) -> Option<PathBuf> {
    let headers = fs::exists("/usr/include/rdma/rdma_cma.h").unwrap();
    present(headers, "librdmacm-dev").then_some(())?;
    let built = Command::new("cc")
        .args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
        .arg(program)
        .arg(format!("{}/tests/programs/{source}", env!("CARGO_MANIFEST_DIR")))
        .args(options)
        .status();
    assert!(built.unwrap().success());
    Some(program.to_owned())
}

#[test]
fn every_case_holds() {
    let folder = scratch();
    let Some(program) =
        build("contract.c", &folder.path().join("contract"), &["-libverbs", "-lrdmacm"])
    else {
        return;
    };
    let start = |arguments: &[&str]| Running::start(run("--").arg(&program).args(arguments));
    let cases = start(&[]).succeed();
    assert!(cases.lines().count() > 10, "{cases}");
    let failed: Vec<_> = cases
        .lines()
        .map(|case| (case, start(&[case]).finish()))
        .filter(|(_, (status, _))| *status != Some(0))
        .collect();
    assert!(failed.is_empty(), "{failed:#?}");

    let refusals = start(&["what_is_not_supported_says_so"]).succeed();
    for what in ["(UD)", "memory windows", "XRC", "ibv_create_ah", "needs local write"] {
        assert_eq!(refusals.matches(what).count(), 1, "{what} in {refusals}");
    }
    assert_eq!(start(&["a_rejection_carries_its_reason"]).succeed(), "");
}

#[test]
fn a_sanitized_program_runs_and_keeps_its_own_options() {
    let folder = scratch();
    let options = ["-fsanitize=address", "-libverbs", "-lrdmacm"];
    let Some(program) = build("contract.c", &folder.path().join("contract"), &options) else {
        return;
    };
    let mut command = run("--");
    command.arg(program).arg("a_send_waits_for_a_late_receive_which_wakes_the_channel");
    let output = Running::start(command.env("ASAN_OPTIONS", "atexit=1")).succeed();
    assert!(output.contains("AddressSanitizer exit stats"), "{output}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_program_that_loads_the_libraries_itself_gets_the_device() {
    let folder = scratch();
    let runpath = ["-ldl", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"];
    if build("loaded.c", &folder.path().join("plugin.so"), &["-shared", "-fPIC"]).is_some() {
        let program = build("loaded.c", &folder.path().join("loaded"), &runpath).unwrap();
        assert_eq!(Running::start(run("--").arg(program)).succeed(), "pageferry0 success\n");
        let exported = ["-ldl", "-DWRAPPER", "-rdynamic"];
        let program = build("loaded.c", &folder.path().join("wrapper"), &exported).unwrap();
        Running::start(run("--").arg(program)).succeed();
    }
}
