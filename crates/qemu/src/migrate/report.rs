//! How a migration ended, for people and as JSON. `docs/qemu.md` documents each field.

use std::fmt::{self, Display};

use pageferry_units::human::{self, span};
use serde::Serialize;

use super::local::Wire;
use super::route::Way;

/// Raised when a field is removed or changes its meaning.
const SCHEMA: u32 = 1;

/// Where the guest is, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// On the destination.
    Moved,
    /// On the source.
    Stayed,
    /// The operator has to find out.
    #[default]
    InDoubt,
}

/// How a migration ended.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub(super) schema: u32,
    /// Where the guest is.
    pub outcome: Outcome,
    pub(super) running: Option<bool>,
    pub(super) run_state: Option<String>,
    pub(super) reason: Option<String>,
    pub(super) way: Option<Way>,
    pub(super) way_reason: Option<String>,
    pub(super) uri: Option<String>,
    pub(super) encrypted: Option<bool>,
    pub(super) advice: Vec<String>,
    /// What the operator should know, whatever the outcome.
    pub warnings: Vec<String>,
    pub(super) total_ms: Option<f64>,
    pub(super) downtime_ms: Option<f64>,
    pub(super) connect_pause_ms: Option<f64>,
    pub(super) passes: Option<u64>,
    pub(super) throttle_percent: Option<u64>,
    pub(super) ram_bytes: Option<u64>,
    pub(super) transferred_bytes: Option<u64>,
    /// What the source's soft device sent for this migration.
    pub(super) wire: Option<Wire>,
    pub(super) source: SideReport,
    pub(super) destination: SideReport,
}

impl Display for Wire {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = |bytes| 100.0 * bytes as f64 / self.payload_bytes as f64;
        let (zero, compression) = (share(self.zero_bytes), share(self.compression_saved_bytes));
        let unchanged = share(self.unchanged_bytes);
        write!(
            out,
            "{} (zero runs saved {zero:.0}%, unchanged blocks {unchanged:.0}%, compression {compression:.0}%)",
            human::size(self.wire_bytes)
        )
    }
}

#[derive(Debug, Default, Serialize)]
pub(super) struct SideReport {
    pub monitor: String,
    pub qemu: Option<String>,
    pub device: Option<String>,
    pub security: Option<String>,
    pub qemu_help: Option<bool>,
    pub error: Option<String>,
    pub device_error: Option<String>,
    pub log: Vec<String>,
}

impl Report {
    pub(super) fn new(source: impl Display, destination: impl Display) -> Self {
        let side = |monitor| SideReport { monitor, ..SideReport::default() };
        let (source, destination) = (side(source.to_string()), side(destination.to_string()));
        Self { schema: SCHEMA, source, destination, ..Self::default() }
    }

    fn way_in_words(&self) -> Option<String> {
        let through = if self.way? == Way::Relay { " through the relay" } else { "" };
        let security = match self.encrypted {
            Some(true) => ", encrypted",
            Some(false) => ", in clear text",
            None => "",
        };
        Some(format!("{}{through}{security}", self.uri.as_ref()?))
    }

    fn headline(&self) -> String {
        let state = match self.run_state.as_deref() {
            Some("running") => "runs".to_owned(),
            Some(state @ ("paused" | "suspended")) => format!("is {state}"),
            Some(state) => format!("is stopped ({state})"),
            None => "is".to_owned(),
        };
        match self.outcome {
            Outcome::Moved => format!(
                "Moved: the guest {state} on the destination ({}).",
                self.destination.monitor
            ),
            Outcome::Stayed => {
                format!("Stayed: the guest {state} on the source ({}).", self.source.monitor)
            }
            Outcome::InDoubt => "In doubt: this command cannot tell where the guest runs.".into(),
        }
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.headline())?;
        let mut row = |name: &str, value: Option<String>| {
            value.map_or(Ok(()), |value| writeln!(out, "  {name:<12} {value}"))
        };
        row("reason", self.reason.clone())?;
        for (role, side) in [("source", &self.source), ("destination", &self.destination)] {
            let errors: Vec<_> = side.device_error.iter().chain(&side.error).collect();
            let more = side
                .log
                .iter()
                .filter(|line| !errors.iter().any(|error| line.ends_with(error.as_str())));
            for (index, line) in errors.iter().copied().chain(more).enumerate() {
                row(if index == 0 { role } else { "" }, Some(line.clone()))?;
            }
        }
        row("way", self.way_in_words())?;
        row("", self.way_reason.as_ref().map(|reason| format!("because {reason}")))?;
        row("total", self.total_ms.map(span))?;
        row("downtime", self.downtime_ms.map(span))?;
        row(
            "connecting",
            self.connect_pause_ms.map(|ms| format!("QEMU stood still for {}", span(ms))),
        )?;
        row("memory", self.ram_bytes.map(human::size))?;
        let sent = self.transferred_bytes.zip(self.passes);
        row(
            "sent",
            sent.map(|(bytes, passes)| format!("{} by pass {passes}", human::size(bytes))),
        )?;
        row("on the wire", self.wire.as_ref().map(Wire::to_string))?;
        row("device", self.source.device.clone())?;
        row(
            "throttled",
            self.throttle_percent
                .filter(|&percent| percent > 0)
                .map(|percent| format!("by {percent}%")),
        )?;
        self.warnings.iter().try_for_each(|warning| row("warning", Some(warning.clone())))?;
        self.advice.iter().try_for_each(|line| writeln!(out, "{line}"))
    }
}
