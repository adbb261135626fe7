//! Setting up: first the files, then the guests that use them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use pageferry_qemu::virsh::{Guest, Virsh};
use pageferry_qemu::wrapper;
use pageferry_qemu::xml::Confinement;
use pageferry_units::input::UsageError;
use pageferry_verbs::Security;

use super::files::{Manifest, Wanted, read};
use super::layout::{Layout, can_wrap};
use super::report::Report;
use super::{relay, remaining};
use crate::config;

const RULES: [(&str, &str); 3] = [
    ("apparmor-daemon", include_str!("rules/apparmor-daemon")),
    ("apparmor-guest", include_str!("rules/apparmor-guest")),
    ("pageferry.cil", include_str!("rules/pageferry.cil")),
];

/// How libvirt is to be set up.
pub struct Request<'a> {
    /// With a key, that is copied for QEMU.
    pub security: Security,
    /// From [`configuration`].
    pub config: String,
    /// The names of the guests to switch; with none, all.
    pub guests: &'a [String],
    /// QEMUs to wrap beside the usual ones.
    pub emulators: &'a [PathBuf],
    /// The relay that goes with it.
    pub relay: relay::Plan,
}

/// Sets libvirt and the relay up.
pub fn install(request: Request<'_>, layout: &Layout, report: &mut Report) -> anyhow::Result<()> {
    let mut manifest = Manifest::load(layout)?;
    let Request { security, config, relay, .. } = request;
    let confinement = Virsh::local().confinement()?;
    let all_guests = Virsh::local().guests()?;
    let guests = chosen(&all_guests, request.guests)?;
    let emulators = emulators(request.emulators, layout, &guests)?;

    let mut files = programs(layout)?;
    files.extend(key(&security, layout, &confinement)?);
    let options = config::parse(&config)?;
    files.push(Wanted::new(layout.config(), config, 0o644, &options.join(" ")));
    files.extend(emulators.iter().map(|emulator| {
        let purpose = format!("starts {emulator} under pageferry");
        Wanted::new(layout.wrapper(emulator), layout.script(emulator), 0o755, &purpose)
    }));
    // A guest that its confinement keeps from running the wrapper could not start.
    let missing_rules = remaining::rules(layout, &confinement);
    let adopts = request.guests.is_empty() && missing_rules.is_none();
    let invitation = |emulator: &str| wrapper::invitation(&layout.wrapper(emulator));
    files.extend(emulators.iter().filter(|_| adopts).map(|emulator| {
        let purpose = "tells other hosts to switch the guests that they send";
        Wanted::new(invitation(emulator), layout.script(emulator), 0o755, purpose)
    }));
    manifest.install(files.iter().chain(&relay.files), report)?;
    relay.start(layout, report)?;
    report.left_to_do.extend(remaining::for_old_settings(layout, &all_guests, report));
    let is_old_library = |path: &Path| {
        path.parent() == Some(Path::new(&layout.installed("")))
            && path.extension().is_some_and(|extension| extension == "so")
            && files.iter().all(|file| file.path != path)
    };
    manifest.remove(is_old_library, report)?;
    let is_current = |library: &Path| files.iter().any(|file| file.path == library);
    report.left_to_do.extend(remaining::for_old_library(layout, &all_guests, is_current));

    if let Some(step) = missing_rules {
        report.left_to_do.push(step);
        return Ok(());
    }
    for guest in guests.iter().filter_map(|guest| guest.defined.as_ref()) {
        if emulators.contains(&guest.emulator) && guest.suits_rdma {
            report.set_emulator(guest, &layout.wrapper(&guest.emulator))?;
        }
    }
    report.left_to_do.extend(remaining::for_guests(&guests, layout));
    report.left_to_do.extend(remaining::for_hosts(layout, &emulators, &options));
    Ok(())
}

/// The present configuration, or a new one, with the security that was asked for.
pub fn configuration(security: &Security, layout: &Layout) -> anyhow::Result<String> {
    let present = read(layout.config())?;
    let start = present.as_deref().unwrap_or(config::TEMPLATE);
    Ok(match security {
        Security::Key(_) => config::with_security(start, Some(&layout.key())),
        Security::Insecure => config::with_security(start, None),
        Security::LoopbackOnly => present.ok_or_else(|| {
            UsageError(
                "give --key FILE to encrypt (`pageferry keygen FILE` makes one), or --insecure for clear text"
                    .into(),
            )
        })?,
    })
}

fn chosen<'a>(guests: &'a [Guest], names: &[String]) -> anyhow::Result<Vec<&'a Guest>> {
    if let Some(name) = names.iter().find(|&name| guests.iter().all(|guest| guest.name != *name)) {
        bail!(UsageError(format!("there is no guest {name:?}; see `virsh list --all`")));
    }
    Ok(guests.iter().filter(|guest| names.is_empty() || names.contains(&guest.name)).collect())
}

/// Those that need a wrapper: the usual ones, the guests' own and any that were named.
fn emulators(
    named: &[PathBuf],
    layout: &Layout,
    guests: &[&Guest],
) -> anyhow::Result<BTreeSet<String>> {
    let unwrapped = |path: &str| layout.wrapped(path).unwrap_or(path).to_owned();
    let mut emulators = BTreeSet::from_iter(layout.usual_emulators());
    for path in named {
        let usable = path.to_str().map(unwrapped).filter(|path| can_wrap(path));
        emulators.insert(usable.ok_or_else(|| {
            UsageError(format!(
                "--emulator {}: give a QEMU's full path, as in <emulator>",
                path.display()
            ))
        })?);
    }
    let definitions = guests.iter().flat_map(|guest| guest.defined.iter().chain(&guest.running));
    emulators
        .extend(definitions.map(|guest| unwrapped(&guest.emulator)).filter(|path| can_wrap(path)));
    Ok(emulators)
}

/// Copies, since QEMU's user may not reach this program, and guests must start even after it is removed.
fn programs(layout: &Layout) -> anyhow::Result<Vec<Wanted>> {
    let command = fs::read("/proc/self/exe").context("cannot read this program")?;
    let libraries = crate::run::libraries().map(|(name, bytes)| {
        Wanted::new(layout.installed(&name), bytes, 0o644, "loaded into QEMU")
    });
    let rules = RULES
        .map(|(name, text)| Wanted::new(layout.installed(name), text, 0o644, "security rules"));
    let command =
        Wanted::new(layout.installed("pageferry"), command, 0o755, "a copy of this program");
    Ok(libraries.into_iter().chain([command]).chain(rules).collect())
}

fn key(
    security: &Security,
    layout: &Layout,
    confinement: &Confinement,
) -> anyhow::Result<Option<Wanted>> {
    let Security::Key(key) = security else { return Ok(None) };
    let group = confinement.group.context("libvirt does not say under which group QEMU runs")?;
    let purpose = format!("a copy of the key, which QEMU's group ({group}) can read");
    let file = Wanted::new(layout.key(), fs::read(key.path())?, 0o640, &purpose);
    Ok(Some(Wanted { group: Some(group), ..file }))
}
