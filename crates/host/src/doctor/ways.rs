//! The host's relay, and the way on which each running guest can leave.

use std::fmt::{self, Display, Formatter};
use std::fs;
use std::path::Path;

use pageferry_qemu::environment::Settings;
use pageferry_relay::{CheckError, Peers, Status};
use serde::Serialize;

use super::summary::Summary;
use crate::setup::relay::CONFIG;

#[derive(Debug, Serialize)]
pub(super) struct Ways {
    relay: Option<Summary>,
    why_no_relay: Option<String>,
    guests: Vec<Guest>,
    /// Whether the relay is wanted, and does not work.
    #[serde(skip)]
    is_faulty: bool,
}

#[derive(Debug, Serialize)]
struct Guest {
    pid: u32,
    name: Option<String>,
    /// `soft` or `nic`, if `pageferry run` started it. It can then take `rdma:`.
    device: Option<String>,
    /// Whether its ordinary migrations go through the relay.
    relayed: bool,
    /// Only its owner and root can tell its ways.
    examined: bool,
}

impl Ways {
    pub(super) fn examine() -> Self {
        let status = Status::ask();
        let sends = status.as_ref().is_ok_and(|it| it.rule.peers != Peers::Only(Vec::new()));
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut guests: Vec<_> = processes.filter_map(|it| Guest::of(&it.path(), sends)).collect();
        guests.sort_by(|a, b| (&a.name, a.pid).cmp(&(&b.name, b.pid)));
        Self {
            is_faulty: !matches!(status, Err(CheckError::NotRunning)) || Path::new(CONFIG).exists(),
            relay: status.as_ref().ok().map(Summary::from),
            why_no_relay: status.err().map(|error| error.to_string()),
            guests,
        }
    }

    pub(super) fn advice(&self) -> Option<String> {
        let why = self.why_no_relay.as_ref().filter(|_| self.is_faulty)?;
        Some(format!("{}{}.", why[..1].to_uppercase(), &why[1..]))
    }
}

impl Guest {
    /// `None` unless the process with this folder in `/proc` is a QEMU.
    fn of(process: &Path, relay_sends: bool) -> Option<Self> {
        let pid = process.file_name()?.to_str()?.parse().ok()?;
        let words = fs::read(process.join("cmdline")).ok()?;
        let words = String::from_utf8_lossy(&words);
        let mut words = words.split('\0');
        let program = words.next()?.rsplit('/').next()?;
        if !(program.starts_with("qemu-system-") || ["qemu-kvm", "kvm"].contains(&program)) {
            return None;
        }
        let name = words.skip_while(|word| !["-name", "--name"].contains(word)).nth(1);
        let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
        let settings = Settings::of(process);
        Some(Self {
            pid,
            name: name.map(guest_name),
            relayed: relay_sends && network(process) == network(Path::new("/proc/self")),
            examined: settings.is_ok(),
            device: settings.ok().and_then(|settings| settings.device),
        })
    }

    fn ways(&self) -> String {
        let ordinary = if self.relayed { "the relay" } else { "QEMU's own TCP" };
        match &self.device {
            _ if !self.examined => "unknown to this user; run doctor as root".into(),
            Some(device) => format!("rdma: ({}), else {ordinary}", device.escape_debug()),
            None => ordinary.into(),
        }
    }
}

/// From the value of `-name`, in which two commas stand for one.
fn guest_name(option: &str) -> String {
    let option = option.replace(",,", "\0");
    let named = option.split(',').find_map(|part| part.strip_prefix("guest="));
    named.or(option.split(',').next()).unwrap_or_default().replace('\0', ",")
}

impl Display for Ways {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.relay {
            Some(relay) => writeln!(f, "Relay:       {relay}"),
            None if self.is_faulty => writeln!(f, "Relay:       not working"),
            None => writeln!(f, "Relay:       none; `pageferry setup relay` installs one"),
        }?;
        self.guests.iter().try_for_each(|guest| {
            let name = guest.name.as_deref().unwrap_or("unnamed").escape_debug();
            writeln!(f, "Guest:       {name} (process {}) leaves by {}", guest.pid, guest.ways())
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_is_read_as_qemu_reads_it() {
        let options = ["web", "guest=a,,b,debug-threads=on", "web,process=x", "process=x,guest=db"];
        assert_eq!(options.map(super::guest_name), ["web", "a,b", "web", "db"]);
    }
}
