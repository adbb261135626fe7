//! The relay's options, as they are read from the host's settings and written to them.

use std::fs;
use std::path::Path;

use anyhow::Context;
use pageferry_host::config;
use pageferry_host::setup::Layout;
use pageferry_host::setup::relay::{CONFIG, KEY, Plan, read_libvirt_ports, read_settings};

use super::saved;
use crate::relay::Options;
use crate::security::SecurityArgs;

/// The options in the file at `path`, or else in the host's settings if it has any.
pub(crate) fn host_options(path: Option<&Path>) -> anyhow::Result<Options> {
    if let Some(path) = path {
        fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(read(path.unwrap_or(Path::new(CONFIG)))?.1)
}

/// The plan for a relay with `given`, and otherwise the host's present settings.
pub(super) fn plan(given: Options, layout: &Layout) -> anyhow::Result<Plan> {
    let (mut text, saved) = read(Path::new(&layout.system(CONFIG)))?;
    let ports = given.ports.or(saved.ports).map_or_else(|| read_libvirt_ports(layout), Ok)?;
    let given = Options { ports: Some(ports), ..given };
    let key = given.security.key.as_deref();
    if given.security.is_given() {
        text = config::with_security(&text, key.and(Some(&layout.system(KEY))));
    }
    Plan::new(with_options(text, &given), key, given.clone().or(saved).resolve()?, layout)
}

/// The plan for a relay that covers libvirt's ports. Unless `security` is given or the relay has its
/// own, it takes that of the `guests`.
pub(super) fn plan_for_libvirt(
    security: &SecurityArgs,
    guests: SecurityArgs,
    layout: &Layout,
) -> anyhow::Result<Plan> {
    let (_, saved) = read(Path::new(&layout.system(CONFIG)))?;
    let is_chosen = security.is_given() || saved.security.is_given();
    let security = if is_chosen { security.clone() } else { guests };
    let needed = read_libvirt_ports(layout)?;
    let ports = saved.ports.filter(|ports| ports.covers(needed)).or(Some(needed));
    plan(Options { security, ports, ..Options::default() }, layout)
}

/// The text of a settings file, which need not exist, and its options.
fn read(path: &Path) -> anyhow::Result<(String, Options)> {
    let text = read_settings(path)?;
    let options = config::parse(&text).and_then(|it| saved::parse("relay", it));
    Ok((text, options.with_context(|| format!("cannot use {}", path.display()))?))
}

/// `text` with those of `options` that are given, but for the security.
fn with_options(text: String, options: &Options) -> String {
    let values = [
        ("ports", options.ports.map(|ports| ports.to_string())),
        ("peers", options.peers.as_ref().map(ToString::to_string)),
        ("device", options.device.map(|device| device.to_string())),
        ("relay-port", options.relay_port.map(|port| port.to_string())),
        ("stall-timeout", options.stall_timeout.map(|time| format!("{}ms", time.as_millis()))),
    ];
    values.into_iter().fold(text, |text, (name, value)| match value {
        Some(value) => config::with_line(&text, &[name], format!("{name} = {value}")),
        None => text,
    })
}
