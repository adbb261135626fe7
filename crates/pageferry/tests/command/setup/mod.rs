//! `pageferry setup libvirt`: its files below a temporary root, and real QEMUs under its wrapper.

mod host;
mod relay;

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use pageferry_host::config;
use pageferry_lab::Machine;
use pageferry_qemu::xml::{Confinement, Definition, UNREACHABLE_LIMIT_KIB};
use proptest::prelude::*;

use self::host::{Host, QEMU};
use crate::support::*;

const KEY: &[&str] = &["--key", "key"];
const CONFIG: &str = "etc/pageferry/libvirt.conf";
const AWKWARD: &str = "it's \"$(exit 7)\" & <b #c";

#[test]
fn it_is_shown_then_done_once_then_undone_exactly() {
    let host = Host::named("host");
    host.add_guest("1", "idle", QEMU, &["defined"]);
    host.add_guest("2", "busy one", QEMU, &["defined", "running"]);
    host.add_guest("3", "fleeting", QEMU, &["running"]);
    host.add_guest("4", "broken", "usr/bin/missing", &["defined"]);
    let before = host.snapshot();

    let shown = host.setup(&["--key", "key", "--dry-run"]);
    assert_eq!(host.snapshot(), before);
    let done = host.setup(KEY);
    assert_eq!(shown.split_once('\n').unwrap().1, done.split_once('\n').unwrap().1);
    assert_says(host.read("libvirt/defined/1"), host.wrapper(QEMU).to_str().unwrap());
    assert_says(&done, "qemu+ssh://HOST/system -- 'busy one' fleeting\n");
    assert_says(&done, "virsh memtune --domain idle --hard-limit 1PiB --config\n");
    assert_says(&done, "broken was left alone");
    assert!(!done.contains("shutdown"));
    let key = host.path("etc/pageferry/libvirt.key").metadata().unwrap();
    assert_eq!((key.mode() & 0o777, key.gid()), (0o640, Host::qemu_group()));
    assert_eq!(host.path("etc/pageferry").metadata().unwrap().mode() & 0o777, 0o755);

    let installed = host.snapshot();
    assert_says(host.setup(KEY), "Nothing to change");
    assert_says(host.setup(&["--undo", "--dry-run"]), "redefine idle");
    assert_eq!(host.snapshot(), installed);
    fs::write(host.path("libvirt/running/1"), host.read("libvirt/defined/1")).unwrap();
    assert_says(
        host.setup(&["--insecure"]),
        "started anew:\n    pageferry evacuate --to qemu+ssh://HOST/system idle\n",
    );
    assert_says(
        host.setup(&["--undo"]),
        "needs --insecure:\n    pageferry evacuate --to qemu+ssh://HOST/system idle\n",
    );
    fs::remove_file(host.path("libvirt/running/1")).unwrap();
    assert_eq!(host.snapshot(), before);
    assert_eq!(host.setup(&["--undo"]), "Nothing to change.\n");
}

#[test]
fn awkward_paths_and_arguments_stay_text() {
    let host = Host::named(AWKWARD);
    let emulator = format!("usr/{AWKWARD}");
    symlink("/bin/echo", host.path(&emulator)).unwrap();
    host.add_guest("1", AWKWARD, &emulator, &["defined"]);
    let before = host.snapshot();
    host.setup(KEY);
    let guest = Definition::parse(&host.read("libvirt/defined/1")).unwrap();
    assert_eq!(guest.emulator, host.wrapper(&emulator).to_str().unwrap());
    let output = Command::new(guest.emulator).args(["--config", AWKWARD]).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        format!("--config {AWKWARD}\n"),
        "{output:?}"
    );
    host.setup(&["--undo"]);
    assert_eq!(host.snapshot(), before);
}

#[test]
fn bad_input_changes_nothing() {
    let host = Host::named("host");
    assert_says(host.refusal(&[], 2), "--insecure");
    assert_says(host.refusal(&["--key", "missing"], 1), "pageferry keygen");
    assert_says(host.refusal(&["--insecure", "--guest", "nobody"], 2), "no guest \"nobody\"");
    assert_says(host.refusal(&["--insecure", "--emulator", "/bin/../bin/sh"], 2), "full path");
    fs::create_dir(host.path("etc/pageferry")).unwrap();
    fs::write(host.path("etc/pageferry/libvirt.key"), "somebody's").unwrap();
    assert_says(host.refusal(KEY, 1), "libvirt.key is in the way");
    fs::write(host.path(CONFIG), "format = 2").unwrap();
    assert_says(host.refusal(KEY, 1), "format \"2\"");
    fs::write(host.path(CONFIG), "format = 1\nlames = 2").unwrap();
    assert_says(host.refusal(KEY, 1), "--lames");
}

#[test]
fn the_operators_settings_and_files_are_kept() {
    let host = Host::named("host");
    host.add_guest("1", "chosen", QEMU, &["defined"]);
    host.add_guest("2", "other", QEMU, &["defined"]);
    host.setup(&["--key", "key", "--guest", "chosen"]);
    assert!(host.read("libvirt/defined/1").contains("/wrap/"));
    assert!(!host.read("libvirt/defined/2").contains("/wrap/"));
    assert!(!host.wrapper(QEMU).with_extension("adopts").exists());

    fs::remove_file(host.path(QEMU)).unwrap();
    symlink("/usr/bin/env", host.path(QEMU)).unwrap();
    fs::write(host.path(CONFIG), host.read(CONFIG) + "lanes = 3\r\n").unwrap();
    host.setup(&["--insecure"]);
    let environment =
        String::from_utf8(Command::new(host.wrapper(QEMU)).output().unwrap().stdout).unwrap();
    assert_says(&environment, "PAGEFERRY_LANES=3\n");
    assert_says(&environment, "PAGEFERRY_INSECURE=1\n");
    assert_says(&environment, host.path("usr/local/lib/pageferry/libpageferry-").to_str().unwrap());

    fs::write(host.path("etc/pageferry/notes"), "mine").unwrap();
    assert_says(host.setup(&["--undo"]), "etc/pageferry stays");
    assert_eq!(host.read("etc/pageferry/notes"), "mine");
}

/// Runs the commands that load the security rules.
fn follow(advice: &str) {
    let commands = advice.split_once("set up again:\n").unwrap().1;
    assert!(Command::new("sh").args(["-ec", commands]).status().unwrap().success());
}

#[test]
fn apparmor_rules_go_where_this_libvirt_reads_them() {
    const ABSTRACTION: &str = "etc/apparmor.d/abstractions/libvirt-qemu";
    const UPSTREAM: &str = "  include if exists <abstractions/libvirt-qemu.d>\n";
    const DEBIAN: &str = "  #include <local/abstractions/libvirt-qemu>\n";
    let host_with = |abstraction: &str| {
        let host = Host::named("host");
        host.add_guest("1", "guest", QEMU, &["defined"]);
        host.confine("apparmor");
        fs::create_dir_all(host.path("etc/apparmor.d/abstractions")).unwrap();
        fs::write(host.path(ABSTRACTION), abstraction).unwrap();
        follow(&host.setup(KEY));
        host
    };
    for (abstraction, file) in [
        (UPSTREAM, "abstractions/libvirt-qemu.d/pageferry"),
        (&format!("{DEBIAN}{UPSTREAM}"), "abstractions/libvirt-qemu.d/pageferry"),
        (&format!("{DEBIAN}# {UPSTREAM}"), "local/abstractions/libvirt-qemu"),
        ("/dev/kvm rw,\n", "abstractions/libvirt-qemu"),
    ] {
        let host = host_with(abstraction);
        assert_says(host.read(&format!("etc/apparmor.d/{file}")), "pageferry/apparmor-guest");
        assert_says(host.setup(&[]), "redefine guest");
        assert_says(host.setup(&["--undo"]), &format!("{file}\n"));
    }

    // Rules in Debian's place count for as long as an upgraded libvirt reads them.
    let host = host_with(DEBIAN);
    fs::write(host.path(ABSTRACTION), format!("{UPSTREAM}{DEBIAN}")).unwrap();
    assert_says(host.setup(&[]), "redefine guest");
    fs::write(host.path(ABSTRACTION), UPSTREAM).unwrap();
    assert_says(host.setup(&[]), "libvirt-qemu.d/pageferry");
    assert_says(host.setup(&["--undo"]), "local/abstractions/libvirt-qemu\n");
}

#[test]
fn our_hard_limit_comes_and_goes_and_the_operators_stays() {
    for (memtune, limit) in [
        ("", Some(UNREACHABLE_LIMIT_KIB)),
        ("<memtune/>", Some(UNREACHABLE_LIMIT_KIB)),
        ("<memtune><soft_limit>5</soft_limit></memtune>", Some(UNREACHABLE_LIMIT_KIB)),
        ("<memtune><hard_limit>7</hard_limit></memtune>", Some(7)),
        ("<memtune><swap_hard_limit>9</swap_hard_limit></memtune>", None),
    ] {
        let xml = format!(
            "<d><name>a</name><memory>1</memory>{memtune}<devices><emulator/></devices></d>"
        );
        let before = Definition::parse(&xml).unwrap();
        let with = Definition::parse(&before.rewritten("/w", true)).unwrap();
        assert_eq!(with.hard_limit_kib, limit, "{}", with.xml());
        assert_eq!(with.xml().contains("soft_limit"), memtune.contains("soft_limit"));
        let without = Definition::parse(&with.rewritten("/e", false)).unwrap();
        assert_eq!(without.hard_limit_kib, before.hard_limit_kib);
    }
}

#[test]
fn a_guest_that_rdma_cannot_carry_is_left_alone() {
    let host = Host::named("host");
    host.add_guest("1", "elastic", QEMU, &["defined"]);
    let device = "<memory model='virtio-mem'/></devices>";
    let xml = host.read("libvirt/defined/1").replace("</devices>", device);
    fs::write(host.path("libvirt/defined/1"), &xml).unwrap();
    assert_says(host.setup(KEY), "elastic was left alone");
    assert_eq!(host.read("libvirt/defined/1"), xml);
}

#[test]
fn a_guest_boots_without_the_key_file_but_keeps_to_it() {
    let host = Host::named("host");
    fs::remove_file(host.path(QEMU)).unwrap();
    symlink("/usr/bin/env", host.path(QEMU)).unwrap();
    host.setup(KEY);
    let key = host.path("etc/pageferry/libvirt.key");
    fs::remove_file(&key).unwrap();
    let output = Command::new(host.wrapper(QEMU)).output().unwrap();
    assert_says(String::from_utf8_lossy(&output.stderr), "cannot read the key file");
    let environment = String::from_utf8_lossy(&output.stdout);
    assert_says(&environment, &format!("PAGEFERRY_KEY_FILE={}\n", key.display()));
    assert_says(&environment, "PAGEFERRY_INSECURE=0\n");
}

#[test]
fn no_guest_is_left_with_an_emulator_that_cannot_run() {
    let host = Host::named("host");
    host.add_guest("1", "guest", QEMU, &["defined"]);
    let original = host.read("libvirt/defined/1");
    host.confine("apparmor");
    let advice = host.setup(KEY);
    assert_eq!(host.read("libvirt/defined/1"), original);

    follow(&advice);
    assert_says(host.setup(&[]), "redefine guest");

    fs::write(host.path("libvirt/refuse"), "error: disk full").unwrap();
    assert_says(
        host.refusal(&["--undo"], 1),
        "cannot redefine guest: `virsh define` failed: disk full",
    );
}

#[test]
fn qemu_migrates_there_and_back_under_the_wrapper_and_libvirts_sandbox() {
    let host = Host::named("host");
    let mut machine = machine();
    fs::remove_file(host.path(QEMU)).unwrap();
    symlink(&machine.qemu, host.path(QEMU)).unwrap();
    host.setup(KEY);
    let sandbox = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
    machine.extra_arguments.extend(["-sandbox".into(), sandbox.into()]);
    let machine = Machine { qemu: host.wrapper(QEMU), ..machine };

    let mut here = source(&machine, &[]);
    for _ in 0..2 {
        let mut there = destination(&machine, &[]);
        let report = Migration::start(&here, &there, &[]).end().expect("moved");
        assert_says(report, "encrypted");
        assert_moved(&mut here, &mut there);
        here = there;
    }
}

const PIECES: &[&str] = &[
    "format = 1\n",
    "key",
    "insecure",
    "=",
    "\"",
    "'",
    " #",
    "\r\n",
    "\u{feff}",
    "<a>",
    "</a>",
    "&amp;",
    "<!--",
    "]]>",
    "é",
    "\t",
];

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_survives_the_parsers(pieces in prop::collection::vec(prop::sample::select(PIECES), 0..12)) {
        let text = pieces.concat();
        prop_assert!(Definition::parse(&text).is_err() && Confinement::parse(&text).is_err());
        if let Ok(options) = config::parse(&config::with_security(&format!("format = 1\n{text}"), Some("/k"))) {
            let is_security = |option: &&String| option.starts_with("--key=") || *option == "--insecure";
            prop_assert_eq!(options.iter().filter(is_security).collect::<Vec<_>>(), ["--key=/k"]);
        }
        let xml = "<domain><name>a</name><memory>1</memory><devices><emulator/></devices></domain>";
        let changed = Definition::parse(xml).unwrap().rewritten(&text, false);
        prop_assert_eq!(Definition::parse(&changed).unwrap().emulator, text);
    }
}
