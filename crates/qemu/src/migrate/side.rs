//! One of the two QEMUs: asking it what it does now, and what its events have told us so far.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Context;
use pageferry_units::input::QmpAddress;
use serde_json::{Value, json};

use super::evidence::{Evidence, News, Status};
use super::local::{DeviceStatus, LocalQemu};
use super::look::{Look, status};
use super::sample::Watcher;
use crate::environment::Settings;
use crate::interrupt::Interrupt;
use crate::qmp::{self, Event, Monitor, Ticket};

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

pub(super) struct Side<'a> {
    pub role: Role,
    pub monitor: Monitor,
    pub local: Option<LocalQemu>,
    pub history: History,
    /// Its answer to the latest look.
    pub seen: Look,
    /// Why it is asked nothing more.
    pub lost: Option<qmp::Error>,
    /// What it said when it refused a command or failed.
    pub error: Option<String>,
    /// How long it may show no sign of life.
    pub max_silence: Duration,
    /// How long it may take over an answer while it does show such signs.
    pub max_wait: Duration,
    watcher: &'a dyn Watcher,
}

impl<'a> Side<'a> {
    pub(super) fn connect(
        role: Role,
        address: &QmpAddress,
        patience: Duration,
        interrupt: &Interrupt,
        watcher: &'a dyn Watcher,
    ) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use the {role}'s monitor at {address}");
        let mut monitor = Monitor::connect(address, patience, interrupt).with_context(unusable)?;
        let vcpu_thread =
            monitor.run("query-cpus-fast").with_context(unusable)?[0]["thread-id"].as_u64();
        let local = monitor
            .peer()
            .zip(vcpu_thread)
            .and_then(|(peer, thread)| LocalQemu::find(peer, thread));
        let (migration, run_state) = Default::default();
        let mut side = Self {
            role,
            monitor,
            local,
            history: History::default(),
            seen: Look {
                migration,
                run_state,
                asked_at: Instant::now(),
                answered_at: Instant::now(),
            },
            lost: None,
            error: None,
            max_silence: patience,
            max_wait: patience,
            watcher,
        };
        side.look();
        side.lost.take().map_or(Ok(side), |error| Err(error).with_context(unusable))
    }

    /// Runs a command, unless this side is lost. A refusal is kept in `error`; any other failure loses the side.
    pub(super) fn ask(&mut self, command: &str, arguments: Value) -> Option<Value> {
        let ticket = self.send(command, arguments)?;
        self.answer(ticket, command)
    }

    /// The first half of [`ask`](Self::ask), for commands that must follow each other without a round trip.
    pub(super) fn send(&mut self, command: &str, arguments: Value) -> Option<Ticket> {
        if self.lost.is_some() {
            return None;
        }
        let result = self.monitor.send(command, arguments);
        self.digest(result)
    }

    /// The second half of [`ask`](Self::ask).
    pub(super) fn answer(&mut self, ticket: Ticket, command: &str) -> Option<Value> {
        if self.lost.is_some() {
            return None;
        }
        let mut notice = Some(|| match command {
            "cont" => format!("the {} to open the guest's disks and resume it", self.role),
            _ => format!("the {}'s QEMU to answer `{command}`", self.role),
        });
        let result =
            self.monitor.answer_while_alive(ticket, self.max_silence, self.max_wait, || {
                if let Some(notice) = notice.take() {
                    self.watcher.waiting_for(&notice());
                }
            });
        self.digest(result)
    }

    fn digest<T>(&mut self, result: Result<T, qmp::Error>) -> Option<T> {
        for (event, read_at) in self.monitor.take_events() {
            self.history.record(&event, read_at);
        }
        match result {
            Ok(value) => return Some(value),
            Err(qmp::Error::Refused(reason)) => self.error = Some(reason),
            Err(error) => self.lost = Some(error),
        }
        None
    }

    /// Asks what this QEMU does now.
    pub(super) fn look(&mut self) -> Option<&Look> {
        let asked_at = Instant::now();
        let first = self.send("query-migrate", json!({}))?;
        let second = self.send("query-status", json!({}))?;
        let migration = serde_json::from_value(self.answer(first, "query-migrate")?).ok()?;
        let run_state = self.answer(second, "query-status")?["status"].as_str()?.to_owned();
        self.seen = Look { migration, run_state, asked_at, answered_at: Instant::now() };
        self.history.connected |= matches!(&*self.seen.migration.status, "active" | "completed");
        if let Some(guest) = self.seen.guest() {
            self.history.evidence.see(guest);
            self.history.evidence.suspended = self.seen.run_state == "suspended";
            self.history.stopped_at = None;
        }
        Some(&self.seen)
    }

    pub(super) fn has_exited(&self) -> bool {
        let closed = matches!(self.lost, Some(qmp::Error::Closed));
        closed && self.local.as_ref().is_some_and(|local| local.ends_within(Duration::from_secs(1)))
    }

    pub(super) fn device_status(&mut self) -> Option<DeviceStatus> {
        self.local.as_mut()?.device_status()
    }

    /// What `pageferry run` has told it, if it is on this host.
    pub(super) fn run_settings(&self) -> Option<Settings> {
        self.local.as_ref()?.settings()
    }
}

/// What one QEMU's events add up to.
#[derive(Debug, Default)]
pub(super) struct History {
    pub evidence: Evidence,
    /// A migration has been `active`, so a peer has connected.
    pub connected: bool,
    /// The guest has been started.
    pub resumed: bool,
    /// When the guest was last stopped, by our clock.
    pub stopped_at: Option<Instant>,
    stop_timestamp: Duration,
}

impl History {
    fn record(&mut self, event: &Event, read_at: Instant) {
        let news = news(event);
        match news {
            Some(News::Resumed) => self.resumed = true,
            Some(News::Stopped) => {
                (self.stopped_at, self.stop_timestamp) = (Some(read_at), event.timestamp);
            }
            _ => self.connected |= event.name == "MIGRATION" && event.data["status"] == "active",
        }
        if let Some(news) = news {
            self.evidence.hear(news);
        }
        // We may have read STOP late. Each later event tells how long ago it was, with no need for our clocks to agree.
        let since_stop = event.timestamp.saturating_sub(self.stop_timestamp);
        self.stopped_at = self
            .stopped_at
            .map(|at| read_at.checked_sub(since_stop).map_or(at, |other| at.min(other)));
    }
}

fn news(event: &Event) -> Option<News> {
    Some(match (event.name.as_str(), event.data["status"].as_str().unwrap_or_default()) {
        ("MIGRATION", "setup") => News::MigrationBegan,
        ("MIGRATION", "device") => News::Switchover,
        ("MIGRATION", name) if status(name) != Status::UnderWay => {
            News::MigrationEnded(status(name))
        }
        ("MIGRATION_PASS", _) => News::Pass,
        ("STOP", _) => News::Stopped,
        ("RESUME", _) => News::Resumed,
        ("SUSPEND", _) => News::Suspended,
        ("WAKEUP", _) => News::WokeUp,
        ("SHUTDOWN", _) if event.data["guest"] == true => News::ShutDown,
        _ => return None,
    })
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
