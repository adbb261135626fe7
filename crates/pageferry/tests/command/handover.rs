//! Each of the three processes is killed or frozen at each stage, and the guest never runs twice.

use std::process::Command;

use pageferry_lab::{Machine, Qemu};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The destination listens, and the source is about to be told to connect.
    Connecting,
    Copying,
    /// The source has just stopped the guest. What follows is a race, so several outcomes are right.
    Switchover,
    /// Both sides have completed, and `pageferry migrate` has not noticed yet.
    Loaded,
    /// `cont` is on its way to the destination.
    Resuming,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Source,
    Destination,
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
}

fn cases() -> impl Iterator<Item = (Stage, Fault)> {
    let stages =
        [Stage::Connecting, Stage::Copying, Stage::Switchover, Stage::Loaded, Stage::Resuming];
    stages.into_iter().flat_map(|stage| [(stage, Fault::Kill), (stage, Fault::Freeze)])
}

/// What outlives the processes of one case.
struct Scene {
    address: String,
    /// Whichever side runs the guest has to get the lock on it.
    disk: NamedTempFile,
}

impl Scene {
    fn new() -> Self {
        let disk = NamedTempFile::new().unwrap();
        disk.as_file().set_len(MIB).unwrap();
        Self { address: free_address(), disk }
    }
}

fn inflict(fault: Fault, pid: u32) {
    halt(pid, if fault == Fault::Kill { Signal::KILL } else { Signal::STOP });
}

/// Starts a migration, brings it to `stage`, and inflicts `fault` on `victim`.
fn strike(scene: &Scene, stage: Stage, fault: Fault, victim: Victim) -> (Qemu, Qemu, Migration) {
    let Scene { address, disk } = scene;
    let drive = format!("if=virtio,format=raw,file.locking=on,file={}", disk.path().display());
    let machine = Machine { extra_arguments: vec!["-drive".into(), drive], ..machine() };
    // Only a frozen QEMU has to be waited out. In the other cases a slow host must not look like one.
    let stalls = fault == Fault::Freeze && victim != Victim::Command;
    let timeout = if stalls { "--stall-timeout=3s" } else { "--stall-timeout=15s" };
    let (mut source, mut destination) = pair(&machine, &soft(&[timeout]));
    let (mut from, mut to, mut hold) = (source.spare_monitor(), destination.spare_monitor(), None);
    match stage {
        Stage::Connecting => from = hold.insert(Hold::at(&source, "migrate")).monitor.clone(),
        Stage::Resuming => to = hold.insert(Hold::at(&destination, "cont")).monitor.clone(),
        _ => {}
    }
    let slow = matches!(stage, Stage::Copying | Stage::Switchover | Stage::Loaded);
    let options = [
        "--json",
        "--address",
        address,
        timeout,
        if slow { "--bandwidth=1MiB/s" } else { "--bandwidth=1Tbit" },
    ];
    let migration = Migration::between(&from, &to, &options);
    let victim = match victim {
        Victim::Source => source.pid(),
        Victim::Destination => destination.pid(),
        Victim::Command => migration.pid(),
    };

    match &hold {
        Some(hold) => hold.wait(),
        None => wait_for_copying(&mut source),
    }
    if stage == Stage::Loaded {
        inflict(Fault::Freeze, migration.pid());
        lift_the_limit(&mut source);
        wait_for_both(&mut source, &mut destination);
    } else if stage == Stage::Switchover {
        lift_the_limit(&mut source);
        wait_for_event(&mut source, "STOP");
    }
    inflict(fault, victim);
    if victim != migration.pid() {
        signal(migration.pid(), Signal::CONT);
    }
    if let Some(hold) = hold.filter(|_| (victim, fault) != (migration.pid(), Fault::Kill)) {
        hold.release();
    }
    (source, destination, migration)
}

/// Pastes into a shell the advised command that resumes `qemu`.
fn resume_as_advised(report: &Value, monitor: &std::path::Path) {
    let mut lines = report["advice"].as_array().unwrap().iter().filter_map(Value::as_str);
    let name = monitor.parent().unwrap().file_name().unwrap().to_str().unwrap();
    let command = lines.find(|line| line.contains(r#""cont""#) && line.contains(name)).unwrap();
    assert!(
        Command::new("sh").args(["-c", command]).output().unwrap().status.success(),
        "{command}"
    );
}

#[test]
fn the_guest_stays_when_the_destination_is_lost_before_it_is_resumed() {
    for_all(cases(), |(stage, fault)| {
        let scene = Scene::new();
        let (mut source, mut destination, migration) =
            strike(&scene, stage, fault, Victim::Destination);
        let ended = migration.end();
        signal(destination.pid(), Signal::CONT);
        match (stage, ended.status) {
            (Stage::Resuming, _) | (Stage::Switchover, Some(3)) => {
                assert_says(&ended.expect("in-doubt")["reason"], "told to resume");
                assert_eq!(source.run_state().unwrap(), "postmigrate");
            }
            (Stage::Switchover, Some(0)) => assert_eq!(source.run_state().unwrap(), "postmigrate"),
            _ => {
                assert_says(&ended.expect("stayed")["reason"], "destination");
                assert_stayed(&mut source, &mut destination);
            }
        }
    });
}

#[test]
fn the_guest_moves_when_the_source_is_lost_only_if_all_of_it_has_arrived() {
    for_all(cases(), |(stage, fault)| {
        let scene = Scene::new();
        let (mut source, mut destination, migration) = strike(&scene, stage, fault, Victim::Source);
        let ended = migration.end();
        signal(source.pid(), Signal::CONT);
        if matches!(
            (stage, ended.status),
            (Stage::Loaded | Stage::Resuming, _) | (Stage::Switchover, Some(0))
        ) {
            ended.expect("moved");
            assert_runs(&mut destination);
            assert!(!has_resumed(&mut source), "the guest ran on both sides");
        } else {
            assert_says(&ended.expect("in-doubt")["advice"], "socat");
            assert!(!has_resumed(&mut destination));
        }
    });
}

#[test]
fn a_command_that_is_lost_leaves_the_guest_running_or_a_handover_that_can_be_finished() {
    for_all(cases(), |(stage, fault)| {
        let scene = Scene::new();
        let (mut source, mut destination, migration) =
            strike(&scene, stage, fault, Victim::Command);
        if (stage, fault) == (Stage::Connecting, Fault::Kill) {
            Migration::start(&source, &destination, &["--address", &scene.address])
                .end()
                .expect("moved");
            return assert_moved(&mut source, &mut destination);
        }
        if fault == Fault::Kill && matches!(stage, Stage::Copying | Stage::Switchover) {
            let mut status = Value::Null;
            wait_until("the copy ends", || {
                status = source.monitor.run("query-migrate").unwrap()["status"].take();
                ["completed", "cancelled", "failed"].iter().any(|end| status == *end)
            });
            if stage == Stage::Copying || status != "completed" {
                wait_until("the settings are back", || {
                    settings(&mut source)[1]["max-bandwidth"] == 128 * MIB
                });
                if stage == Stage::Switchover && source.run_state().unwrap() == "postmigrate" {
                    let again = Migration::start(&source, &destination, &[]).end();
                    return assert_says(&again.expect("stayed")["reason"], "resume it with `cont`");
                }
                return assert_stayed(&mut source, &mut destination);
            }
        }
        lift_the_limit(&mut source);
        wait_for_both(&mut source, &mut destination);
        if fault == Fault::Freeze {
            signal(migration.pid(), Signal::CONT);
            migration.end().expect("moved");
        } else {
            let again = Migration::start(&source, &destination, &[]).end();
            if (stage, again.status) == (Stage::Switchover, Some(0)) {
                // The first command's `cont` was quicker than the signal.
                again.expect("moved");
            } else {
                assert!(stage == Stage::Switchover || !has_resumed(&mut destination));
                resume_as_advised(&again.expect("in-doubt"), &destination.spare_monitor());
            }
        }
        assert_moved(&mut source, &mut destination);
    });
}

#[test]
fn the_source_takes_the_guest_back_when_the_destination_refuses_to_run_it() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let to = MonitorRelay::start(&destination, |command| {
        (command == "cont").then_some("Failed to get lock")
    });
    let report =
        Migration::between(&source.spare_monitor(), &to, &["--json"]).end().expect("stayed");
    assert_eq!(report["destination"]["error"], "Failed to get lock");
    assert_stayed(&mut source, &mut destination);
}

#[test]
fn the_source_is_not_resumed_when_the_address_led_to_another_qemu() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let (mut stranger, address) =
        (crate::support::destination(&machine(), &soft(&[])), free_address());
    stranger.monitor.call("migrate-incoming", json!({"uri": format!("rdma:{address}")})).unwrap();
    let listen = free_address();
    let options = ["--address", &address, "--listen", &listen, "--stall-timeout=3s"];
    let refused = Migration::start(&source, &destination, &options).end();
    assert_says(&refused.expect("stayed")["reason"], "something other than the destination");
    // The path to a destination that already listens cannot be tried.
    destination.monitor.call("migrate-incoming", json!({"uri": format!("rdma:{listen}")})).unwrap();
    assert_says(
        &Migration::start(&source, &destination, &options).end().expect("in-doubt")["advice"],
        "Another QEMU",
    );
    assert_moved(&mut source, &mut stranger);
}

#[test]
fn an_advised_command_works_whatever_the_monitor_is_called() {
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    Migration::start(&source, &destination, &[]).end().expect("moved");
    drop(destination);
    let odd = source.folder().join("it's, a \"vm\": $(x) !! [é]\\");
    std::os::unix::fs::symlink(source.spare_monitor(), &odd).unwrap();
    resume_as_advised(
        &Migration::between(&odd, "gone".as_ref(), &["--json"]).end().expect("in-doubt"),
        &odd,
    );
    assert_runs(&mut source);
}
