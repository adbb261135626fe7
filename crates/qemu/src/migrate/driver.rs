//! Starts the migration, watches both QEMUs and does what [`handover::decide`] says.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::agent::{self, Request};
use super::evidence::Status;
use super::handover::{
    self, Answer, Destination, Doubt, Ending, Facts, Guest, Owner, Source, Step,
};
use super::limits::Limits;
use super::sample::Sample;
use super::side::Side;
use super::workarounds;
use crate::interrupt::Interrupt;
use crate::qmp::{self, Monitor};

/// QEMU sends no event when the source becomes `postmigrate`, and the guest is paused meanwhile.
const HANDOVER_POLL: Duration = Duration::from_micros(500);
/// Short copies are sampled often, long ones seldom.
const SAMPLE_INTERVAL: std::ops::Range<Duration> =
    Duration::from_millis(25)..Duration::from_millis(500);
/// Connecting and setting up each take up to this long on loopback, so this much of them is no round trip.
const LOCAL_WORK: Duration = Duration::from_millis(5);
/// No client can end a migration and begin another within this time of the answer to `migrate`.
const SHORTEST_TURNOVER: Duration = Duration::from_millis(10);
/// If the answer to `migrate` comes later than this, we may have been slow to read it, and its time proves nothing.
const PROMPT_ANSWER: Duration = Duration::from_secs(1);
/// A source that is blocked for this long is waiting for the destination that we have lost.
const YANK_WITHOUT_DESTINATION: Duration = Duration::from_millis(500);

pub(super) struct Driver<'a, 'w> {
    source: &'a mut Side<'w>,
    destination: &'a mut Side<'w>,
    limits: Limits,
    interrupt: &'a Interrupt,
    facts: Facts,
    began: Instant,
    /// The latest moment at which the source's migration is known to have been ours.
    ours_at: Instant,
    /// When the copy ended or was given up.
    ending_since: Option<Instant>,
    allowed_downtime: Duration,
    wire_bytes_before: u64,
    record: Record,
}

/// What happened during a migration.
#[derive(Default)]
pub(super) struct Record {
    /// `None` if the source refused to begin.
    pub ending: Option<Ending>,
    /// Why we cancelled it, if that was not because a side failed.
    pub gave_up: Option<String>,
    /// We sent `migrate_cancel`.
    pub cancelled: bool,
    pub total: Duration,
    /// How long the source took to connect, which QEMU does with the guest's devices blocked.
    pub connect_pause: Duration,
    /// From the guest's stop until we resumed it, on either side.
    pub downtime: Option<Duration>,
    /// We took a paused guest back, for which it had to run for a moment.
    pub ran_briefly: bool,
    pub samples: Vec<Sample>,
}

impl<'a, 'w> Driver<'a, 'w> {
    pub(super) fn new(
        source: &'a mut Side<'w>,
        destination: &'a mut Side<'w>,
        limits: Limits,
        interrupt: &'a Interrupt,
    ) -> Self {
        Self {
            wire_bytes_before: source.device_status().map_or(0, |status| status.sent.wire_bytes),
            allowed_downtime: limits.downtime(1, None),
            facts: Facts { may_offer: destination.is_far(), ..Facts::AT_START },
            source,
            destination,
            limits,
            interrupt,
            began: Instant::now(),
            ours_at: Instant::now(),
            ending_since: None,
            record: Record::default(),
        }
    }

    pub(super) fn migrate(mut self, uri: &str) -> Record {
        let monitor_round_trip = self.source.seen.answered_at - self.source.seen.asked_at;
        let accepted = self.source.ask("migrate", json!({"uri": uri})).is_some();
        self.record.connect_pause = self.began.elapsed().saturating_sub(monitor_round_trip);
        // A source that does not answer may carry the command out yet.
        if accepted || self.source.lost.is_some() {
            self.source.history.evidence.claim();
            self.ours_at = (Instant::now() + SHORTEST_TURNOVER).min(self.began + PROMPT_ANSWER);
            self.record.ending = Some(self.hand_over());
        }
        self.record.cancelled = self.facts.cancel_sent;
        if self.record.total.is_zero() {
            self.record.total = self.began.elapsed();
        }
        if self.facts.source == Source::Sent && self.facts.owner == Owner::Us {
            if self.source.seen.status() != Status::Completed {
                self.source.look();
            }
            self.sample(self.record.total);
        }
        self.record
    }

    fn hand_over(&mut self) -> Ending {
        loop {
            match handover::decide(&self.facts) {
                Step::End(Ending::InDoubt(Doubt::SourceDied | Doubt::SourceUnknown))
                    if self.source.history.evidence.shut_down
                        && matches!(self.source.lost, Some(qmp::Error::Closed)) =>
                {
                    return Ending::InDoubt(Doubt::ShutDown);
                }
                Step::End(ending) => return ending,
                Step::StopSource => {
                    self.source.ask("stop", json!({}));
                    return Ending::InDoubt(Doubt::RanTwice);
                }
                Step::ResumeDestination => {
                    // Nothing can be taken back from here on, so there is no gain in giving up early.
                    self.destination.max_wait = self.source.max_wait;
                    self.facts.destination_resumed = Some(resume(self.destination, false));
                    self.stop_the_clocks();
                }
                Step::OfferResume => {
                    self.facts.may_offer = false;
                    if !self.source_mangles_the_guest() {
                        self.offer_resume();
                    }
                }
                Step::ResumeSource => {
                    self.record.ran_briefly = self.facts.guest == Guest::Paused;
                    self.facts.source_resumed = Some(resume(self.source, self.record.ran_briefly));
                    self.stop_the_clocks();
                }
                Step::Cancel => {
                    // The answer does not matter: the source's next state tells what came of it.
                    let _ = self.source.monitor.send("migrate_cancel", json!({}));
                    (self.facts.cancel_sent, self.ending_since) = (true, Some(Instant::now()));
                }
                Step::Wait => self.sleep(),
            }
            self.observe();
            tracing::trace!("{:?}", self.facts);
        }
    }

    fn offer_resume(&mut self) {
        let destination = &mut *self.destination;
        let Some(ticket) = destination.send(agent::COMMAND, json!(Request::ResumeOnceLoaded))
        else {
            return;
        };
        let max_wait = std::mem::replace(&mut destination.max_wait, self.source.max_wait);
        let answer = destination.answer(ticket, "cont");
        if answer == Some(json!(false)) || destination.last_words().is_some_and(|it| !it.sent_cont)
        {
            destination.max_wait = max_wait;
        } else {
            self.facts.destination_resumed = Some(answer_to_cont(destination, answer));
            self.stop_the_clocks();
        }
    }

    /// To be called at the answer to a `cont`.
    fn stop_the_clocks(&mut self) {
        self.record.total = self.began.elapsed();
        let (answer, resumed) = match self.facts.source_resumed {
            None => (self.facts.destination_resumed, &self.destination),
            answer => (answer, &self.source),
        };
        if answer == Some(Answer::Resumed) && self.facts.guest == Guest::Live {
            // The news of the stop, and that of the resumption, each took half a round trip to reach us.
            let (stop_lag, answer_lag) = (self.source.round_trip / 2, resumed.round_trip / 2);
            let stop = self.source.history.stopped_at;
            self.record.downtime =
                stop.map(|at| (at.elapsed() + stop_lag).saturating_sub(answer_lag));
        }
    }

    fn sleep(&self) {
        let limit = match self.ending_since {
            Some(since) => (since.elapsed() / 20).clamp(HANDOVER_POLL, SAMPLE_INTERVAL.start),
            None => sample_interval(self.began.elapsed()),
        };
        let live = [&self.source, &self.destination].into_iter().filter(|side| side.lost.is_none());
        Monitor::wait_for_any(live.map(|side| &side.monitor), limit);
    }

    fn observe(&mut self) {
        // Judged before the looks, so that time which we spent held up is not counted against the two QEMUs.
        let patience = match self.facts.source {
            _ if self.interrupt.happened() => qmp::PATIENCE_WHEN_INTERRUPTED,
            Source::Sending => self.source.max_silence,
            _ => self.limits.stall_timeout,
        };
        self.facts.overdue = self.ending_since.is_some_and(|since| since.elapsed() >= patience);
        let is_spared = self.can_spare_the_destination() && {
            self.observe_source();
            self.facts.spares_the_destination()
        };
        if !is_spared {
            self.observe_destination();
            self.observe_source();
        }
        if self.facts.destination == Destination::Loaded {
            if self.source_mangles_the_guest() {
                self.facts.destination = Destination::Lost;
                self.record.gave_up = Some(workarounds::SUSPENDED.to_owned());
            } else if self.destination.seen.run_state != "paused" {
                // The stream carries the run state. Only for `running` and `paused` does our `stop` hide it.
                self.facts.guest = Guest::Halted;
            }
        }

        let Facts { source, destination, give_up, cancel_sent, .. } = self.facts;
        let seen = &self.source.seen;
        let is_copying = (source, destination) == (Source::Sending, Destination::Receiving)
            && matches!(&*seen.migration.status, "setup" | "wait-unplug" | "active")
            && seen.run_state != "finish-migrate";
        if is_copying && !give_up && !cancel_sent {
            self.steer();
        } else {
            self.ending_since.get_or_insert_with(Instant::now);
        }
        // Another client has switched `pause-before-switchover` on just before our `migrate`.
        if self.source.seen.migration.status == "pre-switchover" && self.facts.owner == Owner::Us {
            self.source.ask("migrate-continue", json!({"state": "pre-switchover"}));
        }
    }

    /// Whether a far destination can go without a look, which the end of the copy would have to wait for.
    fn can_spare_the_destination(&mut self) -> bool {
        self.destination.is_far() && {
            self.destination.listen();
            self.facts.is_on_course()
                && self.facts.source == Source::Sending
                && self.source.seen.migration.status != "setup"
                && self.destination.lost.is_none()
                && !self.destination.history.resumed
        }
    }

    fn observe_destination(&mut self) {
        let look = self.destination.look().cloned();
        self.facts.destination = match look {
            _ if self.destination.history.resumed => Destination::Ran,
            Some(look) if look.is_live() => Destination::Ran,
            Some(look) if !look.is_incoming() => Destination::Loaded,
            Some(look) if look.migration.status != "failed" => Destination::Receiving,
            _ => Destination::Lost,
        };
        self.facts.connected = self.destination.history.connected;
        if self.facts.destination == Destination::Lost {
            self.source.yank_after = self.source.yank_after.map(|_| YANK_WITHOUT_DESTINATION);
        }
    }

    fn observe_source(&mut self) {
        let look = match self.facts.is_on_course() {
            true => self.source.look_unless(|history| history.evidence.has_sent()).cloned(),
            false => self.source.look().cloned(),
        };
        let (mut evidence, facts) = (self.source.history.evidence, &mut self.facts);
        let loaded = facts.destination == Destination::Loaded;
        facts.guest = evidence.guest();
        facts.both_run = [&self.source, &self.destination]
            .iter()
            .all(|side| side.lost.is_none() && side.seen.is_live());
        if let Some(look) = look {
            let age = look.migration.total_ms.map(Duration::from_millis);
            let is_old = age.is_some_and(|age| look.answered_at <= self.ours_at + age);
            facts.owner = evidence.owner(look.status(), is_old, loaded);
            facts.source = look.as_source();
            if facts.owner == Owner::Us && look.status() == Status::UnderWay {
                self.ours_at = self.ours_at.max(look.asked_at);
            }
        } else if evidence.has_sent() {
            (facts.source, facts.owner) = (Source::Sent, Owner::Us);
        } else if self.source.has_exited() {
            (facts.source, facts.owner) =
                (Source::Dead, evidence.owner(Status::Completed, false, loaded));
        } else {
            facts.source = Source::Unknown;
        }
        self.source.history.evidence = evidence;
    }

    fn source_mangles_the_guest(&self) -> bool {
        self.source.history.evidence.suspended && !workarounds::moves_suspended_guests(self.source)
    }

    /// Samples a healthy copy, and applies the limits to it.
    fn steer(&mut self) {
        let (elapsed, migration) = (self.began.elapsed(), self.source.seen.migration.clone());
        let (sampled, pass) =
            self.record.samples.last().map_or((Duration::ZERO, 0), |it| (it.elapsed, it.pass));
        // QEMU throttles between passes, and the copy may end with the next one.
        let is_news = migration.ram.dirty_sync_count > pass;
        let interval = if is_news { SAMPLE_INTERVAL.start } else { sample_interval(sampled) };
        if migration.status == "active" && elapsed >= sampled + interval {
            self.sample(elapsed);
        }

        self.record.gave_up = if self.interrupt.happened() {
            Some("interrupted".to_owned())
        } else if self.source_mangles_the_guest() {
            Some(workarounds::SUSPENDED.to_owned())
        } else {
            self.limits.exceeded(elapsed, &self.record.samples)
        };
        self.facts.give_up = self.record.gave_up.is_some();

        // Connecting and setting up each take as many round trips as a pass, and are slowed by different work.
        let measured = self.record.connect_pause.min(Duration::from_millis(migration.setup_ms));
        self.limits.round_trips = measured.saturating_sub(LOCAL_WORK);
        let due = self.limits.downtime(migration.ram.dirty_sync_count, self.record.samples.last());
        if due > self.allowed_downtime && self.facts.owner != Owner::Other {
            self.allowed_downtime = due;
            self.source.send("migrate-set-parameters", json!({"downtime-limit": due.as_millis()}));
        }
    }

    fn sample(&mut self, elapsed: Duration) {
        let status = self.source.recent_device_status();
        let wire_bytes =
            status.and_then(|now| now.sent.wire_bytes.checked_sub(self.wire_bytes_before));
        let sample =
            Sample::after(&self.record.samples, elapsed, &self.source.seen.migration, wire_bytes);
        self.source.watcher.sampled(&sample);
        self.record.samples.push(sample);
    }
}

fn sample_interval(elapsed: Duration) -> Duration {
    (elapsed / 20).clamp(SAMPLE_INTERVAL.start, SAMPLE_INTERVAL.end)
}

fn resume(side: &mut Side<'_>, then_stop: bool) -> Answer {
    tracing::info!("resuming the guest on the {}", side.role);
    let ticket = side.send("cont", json!({}));
    if then_stop {
        side.send("stop", json!({}));
    }
    let answer = ticket.and_then(|ticket| side.answer(ticket, "cont"));
    answer_to_cont(side, answer)
}

fn answer_to_cont(side: &Side<'_>, answer: Option<Value>) -> Answer {
    match answer {
        Some(_) => Answer::Resumed,
        None if side.lost.is_none() => Answer::Refused,
        None => Answer::Nothing,
    }
}
