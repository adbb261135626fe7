//! The guest ends in the run state that its operator, or it itself, gave it, and its QEMU can do all that it could.

use pageferry_lab::{Machine, Qemu};
use pageferry_qemu::qmp::Version;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

/// A machine with a disk, which stays when its guest crashes or switches itself off.
fn with_a_disk() -> (Machine, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("image");
    create_qcow2(&mut source(&machine(), &[]), &image);
    let line = format!(
        "-drive if=virtio,id=disk,format=qcow2,file={} -device pvpanic -action shutdown=pause,panic=pause",
        image.display()
    );
    (with_arguments(&line), folder)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Stop,
    Cont,
    Suspend,
    PowerOff,
    Panic,
}

impl Change {
    /// Makes it, the last three by the port writes of a guest, and returns the run state that follows.
    fn make(self, qemu: &mut Qemu) -> &'static str {
        // Puts the ACPI registers at port 0x600, as firmware would.
        let acpi = "o /w 0xcf8 0x80000b40; o /w 0xcfc 0x601; o /w 0xcf8 0x80000b80; o /b 0xcfc 1";
        let (lines, state) = match self {
            Self::Stop => ("stop".to_owned(), "paused"),
            Self::Cont => ("cont".to_owned(), "running"),
            Self::Suspend => (format!("{acpi}; o /h 0x604 0x2400"), "suspended"),
            Self::PowerOff => (format!("{acpi}; o /h 0x604 0x2000"), "shutdown"),
            Self::Panic => ("o /b 0x505 1".to_owned(), "guest-panicked"),
        };
        for line in lines.split("; ") {
            assert_eq!(qemu.monitor.human(line).unwrap(), "");
        }
        wait_until("the run state changes", || qemu.run_state().unwrap() == state);
        state
    }
}

#[track_caller]
fn assert_disk_is_writable(qemu: &mut Qemu) {
    let answer = qemu.monitor.human(r#"qemu-io disk "write 0 512""#).unwrap();
    assert!(!answer.contains("ailed") && !answer.contains("ermission"), "{answer}");
}

/// Makes `change` in mid-copy. If `unseen`, the command gets no look at the guest until it has been sent.
fn change_in_mid_copy(change: Change, unseen: bool, wrapper: &[std::ffi::OsString]) {
    let (machine, _folder) = with_a_disk();
    let (mut source, mut first) = pair(&machine, wrapper);
    if change == Change::Cont {
        Change::Stop.make(&mut source);
    }
    let migration = start_copying(&mut source, &first);
    if unseen {
        halt(migration.pid(), Signal::STOP);
    }
    let state = change.make(&mut source);
    let stays = change == Change::Suspend && source.monitor.version() < Version::new(9, 0);
    if unseen || !stays {
        lift_the_limit(&mut source);
    }
    if unseen {
        wait_for_both(&mut source, &mut first);
        signal(migration.pid(), Signal::CONT);
    }
    if stays {
        let report = migration.end().expect("stayed");
        assert_says(&report["reason"], "suspended");
        assert_eq!(report["run_state"], source.run_state().unwrap());
        return assert!(!has_resumed(&mut first));
    }
    assert_eq!(migration.end().expect("moved")["run_state"], state);
    assert_eq!(first.run_state().unwrap(), state);
    assert_disk_is_writable(&mut first);

    let mut second = destination(&machine, wrapper);
    assert_eq!(Migration::start(&first, &second, &[]).end().expect("moved")["run_state"], state);
    assert_eq!(second.run_state().unwrap(), state);
    assert_disk_is_writable(&mut second);
}

const CHANGES: [Change; 5] =
    [Change::Stop, Change::Cont, Change::Suspend, Change::PowerOff, Change::Panic];

#[test]
fn the_guest_arrives_in_the_state_that_it_had_at_switchover_and_can_move_on() {
    for_all(CHANGES, |change| change_in_mid_copy(change, false, &soft(&[])));
}

#[test]
fn so_it_does_if_the_command_never_saw_that_state() {
    for_all(CHANGES, |change| change_in_mid_copy(change, true, &soft(&[])));
}

#[test]
fn so_it_does_as_an_ordinary_stream() {
    for_all(CHANGES, |change| change_in_mid_copy(change, false, &[]));
}

#[test]
fn a_paused_guest_whose_destination_is_lost_at_the_end_is_paused_and_can_move_on() {
    let (machine, _folder) = with_a_disk();
    let (mut source, mut first) = pair(&machine, &soft(&[]));
    Change::Stop.make(&mut source);
    let migration = start_copying(&mut source, &first);
    halt(migration.pid(), Signal::STOP);
    lift_the_limit(&mut source);
    wait_for_both(&mut source, &mut first);
    drop(first);
    signal(migration.pid(), Signal::CONT);
    assert_eq!(migration.end().expect("stayed")["run_state"], "paused");
    assert_disk_is_writable(&mut source);
    let second = destination(&machine, &soft(&[]));
    assert_eq!(
        Migration::start(&source, &second, &[]).end().expect("moved")["run_state"],
        "paused"
    );
}

#[test]
fn a_guest_that_takes_its_qemu_down_with_it_is_not_started_again() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let migration = start_copying(&mut source, &destination);
    for line in [
        "/w 0xcf8 0x80000b40",
        "/w 0xcfc 0x601",
        "/w 0xcf8 0x80000b80",
        "/b 0xcfc 1",
        "/h 0x604 0x2000",
    ] {
        let _ = source.monitor.human(&format!("o {line}"));
    }
    assert_says(&migration.end().expect("in-doubt")["reason"], "shut down");
    assert!(!has_resumed(&mut destination));
}

#[test]
fn a_snapshot_can_be_loaded_after_stayed_and_after_moved() {
    let (machine, _folder) = with_a_disk();
    let (mut source, first) = pair(&machine, &soft(&[]));
    assert_eq!(source.monitor.human("savevm before").unwrap(), "");
    let migration = start_copying(&mut source, &first);
    signal(migration.pid(), Signal::TERM);
    assert_eq!(migration.end().report()["outcome"], "stayed");
    assert_eq!(source.monitor.human("loadvm before").unwrap(), "");

    let mut second = destination(&machine, &soft(&[]));
    Migration::start(&source, &second, &[]).end().expect("moved");
    assert_eq!(second.monitor.human("loadvm before").unwrap(), "");
    assert_runs(&mut second);
}
