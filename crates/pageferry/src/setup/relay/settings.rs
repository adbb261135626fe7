//! The relay's settings on a host, and the ports that libvirt's settings name.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, anyhow};
use clap::Parser;
use pageferry_relay::Ports;

use crate::relay::Options;
use crate::setup::config;

pub(super) const CONFIG: &str = "/etc/pageferry/relay.conf";

const TEMPLATE: &str = "\
# How the relay works. After a change, run `pageferry setup relay` again.
# Each setting is an option of `pageferry relay`, without its dashes.
format = 1
";

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Saved {
    #[command(flatten)]
    options: Options,
}

/// The options in the file at `path`, or else in the host's settings if it has any.
pub fn host_options(path: Option<&Path>) -> anyhow::Result<Options> {
    if let Some(path) = path {
        fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(read(path.unwrap_or(Path::new(CONFIG)))?.1)
}

/// Whether this host has settings for a relay.
pub fn is_set_up() -> bool {
    Path::new(CONFIG).exists()
}

fn read_or(path: &Path, absent: &str) -> anyhow::Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(absent.into()),
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}

/// The text of a settings file, which need not exist, and its options.
pub(super) fn read(path: &Path) -> anyhow::Result<(String, Options)> {
    let text = read_or(path, TEMPLATE)?;
    let options = config::parse(&text).map_err(anyhow::Error::msg).and_then(options);
    Ok((text, options.with_context(|| format!("cannot use {}", path.display()))?))
}

pub(super) fn options(words: Vec<String>) -> anyhow::Result<Options> {
    let saved = Saved::try_parse_from(words).map_err(|error| {
        anyhow!(
            "{}; its settings are the options in `pageferry relay --help`",
            config::cause(&error)
        )
    });
    Ok(saved?.options)
}

/// `text` with those of `options` that are given, but for the security.
pub(super) fn with_options(text: String, options: &Options) -> String {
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

/// The migration ports of a libvirt whose `qemu.conf`, if it has one, is at `path`.
pub(super) fn read_libvirt_ports(path: &str) -> anyhow::Result<Ports> {
    libvirt_ports(&read_or(Path::new(path), "")?).with_context(|| {
        format!("migration_port_min and migration_port_max in {path} are no range of ports")
    })
}

/// The migration ports that the text of a `qemu.conf` gives. As in libvirt, the first line counts.
pub fn libvirt_ports(text: &str) -> Option<Ports> {
    let port = |wanted: &str, default: u16| {
        let lines = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
        let mut values = lines.filter(|(name, _)| name.trim() == wanted);
        values.next().map_or(Some(default), |(_, value)| value.trim().parse().ok())
    };
    let (first, last) = (Ports::LIBVIRT.first(), Ports::LIBVIRT.last());
    Ports::new(port("migration_port_min", first)?, port("migration_port_max", last)?)
}
