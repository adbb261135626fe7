//! `run --device` and `bench reg`, and stock QEMU under the tuner on a device that acts like a NIC.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use pageferry_lab::{Backing, Block, Machine, Qemu, Transfer, free_port};
use pageferry_qemu::interrupt::Interrupt;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

fn pageferry(arguments: &str) -> Output {
    Command::new(PAGEFERRY).args(arguments.split(' ')).output().unwrap()
}

/// `pageferry` as on a host whose one NIC is the soft device's C library.
fn with_a_nic(arguments: &str) -> Output {
    let mut command = Command::new(PAGEFERRY);
    command.args(["run", "--device", "soft", "--", PAGEFERRY]).args(arguments.split(' '));
    command.output().unwrap()
}

#[track_caller]
fn stdout(output: &Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// The tuner, over `pinning.c`, over the soft device.
struct Nic {
    libraries: String,
    folder: TempDir,
}

impl Nic {
    fn build() -> Option<Self> {
        if lacks("librdmacm-dev", Path::new("/usr/include/rdma/rdma_cma.h").exists()) {
            return None;
        }
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let pinning = folder.path().join("pinning.so");
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "tests/command/nic/pinning.c"]);
        stdout(&cc.arg("-o").arg(&pinning).output().unwrap());
        let both = stdout(&with_a_nic("run --device nic -- printenv LD_PRELOAD"));
        let (soft, tuner) = both.split_once(':').unwrap();
        let libraries = format!("LD_PRELOAD={tuner}:{}:{soft}", pinning.display());
        Some(Self { libraries, folder })
    }

    fn wrapper(&self, variables: &[&str]) -> Vec<OsString> {
        ["env", &self.libraries].iter().chain(variables).map(Into::into).collect()
    }
}

#[test]
fn a_slow_release_holds_up_neither_qemu_and_is_done_afterwards() {
    let Some(nic) = Nic::build() else { return };
    let (mut source, mut destination) = pair(&machine(), &nic.wrapper(&[]));
    let hold = |qemu: &Qemu| qemu.folder().join("hold");
    [&source, &destination].iter().for_each(|qemu| fs::write(hold(qemu), "").unwrap());
    migrate(&transfer(PIN_ALL), &mut source, &mut destination);
    for qemu in [&mut source, &mut destination] {
        // QEMU destroys it after releasing every region, all the while holding its big lock.
        wait_until("QEMU has cleaned up", || qemu.log().contains("queue pair destroyed"));
        qemu.run_state().unwrap();
        assert!(!qemu.log().contains("all released"));
        fs::remove_file(hold(qemu)).unwrap();
        wait_until("every region is released", || qemu.log().contains("all released"));
    }
}

#[test]
fn only_the_hugetlb_block_of_a_numa_guest_gets_the_hugetlb_flag() {
    let Some(nic) = Nic::build() else { return };
    if lacks("2 MiB hugetlb pages", Backing::Huge2M.has_room_for(16 * MIB)) {
        return;
    }
    let blocks = vec![Block::new(24 * MIB, Backing::Base), Block::new(8 * MIB, Backing::Huge2M)];
    let wrapper = nic.wrapper(&["PAGEFERRY_REGISTRATION=on-demand"]);
    let (mut source, mut destination) = pair(&Machine { blocks, ..machine() }, &wrapper);
    migrate(&transfer(PIN_ALL), &mut source, &mut destination);
    for log in [source.log(), destination.log()] {
        let huge: Vec<_> = log.lines().filter(|line| line.contains("odp-huge")).collect();
        assert_eq!(huge, [format!("device: odp-huge {}", 8 * MIB)], "{log}");
        assert_says(&log, &format!("device: odp {}\n", 24 * MIB));
    }
}

#[test]
fn where_memory_may_be_paged_qemus_connection_survives_a_fault() {
    let Some(nic) = Nic::build() else { return };
    for (policy, retries, pause) in [("auto", 7, 12), ("pinned", 0, 0)] {
        let wrapper = nic.wrapper(&[&format!("PAGEFERRY_REGISTRATION={policy}")]);
        let (mut source, mut destination) = pair(&machine(), &wrapper);
        migrate(&transfer(PIN_ALL), &mut source, &mut destination);
        for log in [source.log(), destination.log()] {
            assert_says(&log, &format!("the peer retries {retries} times"));
            assert_says(&log, &format!("the pause has code {pause}\n"));
        }
    }
}

#[test]
fn a_low_memlock_limit_is_named_once_or_got_round() {
    let Some(nic) = Nic::build() else { return };
    let limited = |policy| {
        let mut words = vec!["prlimit", "--memlock=1048576"];
        if rustix::process::geteuid().is_root() {
            words.extend(["setpriv", "--bounding-set=-ipc_lock"]);
        }
        let wrapper = nic.wrapper(&["ENFORCE_MEMLOCK=1", policy]);
        let wrapper: Vec<_> = words.into_iter().map(Into::into).chain(wrapper).collect();
        (source(&machine(), &wrapper), destination(&machine(), &soft(&[])))
    };
    let (mut source, mut destination) = limited("PAGEFERRY_REGISTRATION=pinned");
    assert!(
        transfer(PIN_ALL)
            .run(&mut source, &mut destination, PATIENCE, &Interrupt::default())
            .is_err()
    );
    let line = "pageferry: cannot pin 32 MiB: the memlock limit is 1 MiB";
    assert_eq!(source.log().matches(line).count(), 1, "{}", source.log());
    assert_says(source.log(), "ulimit -l");
    assert_runs(&mut source);

    let (mut source, mut destination) = limited("PAGEFERRY_REGISTRATION=auto");
    migrate(&transfer(PIN_ALL), &mut source, &mut destination);
    assert_says(source.log(), &format!("device: odp {}\n", 32 * MIB));
}

#[test]
fn auto_takes_a_nic_if_there_is_one_and_says_which_on_standard_error_alone() {
    let arguments =
        "run --registration on-demand -- printenv PAGEFERRY_DEVICE PAGEFERRY_REGISTRATION";
    let output = with_a_nic(arguments);
    assert_eq!(stdout(&output), "nic\non-demand");
    assert_says(String::from_utf8_lossy(&output.stderr), "RDMA devices, such as");

    if pageferry_verbs::Device::nic(None).is_err() {
        let output = pageferry(arguments);
        assert_eq!(stdout(&output), "soft\non-demand");
        assert_says(String::from_utf8_lossy(&output.stderr), "using the soft device");
        let forced = pageferry("run --device nic -- true");
        assert_eq!(forced.status.code(), Some(1));
        assert_says(String::from_utf8_lossy(&forced.stderr), "use the soft device");
    }
}

#[test]
fn a_thread_that_waits_for_its_connection_can_be_cancelled_under_the_tuner() {
    let Some(nic) = Nic::build() else { return };
    let program = nic.folder.path().join("cancel");
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-pthread", "tests/command/nic/cancel.c", "-lrdmacm"]);
    stdout(&cc.arg("-o").arg(&program).output().unwrap());
    stdout(&Command::new("env").arg(&nic.libraries).arg(program).output().unwrap());
}

#[test]
fn doctor_makes_up_no_limit_for_a_nic_that_states_none() {
    assert_says(stdout(&with_a_nic("doctor")), "states no limit for regions");
}

#[test]
fn a_key_never_goes_with_a_nic() {
    let folder = tempfile::tempdir().unwrap();
    let key = keygen(folder.path(), "key");
    assert_eq!(
        stdout(&with_a_nic(&format!("run --key {key} -- printenv PAGEFERRY_DEVICE"))),
        "soft"
    );
    assert_eq!(with_a_nic(&format!("run --key {key} --device nic -- true")).status.code(), Some(2));
}

#[test]
fn bench_reg_compares_with_the_plain_library_and_plots() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("reg.svg");
    let options = "--device nic --address 127.0.0.1 --pages plain --sizes 4M,8M --rounds 1 --json";
    let output = with_a_nic(&format!("bench reg {options} --plot {}", plot.display()));
    let report: Value = serde_json::from_str(&stdout(&output)).unwrap();
    let rows = report["rows"].as_array().unwrap();
    let ways: Vec<_> =
        rows[..3].iter().map(|row| (row["way"].as_str(), row["strategy"].as_str())).collect();
    let expected =
        [("ibv_reg_mr", None), ("auto", Some("pinned")), ("on-demand", Some("on-demand"))];
    assert_eq!(ways, expected.map(|(way, strategy)| (Some(way), strategy)));
    assert!(rows.iter().all(|row| row["register_seconds"].as_f64() > Some(0.0)), "{report}");
    assert_eq!(rows[1]["entries"], 4 * MIB / rustix::param::page_size() as u64);
    assert_says(fs::read_to_string(plot).unwrap(), "ibv_reg_mr: release");
}

#[test]
fn bench_reg_refuses_what_it_cannot_measure() {
    assert_says(stdout(&pageferry("bench reg --device soft --sizes 1M --rounds 1")), "unpinned");
    for (options, status, words) in [
        ("--sizes 0", 2, "at least one byte"),
        ("--sizes 900T", 2, "half of this host's memory"),
        ("--registration lazy", 2, "on-demand"),
        ("--device absent9", 1, "RDMA"),
    ] {
        let output = pageferry(&format!("bench reg {options}"));
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert_says(String::from_utf8_lossy(&output.stderr), words);
    }
}

/// On the host's own NIC if `PAGEFERRY_TEST_ADDR` gives its address.
#[test]
fn stock_qemu_migrates_under_the_tuner() {
    let nic;
    let (wrapper, ip) = match std::env::var("PAGEFERRY_TEST_ADDR") {
        Ok(ip) => ([PAGEFERRY, "run", "--device", "nic", "--"].map(Into::into).into(), ip),
        Err(_) => {
            nic = Nic::build();
            let Some(nic) = &nic else { return };
            (nic.wrapper(&[]), "127.0.0.1".to_owned())
        }
    };
    for capabilities in [PIN_ALL, DYNAMIC] {
        let (mut source, mut destination) = pair(&machine(), &wrapper);
        let uri = format!("rdma:{}", free_port(ip.parse().unwrap()).unwrap());
        migrate(&Transfer::new(uri, capabilities), &mut source, &mut destination);
    }
}
