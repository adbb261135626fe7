//! `pageferry setup relay` below a temporary root, with a stand-in for systemctl.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use super::KEY;
use super::host::{Host, QEMU};
use crate::support::*;

const CONFIG: &str = "etc/pageferry/relay.conf";
const RULE: &str = "etc/pageferry/relay.nft";
const DROP_IN: &str = "etc/systemd/system/nftables.service.d/pageferry-relay.conf";

/// Its systemctl agrees to everything, and adds what is not a question to `calls`.
fn host_with_systemd(calls: &tempfile::NamedTempFile) -> Host {
    let mut host = Host::named("host");
    host.target = "relay";
    for folder in ["run/systemd/system", "etc/systemd/system"] {
        fs::create_dir_all(host.path(folder)).unwrap();
    }
    let script = format!("#!/bin/bash\n[[ $1 = is-* ]] || echo \"$*\" >>{:?}\n", calls.path());
    fs::write(host.path("libvirt/systemctl"), script).unwrap();
    fs::set_permissions(host.path("libvirt/systemctl"), fs::Permissions::from_mode(0o755)).unwrap();
    host
}

#[test]
fn it_is_shown_then_started_once_then_undone_exactly() {
    let calls = tempfile::NamedTempFile::new().unwrap();
    let take_calls = || (fs::read_to_string(&calls).unwrap(), fs::write(&calls, "").unwrap()).0;
    let host = host_with_systemd(&calls);
    host.add_guest("1", "guest", QEMU, &["defined", "running"]);
    let before = host.snapshot();
    assert_says(host.refusal(&[], 2), "--insecure");
    assert_says(host.refusal(&["--insecure", "--ports=1-9000"], 2), "the relay itself uses");
    assert_says(host.setup(&["--key=key", "--dry-run"]), "start    pageferry-relay.service");
    assert_eq!((host.snapshot(), take_calls()), (before.clone(), String::new()));

    assert_says(host.setup(&["--key=key", "--peers=none"]), "only receives");
    assert_says(take_calls(), "restart pageferry-relay-rule.service pageferry-relay.service");
    assert!(
        !host.read(RULE).contains("goto carry") && !host.read("libvirt/defined/1").contains("wrap")
    );
    assert_eq!(host.path("etc/pageferry/relay.key").metadata().unwrap().mode() & 0o777, 0o600);
    assert_says(host.setup(&[]), "Nothing to change");
    let other_key = keygen(&host.path("var"), "other");
    assert_says(host.setup(&["--key", &other_key]), "relay.key");
    fs::remove_file(other_key).unwrap();
    assert_eq!(take_calls(), "");

    host.setup(&["--peers=all", "--stall-timeout=30s"]);
    assert_says(take_calls(), "restart");
    assert_says(host.read(RULE), "tcp dport 49152-49215");
    assert_says(host.read("etc/systemd/system/pageferry-relay.service"), "WatchdogSec=30\n");
    assert_says(host.read(CONFIG), "relay.key");
    for step in ["ExecStartPost", "ExecReload", "ExecStopPost"] {
        assert_says(host.read(DROP_IN), &format!("\n{step}=nft --file /{RULE}\n"));
    }

    host.setup(&["--undo"]);
    assert_says(take_calls(), "disable --now");
    assert_eq!(host.snapshot(), before);
    assert_eq!(host.setup(&["--undo"]), "Nothing to change.\n");
}

#[test]
fn systemd_finds_no_fault_with_the_units() {
    if lacks("systemd-analyze", which::which("systemd-analyze").is_ok()) {
        return;
    }
    let calls = tempfile::NamedTempFile::new().unwrap();
    let host = host_with_systemd(&calls);
    host.setup(KEY);
    let units = ["pageferry-relay.service", "pageferry-relay-rule.service", "nftables.service"];
    let units = units.map(|name| format!("etc/systemd/system/{name}"));
    // The program is below the root, where systemd does not look.
    let relay = host.read(&units[0]).replace("/usr/local/libexec/pageferry/pageferry", "/bin/sh");
    fs::write(host.path(&units[0]), relay).unwrap();
    fs::write(host.path(&units[2]), "[Service]\nType=oneshot\nExecStart=/bin/sh\n").unwrap();
    let mut verify = Command::new("systemd-analyze");
    let output = verify.arg("verify").args(units.map(|unit| host.path(&unit))).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !complaints.contains("pageferry"), "{complaints}");
}

#[test]
fn setting_up_libvirt_adds_a_relay_for_its_ports_which_can_go_alone() {
    let mut host = Host::named("host");
    fs::create_dir(host.path("etc/libvirt")).unwrap();
    let ports = "#migration_port_min = 49152\nmigration_port_min = 50000 # ours\n migration_port_max=50010\n";
    fs::write(host.path("etc/libvirt/qemu.conf"), ports).unwrap();
    assert_says(host.setup(KEY), "/usr/local/libexec/pageferry/pageferry relay\n");
    assert_says(host.read(RULE), "tcp dport 50000-50010");

    host.target = "relay";
    assert_says(host.setup(&["--undo"]), "nft delete table inet pageferry");
    assert!(!host.path(CONFIG).exists() && host.wrapper(QEMU).exists());

    // As on a host that an earlier release set up: the relay takes the guests' key.
    host.target = "libvirt";
    host.setup(&[]);
    assert_eq!(host.read("etc/pageferry/relay.key"), host.read("key"));
    fs::write(host.path("etc/libvirt/qemu.conf"), "migration_port_min = 60000").unwrap();
    assert_says(host.refusal(&[], 1), "no range of ports");
}
