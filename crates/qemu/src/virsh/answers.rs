//! The lines that `virsh` prints about hosts, guests and jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::qmp::Version;

/// The numbers that libvirt gives an incoming and an outgoing migration.
const MIGRATION_IN: u64 = 4;
const MIGRATION_OUT: u64 = 5;
const UUID_LEN: usize = 36;

/// A guest's state, from `domstate --reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has no QEMU on this host.
    Absent,
    /// It runs.
    Running,
    /// It is paused by a migration, in which it leaves or arrives.
    Migrating,
    /// It is paused or suspended for another reason.
    Paused,
}

impl State {
    /// A state that a later libvirt adds counts as paused.
    pub fn parse(line: &str) -> Self {
        match line.trim() {
            "paused (migrating)" | "paused (starting up)" => Self::Migrating,
            line if line.contains("(post-copy") => Self::Migrating,
            line if line.starts_with("shut off") => Self::Absent,
            line if line.starts_with("running") || line.starts_with("in shutdown") => Self::Running,
            _ => Self::Paused,
        }
    }
}

/// The figures of `domjobinfo --rawstats`, by libvirt's names for them.
#[derive(Clone, Debug, Default)]
pub struct Job(BTreeMap<String, u64>);

impl Job {
    /// Lines that hold no number are left out.
    pub fn parse(text: &str) -> Self {
        let figure = |line: &str| {
            let (name, value) = line.split_once(':')?;
            Some((name.to_owned(), value.trim().parse().ok()?))
        };
        Self(text.lines().filter_map(figure).collect())
    }

    /// A figure; 0 if libvirt does not give it.
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// Whether there is a job at all.
    pub fn exists(&self) -> bool {
        self.get("Job type") != 0
    }

    /// Whether the job sends the guest to another host.
    pub fn is_migration(&self) -> bool {
        self.get("operation") == MIGRATION_OUT
    }

    /// Whether the job brought the guest here.
    pub fn is_arrival(&self) -> bool {
        self.get("operation") == MIGRATION_IN
    }

    /// Whether all memory has been sent.
    pub fn is_copied(&self) -> bool {
        self.get("memory_total") > 0 && self.get("memory_remaining") == 0
    }

    /// From the pause on the source to the start on the destination, each by its host's clock.
    pub fn downtime(&self) -> Option<Duration> {
        self.0.get("downtime").copied().map(Duration::from_millis)
    }
}

/// UUIDs and names, from `list --uuid --name`.
pub fn parse_list(text: &str) -> Vec<(String, String)> {
    let row = |line: &str| {
        let (uuid, name) = line.split_once(' ')?;
        let is_uuid =
            uuid.len() == UUID_LEN && uuid.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        is_uuid.then(|| (uuid.to_owned(), name.to_owned()))
    };
    text.split('\n').filter_map(row).collect()
}

/// The release of the host's usual QEMU, from `version`.
pub fn parse_qemu_version(text: &str) -> Option<Version> {
    let number = text.lines().find_map(|line| line.strip_prefix("Running hypervisor: QEMU "))?;
    let parts: Option<Vec<_>> = number.trim().split('.').map(|part| part.parse().ok()).collect();
    let [major, minor, micro] = parts?.try_into().ok()?;
    Some(Version { major, minor, micro })
}

/// Each `name=value` of `domstats`, after the name of its guest.
pub fn parse_stats(text: &str) -> Vec<[&str; 3]> {
    let mut guest = "";
    let rows = text.split('\n').filter_map(|line| {
        let heading = line.strip_prefix("Domain: '").and_then(|rest| rest.strip_suffix('\''));
        guest = heading.unwrap_or(guest);
        let (name, value) = line.strip_prefix("  ")?.split_once('=')?;
        Some([guest, name, value])
    });
    rows.collect()
}
