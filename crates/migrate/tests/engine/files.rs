//! Memory files. A NIC cannot pin a disk file for writing, so these always use the soft device.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use pageferry_migrate::file::{Receiver, Sender};
use pageferry_migrate::verbs::memory::{FileAccess, Memory};
use pageferry_migrate::verbs::{Device, SoftConfig};
use tempfile::TempDir;

use crate::fixture::{Hosts, MIB, Mount};

fn hosts() -> Hosts {
    Hosts::on(&Device::soft(SoftConfig::default()), Ipv4Addr::LOCALHOST.into())
}

/// The sender's and the receiver's errors.
fn copy(hosts: &Hosts, from: &Path, receiver: Receiver) -> Result<(), [String; 2]> {
    let mut sender = Sender::open(from).unwrap();
    thread::scope(|scope| {
        let received = scope.spawn(|| receiver.receive(&hosts.destination, &hosts.listener));
        match (sender.send(&hosts.source, hosts.address), received.join().unwrap()) {
            (Ok(_), Ok(_)) => Ok(()),
            (Err(one), Err(other)) => Err([one.cause().to_string(), other.to_string()]),
            other => panic!("the ends disagree: {other:?}"),
        }
    })
}

fn copy_to(from: &Path, to: &Path) -> Result<(), [String; 2]> {
    copy(&hosts(), from, Receiver::create(to, false).unwrap())
}

/// A file of `len` bytes with noise in `extents`.
fn sparse_file(path: PathBuf, len: usize, extents: &[(usize, usize)]) -> PathBuf {
    let file = File::create(&path).unwrap();
    file.set_len(len as u64).unwrap();
    for &(offset, len) in extents {
        let mut noise = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        file.write_all_at(&noise, offset as u64).unwrap();
    }
    path
}

fn allocated(path: &Path) -> u64 {
    fs::metadata(path).unwrap().blocks() * 512
}

fn names_in(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn files_of_any_length_arrive() {
    let folder = TempDir::new().unwrap();
    for len in [0, 1, 4095, 4097, 9 * MIB + 3] {
        let from = sparse_file(folder.path().join("from"), len, &[(0, len)]);
        let to = folder.path().join(len.to_string());
        copy_to(&from, &to).unwrap();
        assert!(fs::read(&from).unwrap() == fs::read(&to).unwrap(), "{len} bytes");
        assert_eq!(fs::metadata(&to).unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn holes_stay_holes_at_both_ends() {
    for (folder, len) in
        [("/dev/shm", 3 * MIB), ("/dev/shm", 40 * MIB + 1), ("/var/tmp", 40 * MIB + 1)]
    {
        let folder = TempDir::new_in(folder).unwrap();
        let extents = [(0, 1), (MIB, 70_000), (2 * MIB, 4096)];
        let (from, to) =
            (sparse_file(folder.path().join("from"), len, &extents), folder.path().join("to"));
        let before = allocated(&from);
        copy_to(&from, &to).unwrap();
        assert_eq!(allocated(&from), before);
        assert!(allocated(&to) <= 2 * before, "{} of {len} in {folder:?}", allocated(&to));
        assert!(fs::read(&from).unwrap() == fs::read(&to).unwrap());
    }
}

#[test]
fn small_holes_on_a_disk_are_not_filled_by_reading_ahead() {
    let folder = TempDir::new_in("/var/tmp").unwrap();
    let extents: Vec<_> = (0..1024).map(|n| (n << 15, 4096)).collect();
    let from = sparse_file(folder.path().join("from"), 32 * MIB, &extents);
    let to = folder.path().join("to");
    copy_to(&from, &to).unwrap();
    assert!(allocated(&to) <= allocated(&from) / 8 * 9, "{}", allocated(&to));
    assert!(fs::read(&from).unwrap() == fs::read(&to).unwrap());
}

#[test]
fn nothing_is_overwritten_unasked() {
    let folder = TempDir::new().unwrap();
    let (from, to) =
        (sparse_file(folder.path().join("from"), 9, &[(0, 9)]), folder.path().join("to"));
    let receiver = Receiver::create(&to, false).unwrap();
    fs::write(&to, "came first").unwrap();
    assert!(copy(&hosts(), &from, receiver).unwrap_err().iter().all(|why| why.contains("exists")));
    assert!(Receiver::create(&to, false).unwrap_err().to_string().contains("exists"));
    assert_eq!(fs::read(&to).unwrap(), b"came first");

    copy(&hosts(), &from, Receiver::create(&to, true).unwrap()).unwrap();
    assert_eq!((fs::read(&to).unwrap(), names_in(folder.path())), (fs::read(&from).unwrap(), 2));
}

#[test]
fn a_file_without_a_true_length_is_not_sent_as_empty() {
    let refusal = Sender::open(Path::new("/proc/meminfo")).unwrap_err();
    assert!(refusal.to_string().contains("not a regular file"), "{refusal}");
}

#[test]
fn a_link_to_a_device_is_not_replaced() {
    let folder = TempDir::new().unwrap();
    let link = folder.path().join("stdout");
    std::os::unix::fs::symlink("/dev/null", &link).unwrap();
    assert!(Receiver::create(&link, true).unwrap_err().to_string().contains("not a regular file"));
}

#[test]
fn a_file_that_is_cut_short_meanwhile_never_appears() {
    let folder = TempDir::new().unwrap();
    let from = sparse_file(folder.path().join("from"), 4 * MIB, &[(0, 4 * MIB)]);
    let (file, mut hosts) = (File::options().write(true).open(&from).unwrap(), hosts());
    hosts.source.on_progress = Some(Arc::new(move |_| file.set_len(5000).unwrap()));
    let causes = copy(&hosts, &from, Receiver::create(&folder.path().join("to"), false).unwrap());
    assert!(causes.as_ref().unwrap_err()[0].contains("changed meanwhile"), "{causes:?}");
    assert_eq!(names_in(folder.path()), 1);
}

#[test]
fn a_file_that_changes_meanwhile_never_appears() {
    let folder = TempDir::new().unwrap();
    let from = sparse_file(folder.path().join("from"), MIB, &[(0, MIB)]);
    let (file, mut hosts) = (File::options().append(true).open(&from).unwrap(), hosts());
    hosts.source.on_progress = Some(Arc::new(move |_| file.write_all_at(b"more", 0).unwrap()));
    let causes = copy(&hosts, &from, Receiver::create(&folder.path().join("to"), false).unwrap());
    assert!(causes.unwrap_err().iter().all(|why| why.contains("changed meanwhile")));
    assert_eq!(names_in(folder.path()), 1);
}

#[test]
fn a_file_that_is_written_through_a_mapping_appears_only_if_that_has_stopped() {
    for writes in [true, false] {
        let folder = TempDir::new_in("/dev/shm").unwrap();
        let from = sparse_file(folder.path().join("from"), 9 * MIB + 5, &[(MIB, MIB)]);
        let file = File::options().read(true).write(true).open(&from).unwrap();
        let guest = Memory::map_file(file, 0, 2 * MIB, FileAccess::Shared).unwrap();
        // Only the first write to a page changes the modification time.
        guest.write_at(MIB, b"first").unwrap();
        let mut hosts = hosts();
        hosts.source.on_progress = Some(Arc::new(move |_| {
            guest.write_at(MIB, if writes { b"later" } else { b"first" }).unwrap();
        }));
        let copied =
            copy(&hosts, &from, Receiver::create(&folder.path().join("to"), false).unwrap());
        assert_eq!(copied.is_err_and(|[why, _]| why.contains("changed meanwhile")), writes);
        assert_eq!(names_in(folder.path()), if writes { 1 } else { 2 });
    }
}

#[test]
fn a_full_file_system_is_an_error() {
    let Some(small) = Mount::new("tmpfs", "size=1m") else { return };
    let folder = TempDir::new().unwrap();
    let from = sparse_file(folder.path().join("from"), 16 * MIB, &[(0, 16 * MIB)]);
    let causes = copy_to(&from, &small.0.path().join("to")).unwrap_err();
    // The sender hears why only if the connection outlasts the fault.
    let folder = small.0.path().to_str().unwrap();
    assert!(
        causes[1].contains(&format!("the disk is full: there is no space for {folder}")),
        "{causes:?}"
    );
    assert_eq!(names_in(small.0.path()), 0);
}

#[test]
fn hugetlbfs_keeps_holes_and_running_out_of_pages_is_an_error() {
    let Some(huge) = Mount::huge(10) else { return };
    let (folder, at) = (TempDir::new().unwrap(), |name| huge.0.path().join(name));
    let from = sparse_file(folder.path().join("from"), 64 * MIB, &[(5, 9), (41 * MIB, MIB)]);
    copy_to(&from, &at("first")).unwrap();
    copy_to(&at("first"), &at("second")).unwrap();
    assert_eq!([allocated(&at("first")), allocated(&at("second"))], [4 << 20; 2]);
    assert!(fs::read(&from).unwrap() == fs::read(at("second")).unwrap());

    let causes = copy_to(&from, &at("third")).unwrap_err();
    assert!(causes[1].contains("huge-page pool"), "{causes:?}");
    let odd = sparse_file(folder.path().join("odd"), 5, &[]);
    assert!(copy_to(&odd, &at("odd")).unwrap_err().iter().all(|why| why.contains("whole pages")));
    assert_eq!(names_in(huge.0.path()), 2);
}
