//! The relay's settings on a host, and the ports that libvirt's settings name.

use std::path::Path;

use anyhow::Context;
use pageferry_relay::Ports;

use crate::setup::files::read;
use crate::setup::layout::Layout;

/// The relay's settings.
pub const CONFIG: &str = "/etc/pageferry/relay.conf";

const TEMPLATE: &str = "\
# How the relay works. After a change, run `pageferry setup relay` again.
# Each setting is an option of `pageferry relay`, without its dashes.
format = 1
";

/// The text of a settings file, which need not exist.
pub fn read_settings(path: &Path) -> anyhow::Result<String> {
    Ok(read(path)?.unwrap_or(TEMPLATE.into()))
}

/// The migration ports of this host's libvirt, which need not have a `qemu.conf`.
pub fn read_libvirt_ports(layout: &Layout) -> anyhow::Result<Ports> {
    let path = layout.system("/etc/libvirt/qemu.conf");
    libvirt_ports(&read(&path)?.unwrap_or_default()).with_context(|| {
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
