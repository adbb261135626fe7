//! A QEMU that is short of threads or address space keeps its guest: we make do, or refuse.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pageferry_lab::{Machine, Qemu};
use pageferry_qemu::interrupt::Interrupt;

use crate::support::*;

/// As libvirt starts it.
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// A number in `/proc/PID/status`.
fn status(qemu: &Qemu, key: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", qemu.pid())).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

/// Runs `prlimit` on `qemu` as its own user, which needs no privilege.
fn set_limit(qemu: &Qemu, soft_limit: &str) {
    let user = status(qemu, "Uid:").to_string();
    let mut command = Command::new("setpriv");
    command.args(["--reuid", &user, "prlimit", "--pid", &qemu.pid().to_string(), soft_limit]);
    assert!(command.status().unwrap().success());
}

/// Leaves each end in turn `few` and then `enough` of a resource, by means of `leave`. With
/// `few`, that QEMU must name `limit`; with `enough` for fewer threads than usual, the guest moves.
fn check(
    launcher: &[OsString],
    limit: &str,
    [few, enough]: [&[u64]; 2],
    leave: impl Fn(&Qemu, u64),
) {
    let extra_arguments = vec!["-sandbox".into(), SANDBOX.into()];
    let machine = Machine { extra_arguments, ..machine() };
    let (plain, limited) = (soft(&[]), [&soft(&[]), launcher].concat());
    for at_source in [true, false] {
        let [here, there] = if at_source { [&limited, &plain] } else { [&plain, &limited] };
        let (mut source, new_destination) =
            (source(&machine, here), || destination(&machine, there));
        for &spare in few {
            let mut destination = new_destination();
            leave(if at_source { &source } else { &destination }, spare);
            let never = Interrupt::default();
            transfer(PIN_ALL).run(&mut source, &mut destination, PATIENCE, &never).unwrap_err();
            assert_says(if at_source { source.log() } else { destination.log() }, limit);
            assert_stayed(&mut source, &mut destination);
            assert_eq!(destination.run_state().unwrap(), "inmigrate");
        }
        for &spare in enough {
            let mut destination = new_destination();
            leave(if at_source { &source } else { &destination }, spare);
            migrate(&transfer(PIN_ALL), &mut source, &mut destination);
        }
    }
}

#[test]
fn qemu_keeps_some_address_space() {
    check(&[], "ulimit -v", [&[12, 18, 24, 70], &[180]], |qemu, spare_mib| {
        set_limit(qemu, &format!("--as={}:", (status(qemu, "VmSize:") << 10) + spare_mib * MIB));
    });
}

#[test]
fn qemu_keeps_some_of_its_users_threads() {
    if lacks("root", rustix::process::geteuid().is_root()) {
        return;
    }
    // A user with no other process, who may still enter our folders.
    let user = format!("--reuid={}", 1_000_000 + std::process::id());
    let launcher = [
        "setpriv",
        &user,
        "--securebits=+no_setuid_fixup",
        "--inh-caps=+dac_override",
        "--ambient-caps=+dac_override",
    ];
    check(&launcher.map(Into::into), "ulimit -u", [&[2, 4], &[5]], |qemu, spare| {
        set_limit(qemu, &format!("--nproc={}:", status(qemu, "Threads:") + spare));
    });
}

/// A cgroup that counts threads, removed when it is dropped.
struct Cgroup(PathBuf);

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn qemu_keeps_some_of_its_cgroups_threads() {
    let group = ["/sys/fs/cgroup/pids", "/sys/fs/cgroup"].into_iter().find_map(|mount| {
        fs::metadata(format!("{mount}/cgroup.procs")).ok()?;
        let group = Cgroup(format!("{mount}/pageferry-test-{}", std::process::id()).into());
        fs::create_dir(&group.0).ok()?;
        group.0.join("pids.max").exists().then_some(group)
    });
    if lacks("a cgroup with the pids controller", group.is_some()) {
        return;
    }
    let group = group.unwrap();
    check(&[], "pids.max", [&[2, 4], &[5]], |qemu, spare| {
        fs::write(group.0.join("cgroup.procs"), qemu.pid().to_string()).unwrap();
        fs::write(group.0.join("pids.max"), (status(qemu, "Threads:") + spare).to_string())
            .unwrap();
    });
}
