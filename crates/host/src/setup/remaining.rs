//! What only the operator can do, or should decide.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use pageferry_qemu::virsh::Guest;
use pageferry_qemu::wrapper;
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

/// `text`, the guests that it is about, and the command that moves them; `None` if there are none.
fn move_advice<'a>(text: &str, guests: impl Iterator<Item = &'a Guest>) -> Option<String> {
    let words: Vec<_> = guests.map(|guest| quoted(&guest.name)).collect();
    let end = if words.iter().any(|word| word.starts_with(['-', '\'', '"'])) { "-- " } else { "" };
    let command = "pageferry evacuate --to qemu+ssh://HOST/system";
    (!words.is_empty()).then(|| format!("{text}:\n{command} {end}{}", words.join(" ")))
}

fn runs_wrapped(guest: &Guest, layout: &Layout) -> bool {
    guest.running.as_ref().is_some_and(|running| layout.wrapped(&running.emulator).is_some())
}

fn why_left_alone(guest: &Guest, layout: &Layout) -> Option<String> {
    let Guest { name, defined, running, .. } = guest;
    let next = defined.as_ref().or(running.as_ref())?;
    if !next.suits_rdma {
        Some(format!(
            "{name} was left alone: rdma:// cannot carry virtio-mem, so it moves through the relay."
        ))
    } else if layout.wrapped(&next.emulator).is_none() && !can_wrap(&next.emulator) {
        Some(format!(
            "{name} was left alone: its emulator, {}, is not the full path of a file.",
            next.emulator
        ))
    } else {
        None
    }
}

/// The command that gives a switched guest the limit for `rdma://`, if it lacks one.
fn hard_limit_command(guest: &Guest, layout: &Layout) -> Option<String> {
    let live = guest.running.as_ref().filter(|_| runs_wrapped(guest, layout));
    let scopes = [(guest.defined.as_ref(), " --config"), (live, " --live")];
    let scopes = scopes.iter().filter(|(xml, _)| xml.is_some_and(Definition::takes_our_hard_limit));
    let scopes: String = scopes.map(|(_, flag)| *flag).collect();
    let name = quoted(&guest.name);
    (!scopes.is_empty()).then(|| format!("virsh memtune --domain {name} --hard-limit 1PiB{scopes}"))
}

pub(super) fn for_guests(guests: &[&Guest], layout: &Layout) -> Vec<String> {
    let mut steps = Vec::from_iter(guests.iter().filter_map(|it| why_left_alone(it, layout)));
    let switched = || guests.iter().copied().filter(|it| why_left_alone(it, layout).is_none());
    steps.extend(move_advice(
        "These run without the wrapper, and move through the relay. They need no restart: they get \
         the wrapper when they move to a host that is set up",
        switched().filter(|guest| guest.running.is_some() && !runs_wrapped(guest, layout)),
    ));
    let limits = Vec::from_iter(switched().filter_map(|it| hard_limit_command(it, layout)));
    if !limits.is_empty() {
        steps.push(format!(
            "libvirt wants a hard_limit for rdma://. `pageferry evacuate` sets it; to use virsh \
             yourself, set one that no guest can reach:\n{}",
            limits.join("\n")
        ));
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
    move_advice(
        "These keep their old settings, clear text included, until they move or are started anew",
        guests.iter().filter(|guest| has_changed && runs_wrapped(guest, layout)),
    )
}

pub(super) fn for_old_library(
    layout: &Layout,
    guests: &[Guest],
    is_current: impl Fn(&Path) -> bool,
) -> Option<String> {
    let libraries = |guest: &Guest| wrapper::settings_of(&guest.uuid).filter_map(|it| it.library);
    let wrapped = guests.iter().filter(|guest| runs_wrapped(guest, layout));
    move_advice(
        "These still hold the old library. They get the new one when they move to an upgraded host",
        wrapped.filter(|guest| libraries(guest).any(|path| !is_current(&path))),
    )
}

/// For guests that run on after their wrapper is removed.
pub(super) fn for_orphans(layout: &Layout, guests: &[Guest]) -> Option<String> {
    move_advice(
        "These run on, but by a wrapper that is gone: do not save or snapshot them. They lose it when \
         they move to a host without one. With no relay, that is in clear text and needs --insecure",
        guests.iter().filter(|guest| runs_wrapped(guest, layout)),
    )
}

pub(super) fn for_hosts(
    layout: &Layout,
    emulators: &BTreeSet<String>,
    options: &[String],
) -> Vec<String> {
    let has_key = options.iter().any(|option| option.starts_with("--key="));
    let mut steps =
        vec!["For rdma://, let the other hosts reach libvirt's migration ports too.".into()];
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
