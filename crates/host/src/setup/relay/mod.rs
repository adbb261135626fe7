//! Installs the relay as a service. It touches no guest.

mod settings;
mod systemd;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use pageferry_relay::{Peers, Rule, Settings};

pub use self::settings::{CONFIG, libvirt_ports, read_libvirt_ports, read_settings};
use super::files::{Manifest, Wanted};
use super::layout::{Layout, quoted};
use super::report::Report;
use crate::config;

/// A copy, as the service may not reach this program. SELinux lets services run from `libexec`.
const PROGRAM: &str = "/usr/local/libexec/pageferry/pageferry";
/// The relay's copy of the key.
pub const KEY: &str = "/etc/pageferry/relay.key";
const RULE: &str = "/etc/pageferry/relay.nft";

/// What setting up is going to do, checked as far as it can be beforehand.
pub struct Plan {
    pub(super) files: Vec<Wanted>,
    rule: Rule,
    relay_port: u16,
}

impl Plan {
    /// For a relay whose settings file has `text`, which comes to `relay` and `rule`. A new `key`
    /// is copied to [`KEY`].
    pub fn new(
        text: String,
        key: Option<&Path>,
        (relay, rule): (Settings, Rule),
        layout: &Layout,
    ) -> anyhow::Result<Self> {
        if layout.is_this_host() {
            rule.check()?;
        }

        let mut files = Vec::new();
        let mut add = |path, content: Vec<u8>, mode, purpose: &str| {
            files.push(Wanted::new(layout.system(path), content, mode, purpose));
        };
        let program = fs::read("/proc/self/exe").context("cannot read this program")?;
        add(PROGRAM, program, 0o755, "a copy of this program, for the relay");
        if let Some(key) = key {
            add(KEY, fs::read(key)?, 0o600, "a copy of the key, for the relay");
        }
        let options = config::parse(&text)?;
        add(CONFIG, text.into(), 0o644, &options.join(" "));
        add(RULE, rule.to_string().into(), 0o644, "turns migrations to the relay");
        if systemd::is_running(layout) {
            files.extend(systemd::units(layout, relay.stall_timeout));
        }
        Ok(Self { files, rule, relay_port: relay.port })
    }

    /// Starts the relay, once its files are in place.
    pub(super) fn start(&self, layout: &Layout, report: &mut Report) -> anyhow::Result<()> {
        if systemd::is_running(layout) {
            // The key is read for each connection.
            let read_at_start = |file: &&Wanted| file.path != Path::new(&layout.system(KEY));
            let has_changed =
                |file: &Wanted| report.changes.iter().any(|it| Path::new(&it.subject) == file.path);
            systemd::start(self.files.iter().filter(read_at_start).any(has_changed), report)?;
        } else {
            let [rule, program] = [RULE, PROGRAM].map(|path| quoted(&layout.system(path)));
            report.left_to_do.push(format!(
                "There is no systemd here, so no relay was started. As root, run these now and at \
                 every boot, the first before the network is up:\nnft --file {rule}\n{program} relay"
            ));
        }
        let (ports, port) = (self.rule.ports, self.relay_port);
        report.left_to_do.push(format!("Let the other hosts reach TCP port {port} of this one."));
        report.left_to_do.push(match &self.rule.peers {
            Peers::Only(networks) if networks.is_empty() => {
                "This relay only receives, and migrations from this host are still in clear text. \
                 Once every host has a relay:\npageferry setup relay --peers all"
                    .into()
            }
            _ => format!(
                "Set up every host to which guests may move: connections to ports {ports} of a host \
                 without a relay now fail. If other software uses them, see --peers and --ports of \
                 `pageferry setup relay`."
            ),
        });
        Ok(())
    }
}

/// Installs the relay alone.
pub fn install(plan: &Plan, layout: &Layout, report: &mut Report) -> anyhow::Result<()> {
    let mut manifest = Manifest::load(layout)?;
    manifest.install(&plan.files, report)?;
    plan.start(layout, report)
}

/// Takes back the relay, and those folders that hold no other file of ours.
pub fn undo(layout: &Layout, report: &mut Report) -> anyhow::Result<()> {
    let mut manifest = Manifest::load(layout)?;
    let files = [PROGRAM, KEY, RULE, CONFIG].map(|path| layout.system(path));
    let files = [&files[..], &systemd::unit_paths(layout)].concat();
    let stays = |path: &&Path| !path.is_dir() && files.iter().all(|file| Path::new(file) != *path);
    let staying: Vec<_> = manifest.paths().filter(stays).map(PathBuf::from).collect();
    remove(&mut manifest, |path| staying.iter().all(|file| !file.starts_with(path)), layout, report)
}

/// Stops the relay, if it was set up, and removes what is `unwanted`.
pub(super) fn remove(
    manifest: &mut Manifest,
    unwanted: impl Fn(&Path) -> bool,
    layout: &Layout,
    report: &mut Report,
) -> anyhow::Result<()> {
    let is_installed =
        |path: &String| manifest.paths().any(|listed| listed == Path::new(path) && listed.exists());
    let [relay_unit, rule_unit, _drop_in] = systemd::unit_paths(layout);
    let has_service =
        systemd::is_running(layout) && is_installed(&relay_unit) && is_installed(&rule_unit);
    let table = Rule::TABLE;
    if has_service {
        systemd::stop(report)?;
        let detail = "migrations leave this host in clear text again";
        report.change("remove", format!("the nftables table {table}"), detail, || {
            Ok(if layout.is_this_host() { Rule::unload() } else { Ok(()) }?)
        })?;
    }
    if is_installed(&layout.system(RULE)) {
        let by_hand = format!("Stop the relay, and then:\nnft delete table {table}");
        let others = "Hosts that still have a relay can no longer move guests to this one.";
        report
            .left_to_do
            .extend((!has_service).then_some(by_hand).into_iter().chain([others.into()]));
    }
    manifest.remove(unwanted, report)?;
    if has_service { systemd::forget(report) } else { Ok(()) }
}
