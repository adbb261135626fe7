//! One of the two QEMUs, and what its events have told us so far.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};

use super::local::{DeviceStatus, LocalQemu};
use crate::input::QmpAddress;
use crate::interrupt::Interrupt;
use crate::qmp::{self, Event, Monitor};

/// How long an answer is still waited for after Ctrl-C.
const PATIENCE_WHEN_INTERRUPTED: Duration = Duration::from_secs(1);

/// The answer to `query-migrate`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct MigrationInfo {
    pub status: String,
    pub ram: RamInfo,
    pub cpu_throttle_percentage: u64,
    pub error_desc: Option<String>,
    pub blocked_reasons: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct RamInfo {
    pub total: u64,
    pub transferred: u64,
    pub remaining: u64,
    pub dirty_sync_count: u64,
    pub dirty_pages_rate: u64,
    pub page_size: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Source,
    Destination,
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Source => "source",
            Self::Destination => "destination",
        })
    }
}

#[derive(Debug)]
pub(super) struct Side {
    pub role: Role,
    pub monitor: Monitor,
    pub local: Option<LocalQemu>,
    pub history: History,
    /// Why it is asked nothing more.
    pub lost: Option<qmp::Error>,
    /// What it said when it refused a command or failed.
    pub error: Option<String>,
}

impl Side {
    pub(super) fn connect(
        role: Role,
        address: &QmpAddress,
        patience: Duration,
    ) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use the {role}'s monitor at {address}");
        let mut monitor = Monitor::connect(address, patience).with_context(unusable)?;
        let vcpu_thread =
            monitor.run("query-cpus-fast").with_context(unusable)?[0]["thread-id"].as_u64();
        let local = monitor
            .peer()
            .zip(vcpu_thread)
            .and_then(|(peer, thread)| LocalQemu::find(peer, thread));
        Ok(Self { role, monitor, local, history: History::default(), lost: None, error: None })
    }

    /// Runs a command, unless this side is lost. A refusal is kept in `error`; any other failure loses the side.
    pub(super) fn ask(
        &mut self,
        command: &str,
        arguments: Value,
        patience: Duration,
        hurry: &Interrupt,
    ) -> Option<Value> {
        if self.lost.is_some() {
            return None;
        }
        let began = Instant::now();
        let result = self.monitor.send(command, arguments).and_then(|ticket| {
            loop {
                let left = patience.saturating_sub(began.elapsed());
                match self.monitor.answer(ticket, left.min(PATIENCE_WHEN_INTERRUPTED)) {
                    Err(qmp::Error::Silent)
                        if left > PATIENCE_WHEN_INTERRUPTED && !hurry.happened() => {}
                    result => break result,
                }
            }
        });
        self.monitor
            .take_events()
            .into_iter()
            .for_each(|(event, read_at)| self.history.record(&event, read_at));
        match result {
            Ok(value) => return Some(value),
            Err(qmp::Error::Refused(reason)) => self.error = Some(reason),
            Err(error) => self.lost = Some(error),
        }
        None
    }

    /// Such as `running`, `inmigrate` or `postmigrate`.
    pub(super) fn run_state(&mut self, patience: Duration, hurry: &Interrupt) -> Option<String> {
        Some(self.ask("query-status", json!({}), patience, hurry)?["status"].as_str()?.to_owned())
    }

    pub(super) fn migration(
        &mut self,
        patience: Duration,
        hurry: &Interrupt,
    ) -> Option<MigrationInfo> {
        serde_json::from_value(self.ask("query-migrate", json!({}), patience, hurry)?).ok()
    }

    pub(super) fn has_exited(&self) -> bool {
        let closed = matches!(self.lost, Some(qmp::Error::Closed));
        closed && self.local.as_ref().is_some_and(|local| local.ends_within(Duration::from_secs(1)))
    }

    pub(super) fn device_status(&mut self) -> Option<DeviceStatus> {
        self.local.as_mut()?.device_status()
    }
}

/// What one QEMU's events add up to.
#[derive(Debug, Default)]
pub(super) struct History {
    /// The status of the latest `MIGRATION` event.
    pub status: String,
    /// The migration has been `active`, so a peer has connected.
    pub connected: bool,
    /// The number of the latest `MIGRATION_PASS` event.
    pub pass: u64,
    /// The guest has been started.
    pub resumed: bool,
    /// When the guest was last stopped, by our clock.
    pub stopped_at: Option<Instant>,
    stop_timestamp: Duration,
}

impl History {
    pub(super) fn completed(&self) -> bool {
        self.status == "completed"
    }

    pub(super) fn failed(&self) -> bool {
        matches!(self.status.as_str(), "failed" | "cancelled")
    }

    fn record(&mut self, event: &Event, read_at: Instant) {
        match event.name.as_str() {
            "MIGRATION" => {
                event.data["status"].as_str().unwrap_or_default().clone_into(&mut self.status)
            }
            "MIGRATION_PASS" => self.pass = event.data["pass"].as_u64().unwrap_or(self.pass + 1),
            "RESUME" => self.resumed = true,
            "STOP" => (self.stopped_at, self.stop_timestamp) = (Some(read_at), event.timestamp),
            _ => {}
        }
        self.connected |= self.status == "active";
        // We may have read STOP late. Each later event tells how long ago it was, with no need for our clocks to agree.
        let since_stop = event.timestamp.saturating_sub(self.stop_timestamp);
        self.stopped_at = self
            .stopped_at
            .map(|at| read_at.checked_sub(since_stop).map_or(at, |other| at.min(other)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_that_was_read_late_is_dated_by_later_events() {
        let event = |name: &str, ms| Event {
            name: name.into(),
            data: json!({}),
            timestamp: Duration::from_millis(ms),
        };
        let (start, mut history) = (Instant::now(), History::default());
        history.record(&event("STOP", 5000), start + Duration::from_millis(25));
        history.record(&event("MIGRATION", 5030), start + Duration::from_millis(30));
        assert_eq!(history.stopped_at, Some(start));
    }
}
