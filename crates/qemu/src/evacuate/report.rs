//! How an evacuation ended, for people and as JSON. `docs/evacuate.md` documents each field.

use std::fmt::{self, Display};
use std::net::IpAddr;

use pageferry_units::human::{self, span};
use serde::Serialize;

use super::hosts::{Entry, Hosts};
use super::options::Options;
use super::plan::{Arrival, Step};
use super::route::Route;
use super::verdict::Verdict;
use crate::migrate::Outcome;

/// Raised when a field is removed or changes its meaning.
const SCHEMA: u32 = 1;

/// How a guest's memory travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// By `rdma://`, from QEMU to QEMU.
    Direct,
    /// As QEMU's ordinary stream, through the relays.
    Relay,
    /// As that stream, with no relay that we have seen.
    Tcp,
}

/// What became of one guest. In a dry run, the figures are estimates.
#[derive(Debug, Default, Serialize)]
pub struct GuestReport {
    /// Its name in libvirt.
    pub name: String,
    uuid: String,
    /// Where it is; `None` if a dry run would go on to move it.
    pub outcome: Option<Outcome>,
    way: Option<Way>,
    encrypted: Option<bool>,
    wrapped: Option<bool>,
    copied_disks: Vec<String>,
    pub(super) total_ms: Option<f64>,
    pub(super) downtime_ms: Option<f64>,
    pub(super) transferred_bytes: Option<u64>,
    pub(super) throttle_percent: u64,
    pub(super) reason: Option<String>,
    pub(super) notes: Vec<String>,
}

/// What became of all.
#[derive(Debug, Serialize)]
pub struct Report {
    schema: u32,
    dry_run: bool,
    source: String,
    destination: String,
    address: IpAddr,
    /// By name.
    pub guests: Vec<GuestReport>,
    shut_off: Vec<String>,
}

/// `text` without characters that a terminal would obey.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

impl GuestReport {
    /// The report that `work` fills in. If that fails, the guest has stayed.
    pub(super) fn of(
        entry: &Entry,
        work: impl FnOnce(&mut Self) -> anyhow::Result<Option<Verdict>>,
    ) -> Self {
        let mut report =
            Self { name: entry.name.clone(), uuid: entry.uuid.clone(), ..Self::default() };
        let verdict = work(&mut report).unwrap_or_else(|error| {
            report.reason = Some(format!("{error:#}"));
            Some((Outcome::Stayed, None))
        });
        if let Some((outcome, note)) = verdict {
            report.outcome = Some(outcome);
            report.notes.extend(note);
            if outcome != Outcome::Moved {
                (report.wrapped, report.copied_disks) = (None, Vec::new());
            }
        }
        report
    }

    pub(super) fn take(&mut self, step: Step, route: &Route, disks: &[String]) {
        self.way = Some(match route.ports {
            _ if step.is_direct => Way::Direct,
            Some(_) => Way::Relay,
            None => Way::Tcp,
        });
        self.encrypted = Some(route.is_encrypted);
        self.wrapped = Some(step.arrival != Arrival::Unwrapped);
        self.copied_disks = disks.into();
    }

    /// The outcome in a word or two.
    pub fn outcome_text(&self) -> &'static str {
        match self.outcome {
            None => "would move",
            Some(Outcome::Moved) => "moved",
            Some(Outcome::Stayed) => "stayed",
            Some(Outcome::InDoubt) => "in doubt",
        }
    }

    fn row(&self) -> Vec<String> {
        let way = self.way.map(|way| {
            let security = if self.encrypted == Some(true) { "encrypted" } else { "clear" };
            format!("{}, {security}", format!("{way:?}").to_lowercase())
        });
        let wrapped = self.wrapped.map(|wrapped| if wrapped { "yes" } else { "no" }.into());
        let cells = [
            Some(printable(&self.name)),
            way,
            Some(self.outcome_text().into()),
            self.total_ms.map(span),
            self.downtime_ms.map(span),
            self.transferred_bytes.map(human::size),
            wrapped,
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into())).into()
    }
}

impl Report {
    pub(super) fn new(options: &Options, hosts: &Hosts) -> Self {
        let shut_off =
            hosts.source.guests.iter().filter(|it| !it.is_active && options.guests.is_empty());
        Self {
            schema: SCHEMA,
            dry_run: options.dry_run,
            source: hosts.source.name.clone(),
            destination: hosts.destination.name.clone(),
            address: hosts.address,
            guests: Vec::new(),
            shut_off: shut_off.map(|guest| guest.name.clone()).collect(),
        }
    }

    /// Whether a guest that is found running has yet to be dealt with. It is then no longer shut off.
    pub(super) fn admit(&mut self, entry: &Entry) -> bool {
        self.shut_off.retain(|name| *name != entry.name);
        self.guests.iter().all(|guest| guest.uuid != entry.uuid)
    }

    /// The worst outcome: in doubt, then stayed, then moved.
    pub fn outcome(&self) -> Outcome {
        self.guests.iter().filter_map(|it| it.outcome).max().unwrap_or(Outcome::Moved)
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.guests.is_empty() {
            writeln!(out, "No guest runs on {}.", self.source)?;
        } else {
            let header = ["guest", "way", "outcome", "time", "blackout", "bytes", "wrapped"];
            writeln!(out, "{}\n", human::table(&header, self.guests.iter().map(GuestReport::row)))?;
        }
        for guest in &self.guests {
            let throttled = (guest.throttle_percent > 0)
                .then(|| format!("it was slowed by up to {}%", guest.throttle_percent));
            let disks = (!guest.copied_disks.is_empty())
                .then(|| format!("its disks go with it: {}", guest.copied_disks.join(", ")));
            for line in guest.reason.iter().chain(&guest.notes).chain(&throttled).chain(&disks) {
                writeln!(out, "{}", printable(&format!("{}: {line}", guest.name)))?;
            }
        }
        if !self.shut_off.is_empty() {
            writeln!(out, "Shut off, and left alone: {}", printable(&self.shut_off.join(", ")))?;
        }
        let estimate = self.guests.iter().filter_map(|it| it.total_ms).reduce(|a, b| a + b);
        if let Some(ms) = estimate.filter(|_| self.dry_run) {
            writeln!(
                out,
                "About {} to {} in all: less if the memory compresses, more if it keeps changing.",
                span(ms),
                self.address
            )?;
        }
        Ok(())
    }
}
