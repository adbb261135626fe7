//! What the operator asks of an evacuation. The comments on the options are the command's help.
#![allow(rustdoc::broken_intra_doc_links, reason = "brackets mark what is optional")]

use std::num::NonZeroU8;
use std::time::Duration;

use pageferry_units::input::{Address, UsageError};
use pageferry_verbs::Security;

use crate::migrate::downtime;
use crate::virsh::Virsh;

/// Which guests go where, and how.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The guests, by name or UUID [default: all that run]
    #[arg(value_name = "GUEST")]
    pub guests: Vec<String>,
    /// The destination's libvirt, such as qemu+ssh://HOST/system; or just [USER@]HOST
    #[arg(long, value_name = "URI", value_parser = uri)]
    pub to: String,
    /// The source's libvirt, on a Unix socket
    #[arg(long, short, value_name = "URI", value_parser = uri, default_value = Virsh::LOCAL)]
    pub connect: String,
    /// Where the source reaches the destination [default: the host in --to]
    #[arg(long, value_name = "HOST", value_parser = host)]
    pub address: Option<Address>,
    /// Copy the disks that are files on a local file system
    #[arg(long)]
    pub copy_storage: bool,
    /// With --copy-storage, what to take block devices and files on FUSE for
    #[arg(long, value_name = "KIND", ignore_case = true, requires = "copy_storage")]
    pub unknown_disks: Option<Sharing>,
    /// How many guests move at the same time
    #[arg(long, value_name = "N", default_value = "2", value_parser = at_once)]
    pub at_once: NonZeroU8,
    /// Pause a guest only once the rest of its memory can be sent in this time [default: its own setting, or 300ms]
    #[arg(long, value_name = "TIME", value_parser = downtime)]
    pub max_downtime: Option<Duration>,
    /// Check, show the plan and an estimate, and move nothing
    #[arg(long)]
    pub dry_run: bool,
    /// That of this host's relay.
    #[arg(skip = Security::LoopbackOnly)]
    pub security: Security,
    /// Whether guests may go past the relay, in clear text.
    #[arg(skip)]
    pub insecure: bool,
}

/// Which hosts see a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sharing {
    /// Only this host has them, so they are copied
    Local,
    /// The destination sees the same, so they are not
    Shared,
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
