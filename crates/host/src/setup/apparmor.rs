//! Where this host's AppArmor profiles for libvirt take added rules.

use std::fs;
use std::path::Path;

use super::layout::{Layout, quoted};

/// The rules that every guest's profile includes.
const ABSTRACTION: &str = "abstractions/libvirt-qemu";
/// What [`ABSTRACTION`] may include, best first, and the file that we write for each. The first
/// is libvirt's own. The second is Debian's, deprecated since its libvirt 9.6.
const HOOKS: [(&str, &str); 2] = [
    ("<abstractions/libvirt-qemu.d>", "abstractions/libvirt-qemu.d/pageferry"),
    ("<local/abstractions/libvirt-qemu>", "local/abstractions/libvirt-qemu"),
];
const DAEMON_PROFILES: [&str; 2] = ["usr.sbin.libvirtd", "usr.sbin.virtqemud"];

fn path(layout: &Layout, name: &str) -> String {
    layout.system(&format!("/etc/apparmor.d/{name}"))
}

fn read(layout: &Layout, name: &str) -> String {
    fs::read_to_string(path(layout, name)).unwrap_or_default()
}

/// The files through which rules reach a guest on this host, best first. Never empty.
fn guest_files(layout: &Layout) -> Vec<&'static str> {
    let abstraction = read(layout, ABSTRACTION);
    // `#include` is a directive, and `# include` a comment.
    let is_include = |line: &&str| line.trim_start().trim_start_matches('#').starts_with("include");
    let is_used =
        |hook: &str| abstraction.lines().filter(is_include).any(|line| line.contains(hook));
    let hooked = HOOKS.into_iter().filter(|(hook, _)| is_used(hook)).map(|(_, file)| file);
    hooked.chain([ABSTRACTION]).collect()
}

/// Whether a guest that starts now gets our rules.
pub(super) fn has_rules(layout: &Layout) -> bool {
    guest_files(layout).iter().any(|name| read(layout, name).contains("pageferry"))
}

/// The files that name our rules, whether or not AppArmor still reads them.
pub(super) fn files_with_rules(layout: &Layout) -> Vec<String> {
    let guests = HOOKS.map(|(_, file)| file).into_iter().chain([ABSTRACTION]).map(str::to_owned);
    let names = guests.chain(DAEMON_PROFILES.map(|daemon| format!("local/{daemon}")));
    let ours = names.filter(|name| read(layout, name).contains("pageferry"));
    ours.map(|name| path(layout, &name)).collect()
}

/// The shell commands that add our rules.
pub(super) fn commands(layout: &Layout) -> Vec<String> {
    let include = |rules, name: &str| {
        let line = format!("include if exists \"{}\"", layout.installed(rules));
        let file = path(layout, name);
        let folder = file.rsplit_once('/').unwrap_or_default().0;
        format!("mkdir -p {} && echo {} >> {}", quoted(folder), quoted(&line), quoted(&file))
    };
    let mut commands = Vec::new();
    for daemon in DAEMON_PROFILES {
        let profile = path(layout, daemon);
        if Path::new(&profile).exists() {
            commands.push(include("apparmor-daemon", &format!("local/{daemon}")));
            commands.push(format!("apparmor_parser --replace {}", quoted(&profile)));
        }
    }
    commands.push(include("apparmor-guest", guest_files(layout)[0]));
    commands
}
