//! What the tests share: small guests, QEMUs under `pageferry run`, and assertions about both.

mod migration;
mod relay;
mod sshd;

use std::ffi::OsString;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use pageferry_lab as lab;
use pageferry_lab::{Backing, Block, Machine, Mix, Qemu, Transfer};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::qmp::Monitor;
use rustix::process::{Pid, Signal};

pub(crate) use migration::Migration;
pub(crate) use relay::{Hold, MonitorRelay, Relay};
pub(crate) use sshd::Sshd;

pub(crate) const PAGEFERRY: &str = env!("CARGO_BIN_EXE_pageferry");
pub(crate) const MIB: u64 = 1 << 20;
/// For what takes milliseconds unless it hangs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Whether a test must be skipped for want of `what`, which in CI is a failure.
pub(crate) fn lacks(what: &str, present: bool) -> bool {
    assert!(present || std::env::var("CI").as_deref() != Ok("true"), "this test needs {what}");
    if !present {
        note(&format!("skipped a test that needs {what}"));
    }
    !present
}

/// Prints past the test harness, which hides the output of tests that pass.
pub(crate) fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// A small machine whose guest keeps writing.
pub(crate) fn machine() -> Machine {
    let qemu = std::env::var_os("PAGEFERRY_QEMU").map_or(lab::DEFAULT_QEMU.into(), PathBuf::from);
    let idle = Machine::new(lab::find_qemu(&qemu).unwrap(), Block::new(32 * MIB, Backing::Thp));
    Machine { dirty_rate: 2 * MIB, ..idle }
}

/// That machine with further arguments for QEMU, separated by spaces.
pub(crate) fn with_arguments(line: &str) -> Machine {
    Machine { extra_arguments: line.split(' ').map(str::to_owned).collect(), ..machine() }
}

/// Its migration capabilities and parameters.
pub(crate) fn settings(qemu: &mut Qemu) -> [serde_json::Value; 2] {
    ["query-migrate-capabilities", "query-migrate-parameters"]
        .map(|query| qemu.monitor.run(query).unwrap())
}

/// Starts `pageferry migrate` so slowly that the copy goes on until [`lift_the_limit`].
pub(crate) fn start_copying(source: &mut Qemu, destination: &Qemu) -> Migration {
    let migration = Migration::start(source, destination, &["--bandwidth=1MiB/s"]);
    wait_for_copying(source);
    migration
}

/// The words that start a program in a network of its own, set up by the shell command `set_up`.
pub(crate) fn in_own_network(set_up: &str) -> Option<Vec<OsString>> {
    let unshare = ["unshare", "--map-root-user", "--net"];
    let tried = Command::new(unshare[0]).args(&unshare[1..]).arg("true").status();
    let script = format!(r#"PATH=$PATH:/usr/sbin; ip link set lo up && {set_up} && exec "$@""#);
    let words = unshare.into_iter().chain(["sh", "-c", &script, "sh"]).map(Into::into).collect();
    (!lacks("user and network namespaces", tried.is_ok_and(|it| it.success()))).then_some(words)
}

/// The words that start a program in the network of `qemu`.
pub(crate) fn beside(qemu: &Qemu) -> Vec<OsString> {
    let line = format!("nsenter --target={} --user --net --preserve-credentials", qemu.pid());
    line.split(' ').map(Into::into).collect()
}

/// What has crossed the loopback interface in the network of `qemu`.
pub(crate) fn bytes_on_the_link(qemu: &Qemu) -> u64 {
    bytes_sent(qemu, "lo:")
}

/// What has left by `interface`, which ends in a colon, in the network of `qemu`.
pub(crate) fn bytes_sent(qemu: &Qemu, interface: &str) -> u64 {
    let table = std::fs::read_to_string(format!("/proc/{}/net/dev", qemu.pid())).unwrap();
    table.split(interface).nth(1).unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// The words that put a QEMU on the soft device.
pub(crate) fn soft(options: &[&str]) -> Vec<OsString> {
    [&[PAGEFERRY, "run", "--device=soft"], options, &["--"]]
        .concat()
        .into_iter()
        .map(Into::into)
        .collect()
}

/// A running guest with something in its memory.
pub(crate) fn source(machine: &Machine, wrapper: &[OsString]) -> Qemu {
    let source = Qemu::source(machine, wrapper).unwrap();
    source.ram.fill(Mix::EVEN, 1).unwrap();
    source
}

pub(crate) fn destination(machine: &Machine, wrapper: &[OsString]) -> Qemu {
    Qemu::destination(machine, wrapper).unwrap()
}

pub(crate) fn pair(machine: &Machine, wrapper: &[OsString]) -> (Qemu, Qemu) {
    (source(machine, wrapper), destination(machine, wrapper))
}

pub(crate) fn free_address() -> String {
    lab::free_port(Ipv4Addr::LOCALHOST.into()).unwrap().to_string()
}

/// Makes a key file in `folder`.
pub(crate) fn keygen(folder: &std::path::Path, name: &str) -> String {
    let path = folder.join(name).to_str().unwrap().to_owned();
    assert!(Command::new(PAGEFERRY).args(["keygen", &path]).output().unwrap().status.success());
    path
}

/// Signals a child of ours that has not been waited for.
pub(crate) fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

/// Sends SIGKILL or SIGSTOP, and waits until it has taken effect.
pub(crate) fn halt(pid: u32, how: Signal) {
    signal(pid, how);
    wait_until("the signal takes effect", || {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.contains("(stopped)") || status.contains("(zombie)")
    });
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(3));
    }
}

#[track_caller]
pub(crate) fn wait_for_status(qemu: &mut Qemu, status: &str) {
    wait_until(&format!("the migration is {status}"), || {
        qemu.monitor.run("query-migrate").unwrap()["status"] == status
    });
}

/// Returns as soon as an event called `name` has come, which polling would not.
#[track_caller]
pub(crate) fn wait_for_event(qemu: &mut Qemu, name: &str) {
    let deadline = Instant::now() + PATIENCE;
    while !qemu.monitor.take_events().iter().any(|(event, _)| event.name == name) {
        assert!(Instant::now() < deadline, "waited in vain for {name}");
        Monitor::wait_for_any([&qemu.monitor], PATIENCE);
        qemu.monitor.collect_events().unwrap();
    }
}

/// Waits until the source has sent everything and the destination has loaded it.
pub(crate) fn wait_for_both(source: &mut Qemu, destination: &mut Qemu) {
    wait_until("the copy ends", || source.run_state().unwrap() == "postmigrate");
    wait_until("the guest is loaded", || destination.run_state().unwrap() != "inmigrate");
}

pub(crate) fn lift_the_limit(source: &mut Qemu) {
    source
        .monitor
        .call(
            "migrate-set-parameters",
            serde_json::json!({"max-bandwidth": 1_u64 << 40, "downtime-limit": 2000}),
        )
        .unwrap();
}

/// Waits until guest memory is on its way.
pub(crate) fn wait_for_copying(source: &mut Qemu) {
    wait_until("memory is being sent", || {
        let info = source.monitor.run("query-migrate").unwrap();
        info["status"] == "active" && info["ram"]["transferred"].as_u64() > Some(MIB / 2)
    });
}

#[track_caller]
pub(crate) fn assert_runs(qemu: &mut Qemu) {
    wait_until("the guest is running", || qemu.run_state().unwrap() == "running");
    qemu.wait_for_a_tick().unwrap();
}

/// Whether this QEMU, alive or not, has started its guest since the last call.
pub(crate) fn has_resumed(qemu: &mut Qemu) -> bool {
    // Once it has answered or closed its monitor, every earlier event has been read.
    let _ = qemu.run_state();
    qemu.monitor.take_events().iter().any(|(event, _)| event.name == "RESUME")
}

pub(crate) const PIN_ALL: &[&str] = &["rdma-pin-all"];
pub(crate) const DYNAMIC: &[&str] = &[];

/// A migration by plain QMP over `rdma:`.
pub(crate) fn transfer(capabilities: &[&'static str]) -> Transfer {
    Transfer::new(format!("rdma:{}", free_address()), capabilities)
}

/// Runs `transfer`, compares the RAM, and resumes the guest on `destination`.
#[track_caller]
pub(crate) fn migrate(transfer: &Transfer, source: &mut Qemu, destination: &mut Qemu) {
    transfer.run(source, destination, PATIENCE, &Interrupt::default()).unwrap();
    assert_same_ram(source, destination);
    destination.monitor.run("cont").unwrap();
    assert_runs(destination);
}

#[track_caller]
pub(crate) fn assert_same_ram(source: &Qemu, destination: &Qemu) {
    let unlike = source.ram.pages_unlike(&destination.ram).unwrap();
    assert_eq!(unlike, [0_u64; 0], "these pages differ");
}

/// The guest runs on `destination` alone, and its RAM is the source's but for what it has written since.
#[track_caller]
pub(crate) fn assert_moved(source: &mut Qemu, destination: &mut Qemu) {
    assert_eq!(source.run_state().unwrap(), "postmigrate");
    assert_runs(destination);
    destination.monitor.run("stop").unwrap();
    assert_eq!(
        source.ram.pages_unlike_successor(&destination.ram).unwrap(),
        [0_u64; 0],
        "these pages differ"
    );
    destination.monitor.run("cont").unwrap();
}

#[track_caller]
pub(crate) fn assert_stayed(source: &mut Qemu, destination: &mut Qemu) {
    assert_runs(source);
    assert!(!has_resumed(destination), "the guest ran on both sides");
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "expected {words:?} in: {text}");
}

/// Runs `test` for all `cases` at once, for cases that mostly wait.
pub(crate) fn for_all<T: std::fmt::Debug + Send>(
    cases: impl IntoIterator<Item = T>,
    test: impl Fn(T) + Sync,
) {
    std::thread::scope(|scope| {
        for case in cases {
            std::thread::Builder::new()
                .name(format!("{case:?}"))
                .spawn_scoped(scope, || test(case))
                .unwrap();
        }
    });
}

/// Has `qemu` make an empty image at `path`, which it keeps open as the raw node `image`.
pub(crate) fn create_qcow2(qemu: &mut Qemu, path: &std::path::Path) {
    use serde_json::json;
    // An export cannot grow, so the file has room for the image's tables from the start.
    std::fs::File::create(path).unwrap().set_len(4 * MIB).unwrap();
    let node = json!({"driver": "file", "node-name": "image", "filename": path, "locking": "off"});
    qemu.monitor.call("blockdev-add", node).unwrap();
    let options = json!({"driver": "qcow2", "file": "image", "size": MIB});
    qemu.monitor.call("blockdev-create", json!({"job-id": "create", "options": options})).unwrap();
    wait_until("the image is made", || {
        qemu.monitor.run("query-jobs").unwrap()[0]["status"] == "concluded"
    });
}
