//! `pageferry migrate` with `ssh://` monitors, through a real sshd.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use pageferry_lab::{Link, Qemu, Shape};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::*;

fn start(sshd: &Sshd, source: &Qemu, destination: &Qemu, options: &[&str]) -> Migration {
    let (from, to) = (sshd.monitor(source), sshd.monitor(destination));
    let wrapper = [vec!["setsid".into()], sshd.client()].concat();
    Migration::under(&wrapper, &from, &to, &[options, &["--json"]].concat())
}

#[test]
fn the_far_sides_figures_are_reported_and_no_look_delays_the_handover() {
    let Some(sshd) = Sshd::on_loopback() else { return };
    for_all(["--way=rdma", "--way=tcp"], |way| {
        let (mut source, mut destination) = pair(&machine(), &soft(&[]));
        let shape = Shape { round_trip: Duration::from_millis(10), ..Shape::default() };
        let link = Link::to(sshd.address, shape).unwrap();
        let [from, to] = [&source, &destination]
            .map(|qemu| format!("ssh://{}{}", link.address(), qemu.spare_monitor().display()));
        let wrapper = [sshd.client(), vec!["PAGEFERRY_LOG=debug".into()]].concat();
        // Slow enough for a look to find the copy under way.
        let options = ["--json", way, "--bandwidth=50MiB/s"];
        let ended = Migration::under(&wrapper, from.as_ref(), to.as_ref(), &options).end();
        let report = ended.expect("moved");
        assert_moved(&mut source, &mut destination);
        if way == "--way=rdma" {
            assert!(report["wire"]["wire_bytes"].as_u64() > Some(0), "{report}");
            assert_eq!(report["destination"]["qemu_help"], true, "{report}");
        }

        let has_sent =
            |line: &&str| line.contains(&from) && line.contains(r#""status": "completed"}"#);
        let lines = ended.stderr.lines().skip_while(|line| !has_sent(line));
        let mut requests =
            lines.filter(|line| line.contains(r#""execute""#) && !line.contains("set-parameters"));
        assert_says(requests.next().unwrap(), "resume-once-loaded");
    });
}

#[test]
fn a_far_destination_that_cannot_load_the_guest_says_why() {
    let Some(sshd) = Sshd::on_loopback() else { return };
    for_all(["--way=rdma", "--way=tcp"], |way| {
        let mut source = source(&with_arguments("-device isa-serial"), &soft(&[]));
        let mut destination = destination(&machine(), &soft(&[]));
        let report = start(&sshd, &source, &destination, &[way]).end().expect("stayed");
        assert_says(&report["destination"], "'serial'");
        assert_stayed(&mut source, &mut destination);
    });
}

#[test]
fn the_guest_stays_when_a_far_destination_is_lost_before_it_is_offered_the_guest() {
    let Some(sshd) = Sshd::on_loopback() else { return };
    for_all([Signal::KILL, Signal::STOP], |how| {
        let (mut source, mut destination) = pair(&machine(), &soft(&[]));
        let migration = start(
            &sshd,
            &source,
            &destination,
            &["--bandwidth=1MiB/s", "--stall-timeout=3s", "--progress=json"],
        );
        wait_until("it has seen the copy", || migration.stderr().lines().count() > 2);
        halt(migration.pid(), Signal::STOP);
        lift_the_limit(&mut source);
        wait_for_both(&mut source, &mut destination);
        halt(destination.pid(), how);
        signal(migration.pid(), Signal::CONT);
        assert_says(&migration.end().expect("stayed")["reason"], "destination");
        signal(destination.pid(), Signal::CONT);
        assert_stayed(&mut source, &mut destination);
    });
}

#[test]
fn ctrl_c_or_a_lost_connection_leaves_the_guest_running_with_its_settings() {
    for_all([true, false], |is_ctrl_c| {
        let Some(sshd) = Sshd::on_loopback() else { return };
        let (mut source, mut destination) = pair(&machine(), &soft(&[]));
        let before = settings(&mut source);
        let migration = start(&sshd, &source, &destination, &["--bandwidth=1MiB/s"]);
        wait_for_copying(&mut source);
        if is_ctrl_c {
            let group = Pid::from_raw(migration.pid().try_into().unwrap()).unwrap();
            kill_process_group(group, Signal::INT).unwrap();
            assert_eq!(migration.end().status, Some(130));
        } else {
            signal(sshd.first_client(), Signal::KILL);
            migration.end().expect("in-doubt");
        }
        wait_until("the settings are back", || settings(&mut source) == before);
        assert_stayed(&mut source, &mut destination);
    });
}

#[test]
fn a_monitors_path_stays_text_in_the_advice_too() {
    let Some(sshd) = Sshd::on_loopback() else { return };
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let odd = source.folder().join("it's, a \"vm\": $(x) !! [é]\\");
    std::os::unix::fs::symlink(source.spare_monitor(), &odd).unwrap();
    let from = PathBuf::from(format!("ssh://{}{}", sshd.address, odd.display()));
    sshd.replace_pageferry(&format!("echo Welcome; exec {PAGEFERRY} \"$@\""));
    let run = |to: &Path| Migration::under(&sshd.client(), &from, to, &["--json"]).end();
    run(&destination.spare_monitor()).expect("moved");
    drop(destination);
    let report = run("gone".as_ref()).expect("in-doubt");
    let mut advice = report["advice"].as_array().unwrap().iter().filter_map(|line| line.as_str());
    let command = advice.find(|line| line.contains(r#""cont""#) && line.contains("ssh ")).unwrap();
    let output =
        Command::new("env").args(sshd.client()).args(["sh", "-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}");
    assert_runs(&mut source);
}

#[test]
fn what_keeps_ssh_from_the_monitor_is_named() {
    let Some(sshd) = Sshd::on_loopback() else { return };
    let source = source(&machine(), &[]);
    let refuse = |to: String, words| {
        let migration =
            Migration::under(&sshd.client(), &source.spare_monitor(), to.as_ref(), &["--json"]);
        assert_says(&migration.end().expect("stayed")["reason"], words);
    };
    refuse(format!("ssh://{}/nothing", sshd.address), "No such file");
    refuse(format!("ssh://no-such-user@{}/nothing", sshd.address), "Permission denied");
    refuse(format!("ssh://{}/nothing", free_address()), "Connection refused");
    sshd.replace_pageferry("exit 127");
    refuse(format!("ssh://{}/nothing", sshd.address), "install this release there");
}
