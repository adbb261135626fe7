//! One of the two QEMUs: asking it what it does now, and what its events have told us so far.

use std::time::{Duration, Instant};

use anyhow::Context;
use pageferry_units::input::QmpAddress;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::agent::{self, LastWords, Request};
use super::evidence::{Evidence, News, Status};
use super::local::{DeviceStatus, LocalQemu, Question, Situation};
use super::look::{Look, status};
use super::probe;
use super::sample::Watcher;
use super::watchdog::Watchdog;
use crate::interrupt::Interrupt;
use crate::qmp::{self, Event, Monitor, Ticket};

/// An answer that takes longer is held up by more than distance.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub(super) enum Role {
    Source,
    Destination,
}

/// How we learn what only a QEMU's host knows.
enum Host {
    Here(LocalQemu),
    /// Through `pageferry agent`, with what that said at its end.
    Far(Option<LastWords>),
    /// Not at all, as through a tunnel.
    Unseen,
}

pub(super) struct Side<'a> {
    pub role: Role,
    pub monitor: Monitor,
    host: Host,
    pub situation: Option<Situation>,
    /// False once it is known that this migration does not use its device.
    pub uses_device: bool,
    /// What a far device said with the latest look.
    device_seen: Option<DeviceStatus>,
    /// The time that its quickest look took.
    pub round_trip: Duration,
    watchdog: Option<Watchdog>,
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
    /// When it takes this long over an answer, its migration's socket is shut down. QEMU writes the last of an
    /// ordinary stream with its monitor blocked and the guest paused, and has no timeout of its own.
    pub yank_after: Option<Duration>,
    pub watcher: &'a dyn Watcher,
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
        let host = match (address, vcpu_thread) {
            (QmpAddress::Ssh(_), _) => {
                let find = json!(Request::Find(vcpu_thread.unwrap_or(0)));
                monitor.call(agent::COMMAND, find).with_context(unusable)?;
                Host::Far(None)
            }
            (_, thread) => qmp::peer_of(&monitor)
                .and_then(|peer| LocalQemu::find(peer, thread?))
                .map_or(Host::Unseen, Host::Here),
        };
        let (migration, run_state) = Default::default();
        let mut side = Self {
            role,
            monitor,
            host,
            situation: None,
            uses_device: true,
            device_seen: None,
            round_trip: Duration::MAX,
            watchdog: None,
            yank_after: None,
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
        side.situation = side.inquire(Question::Situation);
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
        let mut wait = |monitor: &mut Monitor, limit| {
            monitor.answer_while_alive(ticket, self.max_silence, limit, || {
                if let Some(notice) = notice.take() {
                    self.watcher.waiting_for(&notice());
                }
            })
        };
        let mut result = wait(&mut self.monitor, self.yank_after.unwrap_or(self.max_wait));
        if matches!(result, Err(qmp::Error::Silent)) && self.yank_after.take().is_some() {
            let _ = self
                .monitor
                .send_out_of_band("yank", json!({"instances": [{"type": "migration"}]}));
            result = wait(&mut self.monitor, self.max_wait);
        }
        self.digest(result)
    }

    fn digest<T>(&mut self, result: Result<T, qmp::Error>) -> Option<T> {
        for (event, read_at) in self.monitor.take_events() {
            self.history.record(&event, read_at);
            if event.name == agent::CLOSED && self.is_far() {
                self.host = Host::Far(serde_json::from_value(event.data).ok());
            }
        }
        match result {
            Ok(value) => return Some(value),
            Err(qmp::Error::Refused(reason)) => self.error = Some(reason),
            Err(error) => self.lost = Some(error),
        }
        None
    }

    /// Takes in the events that have arrived, without waiting.
    pub(super) fn listen(&mut self) {
        if self.lost.is_none() {
            let result = self.monitor.collect_events();
            self.digest(result);
        }
    }

    /// Waits for the answer to `ticket`, but gives `None` as soon as the events say `enough`.
    fn answer_unless(&mut self, ticket: Ticket, enough: fn(&History) -> bool) -> Option<Value> {
        let deadline = Instant::now() + LONGEST_ROUND_TRIP;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match self.monitor.answer(ticket, Duration::ZERO) {
                Err(qmp::Error::Silent) => self.digest(Ok(())),
                result => return self.digest(result),
            };
            if enough(&self.history) {
                return None;
            }
            Monitor::wait_for_any([&self.monitor], left);
        }
        self.answer(ticket, "query-migrate")
    }

    /// Asks what this QEMU does now.
    pub(super) fn look(&mut self) -> Option<&Look> {
        self.look_unless(|_| false)
    }

    /// The same, but a far QEMU's answer is not waited for once its events say `enough`.
    pub(super) fn look_unless(&mut self, enough: fn(&History) -> bool) -> Option<&Look> {
        let (asked_at, mut device) = (Instant::now(), None);
        if self.is_far() {
            self.listen();
            if enough(&self.history) {
                return None;
            }
            device = self.send(agent::COMMAND, json!(Request::Ask(Question::Device)));
        }
        let first = self.send("query-migrate", json!({}))?;
        let second = self.send("query-status", json!({}))?;
        if let Some(ticket) = device {
            self.device_seen = serde_json::from_value(self.answer_unless(ticket, enough)?).ok();
        }
        let migration = serde_json::from_value(self.answer(first, "query-migrate")?).ok()?;
        let run_state = self.answer(second, "query-status")?["status"].as_str()?.to_owned();
        self.seen = Look { migration, run_state, asked_at, answered_at: Instant::now() };
        self.round_trip = self.round_trip.min(asked_at.elapsed());
        self.history.connected |= matches!(&*self.seen.migration.status, "active" | "completed");
        if let Some(guest) = self.seen.guest() {
            self.history.evidence.see(guest);
            self.history.evidence.suspended = self.seen.run_state == "suspended";
            self.history.stopped_at = None;
        }
        Some(&self.seen)
    }

    /// Whether it is reached through `pageferry agent`.
    pub(super) fn is_far(&self) -> bool {
        matches!(self.host, Host::Far(_))
    }

    pub(super) fn last_words(&self) -> Option<&LastWords> {
        if let Host::Far(words) = &self.host { words.as_ref() } else { None }
    }

    /// Asks its agent, if it has one.
    pub(super) fn request<T: DeserializeOwned>(&mut self, request: &Request) -> Option<T> {
        let ticket = self.is_far().then(|| self.send(agent::COMMAND, json!(request)))??;
        // The agent's longest task is a probe, which has time limits of its own.
        let answer = self.monitor.answer(ticket, self.max_silence + 3 * probe::PATIENCE);
        serde_json::from_value(self.digest(answer)?).ok()
    }

    /// Asks its host, if that is within reach.
    pub(super) fn inquire<T: DeserializeOwned>(&mut self, question: Question) -> Option<T> {
        match &mut self.host {
            Host::Here(local) => serde_json::from_value(local.answer(question)).ok(),
            _ => self.request(&Request::Ask(question)),
        }
    }

    pub(super) fn has_exited(&self) -> bool {
        matches!(self.lost, Some(qmp::Error::Closed))
            && match &self.host {
                Host::Here(local) => local.has_exited(),
                _ => self.last_words().is_some_and(|words| words.has_exited),
            }
    }

    pub(super) fn device_status(&mut self) -> Option<DeviceStatus> {
        self.uses_device
            .then(|| self.inquire(Question::Device).or_else(|| self.last_words()?.device.clone()))?
    }

    /// As of the latest look, if asking again would cost a round trip.
    pub(super) fn recent_device_status(&mut self) -> Option<DeviceStatus> {
        if self.is_far() && self.uses_device {
            self.device_seen.clone()
        } else {
            self.device_status()
        }
    }

    pub(super) fn new_log_lines(&mut self) -> Vec<String> {
        self.inquire(Question::Log)
            .or_else(|| Some(self.last_words()?.log.clone()))
            .unwrap_or_default()
    }

    /// Has these commands sent if this process, or its way to the monitor, ends before the next call.
    pub(super) fn watch(&mut self, lines: Vec<String>) {
        if self.is_far() {
            self.request::<Value>(&Request::Watch(lines));
        } else {
            self.watchdog = Watchdog::start(&self.monitor, &lines);
        }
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
