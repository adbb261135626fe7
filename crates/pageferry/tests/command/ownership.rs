//! `pageferry migrate` beside a second command, an operator and lost events: it acts only on its own migration.

use std::path::Path;

use pageferry_lab::Qemu;
use pageferry_qemu::qmp::capabilities;
use rustix::process::Signal;

use crate::support::*;

/// A guest whose QEMU has a further monitor, at `second` in its folder.
fn shared_source() -> Qemu {
    source(&with_arguments("-qmp unix:second,server=on,wait=off"), &soft(&[]))
}

fn second_command(source: &Qemu, destination: &Qemu, options: &[&str]) -> Migration {
    let (from, to) = (source.folder().join("second"), destination.spare_monitor());
    Migration::between(&from, &to, &[options, &["--json"]].concat())
}

#[test]
fn a_command_that_was_held_up_leaves_a_guest_alone_that_another_has_moved() {
    for_all(["query-memory-devices", "migrate-set-capabilities", "migrate"], |held_at| {
        let mut source = shared_source();
        let [mut ours, mut theirs] = [(); 2].map(|()| destination(&machine(), &soft(&[])));
        let hold = Hold::at(&source, held_at);
        let options = ["--json", "--stall-timeout=30s"];
        let late = Migration::between(&hold.monitor, &ours.spare_monitor(), &options);
        hold.wait();
        second_command(&source, &theirs, &[]).end().expect("moved");
        hold.release();
        assert_says(&late.end().expect("in-doubt")["reason"], "already sent");
        assert!(!has_resumed(&mut source) && !has_resumed(&mut ours));
        assert_moved(&mut source, &mut theirs);
    });
}

#[test]
fn the_loser_of_two_commands_does_not_disturb_the_winner() {
    let mut source = shared_source();
    let before = settings(&mut source);
    let [ours, mut theirs] = [(); 2].map(|()| destination(&machine(), &soft(&[])));
    let hold = Hold::at(&source, "migrate-set-capabilities");
    let options = ["--json", "--stall-timeout=30s"];
    let loser = Migration::between(&hold.monitor, &ours.spare_monitor(), &options);
    hold.wait();
    let winner = second_command(&source, &theirs, &["--bandwidth=1MiB/s"]);
    wait_for_copying(&mut source);
    hold.release();
    assert_says(&loser.end().expect("in-doubt")["reason"], "already migrating");
    assert_eq!(settings(&mut source)[1]["max-bandwidth"], MIB);
    lift_the_limit(&mut source);
    winner.end().expect("moved");
    assert_moved(&mut source, &mut theirs);
    assert_eq!(settings(&mut source), before);
}

/// Starts a slow copy, with `events` switched off at the last moment unless `events_on`.
fn start_with_events(source: &mut Qemu, to: &Path, events_on: bool) -> Migration {
    let hold = Hold::at(source, "migrate");
    let migration = Migration::between(&hold.monitor, to, &["--json", "--bandwidth=1MiB/s"]);
    hold.wait();
    source.monitor.call("migrate-set-capabilities", capabilities([("events", events_on)])).unwrap();
    hold.release();
    wait_for_copying(source);
    migration
}

#[test]
fn a_migration_that_has_taken_the_place_of_ours_is_not_taken_for_it() {
    for_all([true, false], |events_on| {
        let (mut source, ours) = pair(&machine(), &soft(&[]));
        let migration = start_with_events(&mut source, &ours.spare_monitor(), events_on);
        halt(migration.pid(), Signal::STOP);
        source.monitor.run("migrate_cancel").unwrap();
        wait_until("QEMU has cleaned up", || {
            !source.monitor.run("query-yank").unwrap().to_string().contains("migration")
        });
        let mut theirs = destination(&machine(), &soft(&[]));
        let other = transfer(PIN_ALL);
        other.listen(&mut theirs).unwrap();
        lift_the_limit(&mut source);
        source.monitor.call("migrate", serde_json::json!({"uri": other.uri})).unwrap();
        wait_for_both(&mut source, &mut theirs);
        theirs.monitor.run("cont").unwrap();
        signal(migration.pid(), Signal::CONT);
        migration.end().expect("in-doubt");
        assert_moved(&mut source, &mut theirs);
    });
}

#[test]
fn lost_events_change_no_outcome() {
    for_all([false, true], |interrupted| {
        let (mut source, mut destination) = pair(&machine(), &soft(&[]));
        let no_events = |line: String| (!line.contains(r#""event":"#)).then_some(line);
        let to = MonitorRelay::rewriting(&destination, |_| None, no_events);
        let migration = start_with_events(&mut source, &to, false);
        if interrupted {
            signal(migration.pid(), Signal::INT);
            assert_eq!(migration.end().status, Some(130));
            assert_stayed(&mut source, &mut destination);
        } else {
            lift_the_limit(&mut source);
            migration.end().expect("moved");
            assert_moved(&mut source, &mut destination);
        }
    });
}

#[test]
fn a_source_that_the_operator_resumes_during_the_handover_keeps_the_guest() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let migration = start_copying(&mut source, &destination);
    halt(migration.pid(), Signal::STOP);
    lift_the_limit(&mut source);
    wait_for_both(&mut source, &mut destination);
    source.monitor.run("cont").unwrap();
    signal(migration.pid(), Signal::CONT);
    assert_says(&migration.end().expect("stayed")["reason"], "another client resumed");
    assert_stayed(&mut source, &mut destination);
}

#[test]
fn a_source_that_is_resumed_while_our_cont_is_on_its_way_is_stopped_again() {
    let (mut source, destination) = pair(&machine(), &soft(&[]));
    let hold = Hold::at(&destination, "cont");
    let migration = Migration::between(&source.spare_monitor(), &hold.monitor, &["--json"]);
    hold.wait();
    source.monitor.run("cont").unwrap();
    hold.release();
    assert_says(&migration.end().expect("in-doubt")["reason"], "ran on both");
    assert_eq!(source.run_state().unwrap(), "paused");
}

#[test]
fn a_destination_that_waits_for_its_disk_is_waited_for_until_ctrl_c() {
    for_all([false, true], |interrupted| {
        let folder = tempfile::tempdir().unwrap();
        let [image, socket] = ["image", "nbd"].map(|name| folder.path().join(name));
        let mut storage = source(&machine(), &[]);
        create_qcow2(&mut storage, &image);
        let address = serde_json::json!({"addr": {"type": "unix", "data": {"path": socket}}});
        storage.monitor.call("nbd-server-start", address).unwrap();
        let export =
            serde_json::json!({"type": "nbd", "id": "e", "node-name": "image", "writable": true});
        storage.monitor.call("block-export-add", export).unwrap();
        let drive = format!(
            "-drive if=virtio,format=qcow2,file=nbd+unix:///image?socket={}",
            socket.display()
        );
        let (mut source, mut destination) = pair(&with_arguments(&drive), &soft(&[]));

        let hold = Hold::at(&destination, "cont");
        let options = ["--json", "--stall-timeout=2s"];
        let migration = Migration::between(&source.spare_monitor(), &hold.monitor, &options);
        hold.wait();
        halt(storage.pid(), Signal::STOP);
        hold.release();
        wait_until("it says what it waits for", || migration.stderr().contains("guest's disks"));
        if interrupted {
            signal(migration.pid(), Signal::INT);
            assert_says(&migration.end().expect("in-doubt")["reason"], "told to resume");
            signal(storage.pid(), Signal::CONT);
        } else {
            std::thread::sleep(std::time::Duration::from_secs(3));
            signal(storage.pid(), Signal::CONT);
            migration.end().expect("moved");
        }
        assert_moved(&mut source, &mut destination);
    });
}
