//! The arguments of `pageferry evacuate`.

use std::num::NonZeroU8;
use std::time::Duration;

use pageferry_qemu::evacuate::{Options, Sharing};
use pageferry_qemu::migrate::downtime;
use pageferry_qemu::virsh::Virsh;
use pageferry_units::input::{Address, UsageError};

use crate::migrate::progress::Style;
use crate::output::Format;
use crate::security::SecurityArgs;

/// The arguments of `pageferry evacuate`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The guests, by name or UUID [default: all that run]
    #[arg(value_name = "GUEST")]
    guests: Vec<String>,
    /// The destination's libvirt, such as qemu+ssh://HOST/system; or just [USER@]HOST
    #[arg(long, value_name = "URI", value_parser = uri)]
    to: String,
    /// The source's libvirt, on a Unix socket
    #[arg(long, short, value_name = "URI", value_parser = uri, default_value = Virsh::LOCAL)]
    connect: String,
    /// Where the source reaches the destination [default: the host in --to]
    #[arg(long, value_name = "HOST", value_parser = host)]
    address: Option<Address>,
    /// Copy the disks that are files on a local file system
    #[arg(long)]
    copy_storage: bool,
    /// With --copy-storage, what to take block devices and files on FUSE for
    #[arg(long, value_name = "KIND", ignore_case = true, requires = "copy_storage")]
    unknown_disks: Option<Disks>,
    /// How many guests move at the same time
    #[arg(long, value_name = "N", default_value = "2", value_parser = at_once)]
    at_once: NonZeroU8,
    /// Pause a guest only once the rest of its memory can be sent in this time [default: its own setting, or 300ms]
    #[arg(long, value_name = "TIME", value_parser = downtime)]
    max_downtime: Option<Duration>,
    #[command(flatten)]
    security: SecurityArgs,
    /// Check, show the plan and an estimate, and move nothing
    #[arg(long)]
    dry_run: bool,
    /// How to show progress on standard error
    #[arg(long, value_name = "STYLE", default_value = "bar")]
    pub(super) progress: Style,
    #[command(flatten)]
    pub(super) format: Format,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Disks {
    /// Only this host has them, so they are copied
    Local,
    /// The destination sees the same, so they are not
    Shared,
}

impl Args {
    /// `host` is the security in the host's settings. `--insecure` never sets its key aside.
    pub(super) fn options(&self, host: SecurityArgs) -> anyhow::Result<Options> {
        let insecure = self.security.insecure || host.insecure && self.security.key.is_none();
        let key = self.security.key.clone().or(host.key);
        Ok(Options {
            guests: self.guests.clone(),
            connect: self.connect.clone(),
            to: self.to.clone(),
            address: self.address.clone(),
            security: SecurityArgs { key, insecure }.load()?,
            insecure,
            copy_storage: self.copy_storage,
            unknown_disks: self.unknown_disks.map(|kind| match kind {
                Disks::Local => Sharing::Local,
                Disks::Shared => Sharing::Shared,
            }),
            at_once: self.at_once,
            max_downtime: self.max_downtime,
            dry_run: self.dry_run,
        })
    }
}

fn uri(text: &str) -> Result<String, UsageError> {
    let text = text.trim();
    if text.contains("://") {
        return Ok(text.into());
    }
    let (user, host) = text.split_at(text.rfind('@').map_or(0, |at| at + 1));
    let host: Address = host
        .parse()
        .map_err(|_| UsageError("give a URI such as qemu+ssh://HOST/system, or a host".into()))?;
    Ok(format!("qemu+ssh://{user}{host}/system"))
}

fn host(text: &str) -> Result<Address, UsageError> {
    let address = Some(text.parse::<Address>()?).filter(|address| address.port.is_none());
    address.ok_or_else(|| UsageError("leave the port out: each guest gets one of its own".into()))
}

fn at_once(text: &str) -> Result<NonZeroU8, UsageError> {
    text.trim().parse().map_err(|_| UsageError("give a number from 1 to 255".into()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_host_stands_for_its_libvirt_over_ssh() {
        for (typed, meant) in [
            (" b ", "qemu+ssh://b/system"),
            ("root@fd00::2", "qemu+ssh://root@[fd00::2]/system"),
            ("qemu+tls://b/system", "qemu+tls://b/system"),
        ] {
            assert_eq!(super::uri(typed).unwrap(), meant);
        }
        assert!(super::uri("b/system").is_err());
    }
}
