//! Watches both QEMUs and does what [`handover::decide`] says.

use std::time::{Duration, Instant};

use serde_json::json;

use super::handover::{self, Answer, Destination, Ending, Facts, Source, Step};
use super::limits::Limits;
use super::progress::Progress;
use super::side::Side;
use crate::interrupt::Interrupt;
use crate::qmp::Monitor;

/// QEMU sends no event when the source becomes `postmigrate`, and the guest is paused meanwhile.
const HANDOVER_POLL: Duration = Duration::from_micros(500);
/// Short copies are sampled often, long ones seldom.
const SAMPLE_INTERVAL: std::ops::Range<Duration> =
    Duration::from_millis(25)..Duration::from_millis(500);

pub(super) struct Driver<'a> {
    pub source: &'a mut Side,
    pub destination: &'a mut Side,
    pub limits: Limits,
    /// Longer than the stall timeout: the source's monitor blocks until its device gives up on a silent peer.
    pub source_patience: Duration,
    pub was_running: bool,
    pub interrupt: &'a Interrupt,
    pub progress: &'a mut Progress,
}

/// What came of a migration that was started.
pub(super) struct Verdict {
    pub ending: Ending,
    /// Why we cancelled it, if that was not because a side failed.
    pub gave_up: Option<String>,
    pub total: Duration,
    /// From the guest's stop until we resumed it, on either side.
    pub downtime: Option<Duration>,
}

impl Driver<'_> {
    pub(super) fn migrate(mut self, uri: &str) -> Verdict {
        let began = Instant::now();
        let started = self.source.ask(
            "migrate",
            json!({"uri": uri}),
            self.source_patience,
            &Interrupt::default(),
        );
        if started.is_none() && self.source.lost.is_none() {
            "failed".clone_into(&mut self.source.history.status);
        }
        let mut facts = Facts {
            source: Source::Sending,
            destination: Destination::Receiving,
            connected: false,
            was_running: self.was_running,
            give_up: false,
            cancel_sent: false,
            overdue: false,
            destination_resumed: None,
            source_resumed: None,
        };
        let (mut gave_up, mut ending_since) = (None, None::<Instant>);
        let mut allowed_downtime = self.limits.downtime(1, None);
        let ending = loop {
            match handover::decide(&facts) {
                Step::End(ending) => break ending,
                Step::ResumeDestination => {
                    facts.destination_resumed =
                        Some(resume(self.destination, self.limits.stall_timeout))
                }
                Step::ResumeSource => {
                    facts.source_resumed = Some(resume(self.source, self.source_patience))
                }
                Step::Cancel => {
                    // The answer does not matter: the source's next state tells what came of it.
                    let _ = self.source.monitor.send("migrate_cancel", json!({}));
                    (facts.cancel_sent, ending_since) = (true, Some(Instant::now()));
                }
                Step::Wait => {
                    self.sleep(began.elapsed());
                    facts.overdue = ending_since
                        .is_some_and(|since| since.elapsed() >= self.ending_patience(&facts));
                    facts.source = self.observe_source();
                    facts.destination = self.observe_destination();
                    facts.connected = self.destination.history.connected;
                    if facts.source != Source::Sending
                        || facts.destination != Destination::Receiving
                    {
                        ending_since.get_or_insert_with(Instant::now);
                    } else if !facts.cancel_sent {
                        gave_up = self.reason_to_give_up(began);
                        facts.give_up = gave_up.is_some();
                        self.raise_downtime(&mut allowed_downtime);
                    }
                    tracing::trace!("{facts:?}");
                }
            }
        };
        let resumed =
            [facts.source_resumed, facts.destination_resumed].contains(&Some(Answer::Resumed));
        let downtime =
            self.source.history.stopped_at.filter(|_| resumed).map(|stop| stop.elapsed());
        Verdict { ending, gave_up, total: began.elapsed(), downtime }
    }

    fn ending_patience(&self, facts: &Facts) -> Duration {
        if facts.source == Source::Sending {
            self.source_patience
        } else {
            self.limits.stall_timeout
        }
    }

    fn sleep(&self, elapsed: Duration) {
        let settling = self.source.history.completed() || self.source.history.failed();
        let limit = if settling { HANDOVER_POLL } else { sample_interval(elapsed) };
        let live = [&self.source, &self.destination].into_iter().filter(|side| side.lost.is_none());
        Monitor::wait_for_any(live.map(|side| &side.monitor), limit);
    }

    fn observe_source(&mut self) -> Source {
        // Only the source can say where the guest is, so Ctrl-C does not cut this wait short.
        let state = self.source.run_state(self.source_patience, &Interrupt::default());
        let history = &self.source.history;
        match state.as_deref() {
            Some("postmigrate") | None if history.completed() => Source::Sent,
            Some("postmigrate") if history.failed() => Source::KeptPaused,
            Some(state) if history.failed() && state != "finish-migrate" => Source::Kept,
            Some(_) => Source::Sending,
            // A source that had resumed before it died has left the destination's copy behind.
            None if !history.resumed && self.source.has_exited() => Source::Dead,
            None => Source::Unknown,
        }
    }

    fn observe_destination(&mut self) -> Destination {
        let state = self.destination.run_state(self.limits.stall_timeout, self.interrupt);
        let history = &self.destination.history;
        match state {
            _ if history.resumed => Destination::Ran,
            Some(_) if history.completed() => Destination::Loaded,
            Some(_) if !history.failed() => Destination::Receiving,
            _ => Destination::Lost,
        }
    }

    fn raise_downtime(&mut self, allowed: &mut Duration) {
        let history = &self.source.history;
        let due = self.limits.downtime(history.pass, self.progress.samples.last());
        // At switchover another command would only keep the guest waiting.
        if due > *allowed && history.status == "active" {
            *allowed = due;
            let limit = json!({"downtime-limit": due.as_millis()});
            let patience = self.source_patience;
            self.source.ask("migrate-set-parameters", limit, patience, &Interrupt::default());
        }
    }

    fn reason_to_give_up(&mut self, began: Instant) -> Option<String> {
        let (sampled, pass) = self
            .progress
            .samples
            .last()
            .map_or((Duration::ZERO, 0), |last| (last.elapsed, last.pass));
        // QEMU throttles between passes, and the copy may end with the next one.
        let is_news = self.source.history.pass > pass;
        let interval = if is_news { SAMPLE_INTERVAL.start } else { sample_interval(sampled) };
        if self.source.history.status == "active"
            && began.elapsed() >= sampled + interval
            && let Some(info) = self.source.migration(self.source_patience, &Interrupt::default())
            && info.status == "active"
        {
            self.progress.record(began.elapsed(), &info);
        }
        let interrupted = self.interrupt.happened().then(|| "interrupted".to_owned());
        interrupted.or_else(|| self.limits.exceeded(began.elapsed(), &self.progress.samples))
    }
}

fn sample_interval(elapsed: Duration) -> Duration {
    (elapsed / 20).clamp(SAMPLE_INTERVAL.start, SAMPLE_INTERVAL.end)
}

fn resume(side: &mut Side, patience: Duration) -> Answer {
    tracing::info!("resuming the guest on the {}", side.role);
    match side.ask("cont", json!({}), patience, &Interrupt::default()) {
        Some(_) => Answer::Resumed,
        None if side.lost.is_none() => Answer::Refused,
        None => Answer::Nothing,
    }
}
