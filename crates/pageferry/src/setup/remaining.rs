//! What only the operator can do, or should decide.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use pageferry_qemu::virsh::Guest;
use pageferry_qemu::xml::{Confinement, Definition};

use super::apparmor;
use super::layout::{Layout, can_wrap, quoted};
use super::report::Report;

fn has_selinux_rules() -> bool {
    let modules = Command::new("semodule").arg("--list-modules").output();
    modules.is_ok_and(|list| String::from_utf8_lossy(&list.stdout).contains("pageferry"))
}

/// How to load our security rules, if libvirt needs them and they are missing.
pub(super) fn rules(layout: &Layout, confinement: &Confinement) -> Option<String> {
    let uses = |model| confinement.models.iter().any(|used| used == model);
    let system = |path: &str| quoted(&layout.system(path));
    let (model, commands) = if uses("apparmor") && !apparmor::has_rules(layout) {
        ("AppArmor", apparmor::commands(layout))
    } else if uses("selinux") && !has_selinux_rules() {
        let load = format!("semodule --install {}", quoted(&layout.installed("pageferry.cil")));
        let label =
            format!("restorecon -R {} {}", quoted(&layout.installed("")), system("/etc/pageferry"));
        ("SELinux", vec![load, label])
    } else {
        return None;
    };
    Some(format!(
        "No guest was switched, because {model} would keep it from starting. Load the rules, and set up again:\n{}",
        commands.join("\n")
    ))
}

pub(super) fn restart(name: &str) -> String {
    format!("virsh shutdown --domain {name}   # and once it is off:\nvirsh start --domain {name}")
}

/// A `hard_limit` also replaces the memlock limit that libvirt would work out. So it covers what
/// the guest locks already, one more copy of its memory for a NIC, and libvirt's own 1 GiB of slack.
fn hard_limit_mib(guest: &Definition) -> u64 {
    guest.memory_kib.div_ceil(1024) * (guest.locked_copies + 1).max(2) + 1024
}

pub(super) fn for_guest(guest: &Guest, layout: &Layout) -> Vec<String> {
    let (name, word) = (&guest.name, quoted(&guest.name));
    let is_wrapper = |emulator: &str| layout.wrapped(emulator).is_some();
    let Some(current) = guest.running.as_ref().or(guest.defined.as_ref()) else {
        return Vec::new();
    };
    let next = guest.defined.as_ref().unwrap_or(current);
    if !is_wrapper(&next.emulator) && !can_wrap(&next.emulator) {
        return vec![format!(
            "{name} was left alone: its emulator, {}, is not the full path of a file.",
            next.emulator
        )];
    }
    let mut steps = Vec::new();
    let keeps_running = guest.running.as_ref().filter(|running| is_wrapper(&running.emulator));
    let scopes = [(guest.defined.as_ref(), " --config"), (keeps_running, " --live")];
    let unlimited = scopes.iter().filter(|(xml, _)| xml.is_some_and(|xml| !xml.has_hard_limit));
    let scopes: String = unlimited.map(|(_, flag)| *flag).collect();
    if !scopes.is_empty() {
        let mebibytes = hard_limit_mib(next).max(hard_limit_mib(current));
        steps.push(format!(
            "{name} needs a hard_limit, or libvirt refuses rdma://. The kernel kills a QEMU that passes it, so be generous:\n\
             virsh memtune --domain {word} --hard-limit {mebibytes}MiB{scopes}"
        ));
    }
    if guest.running.is_some() && keeps_running.is_none() {
        steps.push(match guest.defined {
            Some(_) => format!(
                "{name} needs a new QEMU, which a reboot does not give it:\n{}",
                restart(&word)
            ),
            None => format!(
                "{name} is transient: create it again with the emulator {}.",
                layout.wrapper(&current.emulator)
            ),
        });
    }
    steps
}

/// A QEMU reads the configuration once, so it may be in clear text while the file names a key.
pub(super) fn for_old_settings(
    layout: &Layout,
    guests: &[Guest],
    report: &Report,
) -> Option<String> {
    let has_changed = report.changes.iter().any(|change| change.subject == layout.config());
    let running = guests.iter().filter_map(|guest| guest.running.as_ref());
    let wrapped = running.filter(|guest| layout.wrapped(&guest.emulator).is_some());
    let names: Vec<_> = wrapped.map(|guest| guest.name.as_str()).collect();
    (has_changed && !names.is_empty()).then(|| {
        format!("These keep their old settings, clear text included, until they are shut down and started: {}.", names.join(", "))
    })
}

pub(super) fn for_hosts(
    layout: &Layout,
    emulators: &BTreeSet<String>,
    options: &[String],
) -> Vec<String> {
    let has_key = options.iter().any(|option| option.starts_with("--key="));
    let mut steps = Vec::new();
    if !has_key && Path::new(&layout.system("/dev/infiniband")).exists() {
        steps.push(
            "For QEMU to use this host's NIC, add /dev/infiniband/rdma_cm and /dev/infiniband/uverbsN \
             to cgroup_device_acl in /etc/libvirt/qemu.conf, beside its defaults, and restart libvirt."
                .into(),
        );
    }
    let usual = layout.usual_emulators();
    let unusual = emulators.iter().filter(|emulator| !usual.contains(emulator));
    let named: String =
        unusual.map(|emulator| format!(" --emulator {}", quoted(emulator))).collect();
    let security = if has_key { "--key THE-SAME-KEY" } else { "--insecure" };
    steps.push(format!(
        "Set up every host to which these guests may move, even over TCP:\npageferry setup libvirt {security}{named}"
    ));
    steps
}

pub(super) fn after_undo(layout: &Layout) -> Vec<String> {
    let saved = "A saved image or a snapshot of a switched guest still names the wrapper: \
                 change it with `virsh managedsave-edit`, `save-image-edit` or `snapshot-edit`.";
    let files = apparmor::files_with_rules(layout).join("\n");
    let apparmor =
        format!("Remove the lines that name pageferry, which do nothing now, from:\n{files}");
    let apparmor = (!files.is_empty()).then_some(&*apparmor);
    let selinux =
        has_selinux_rules().then_some("Remove the SELinux rules:\nsemodule --remove pageferry");
    [Some(saved), apparmor, selinux].into_iter().flatten().map(str::to_owned).collect()
}
