//! Who may run the guest: a pure state machine, told what was observed and answering with what to do.
//!
//! The destination has been told to `stop` beforehand, so it never starts the guest by itself, and a source that has
//! sent everything never resumes by itself. So the guest runs twice only if we resume the wrong side:
//!
//! - the destination is resumed only when the source is known not to run;
//! - the source is resumed only when the destination is known never to have run.

/// What the source was last seen doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// The migration is under way, or being cancelled.
    Sending,
    /// It has sent everything and keeps the guest paused.
    Sent,
    /// The migration failed, and QEMU has put the guest back as it was.
    Kept,
    /// The migration failed, but QEMU has left the guest paused.
    KeptPaused,
    /// Its process ended while it was sending.
    Dead,
    /// It does not answer, so it may be running the guest.
    Unknown,
}

/// What the destination was last seen doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Destination {
    /// It waits for the guest, or is loading it.
    Receiving,
    /// It holds the whole guest, paused.
    Loaded,
    /// It failed, ended or does not answer.
    Lost,
    /// Somebody else has started the guest there.
    Ran,
}

/// What came of a `cont`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Resumed,
    Refused,
    /// It may have been carried out, or may be yet.
    Nothing,
}

/// What is known at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    pub source: Source,
    pub destination: Destination,
    /// Our destination has reported a connection, so the guest went to it and not to some other QEMU.
    pub connected: bool,
    /// The guest was running when we began.
    pub was_running: bool,
    /// The operator or a limit wants the migration to end.
    pub give_up: bool,
    pub cancel_sent: bool,
    /// The stall timeout has passed since the source finished or was cancelled.
    pub overdue: bool,
    pub destination_resumed: Option<Answer>,
    pub source_resumed: Option<Answer>,
}

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    Cancel,
    ResumeDestination,
    ResumeSource,
    End(Ending),
}

/// How a migration ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Moved,
    Stayed,
    InDoubt(Doubt),
}

/// Why we cannot say where the guest runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doubt {
    SourceUnknown,
    SourceDied,
    SourceNotResumed,
    DestinationUnconfirmed,
    WentElsewhere,
    ResumedByAnother,
    /// An earlier command left its migration unfinished.
    EarlierMigration,
}

pub(super) fn decide(facts: &Facts) -> Step {
    use {Destination::*, Ending::*, Source::*, Step::*};

    match (facts.source_resumed, facts.destination_resumed) {
        (Some(Answer::Resumed), _) => return End(Stayed),
        (Some(_), _) => return End(InDoubt(Doubt::SourceNotResumed)),
        (_, Some(Answer::Resumed)) => return End(Moved),
        (_, Some(Answer::Nothing)) => return End(InDoubt(Doubt::DestinationUnconfirmed)),
        _ => {}
    }
    let refused = facts.destination_resumed.is_some() && facts.destination != Ran;
    let destination = if refused { Lost } else { facts.destination };

    match (facts.source, destination) {
        (Sent | Dead, Ran) => End(Moved),
        // Cancelling now would make QEMU resume the source beside the running destination.
        (Sending, Ran) if !facts.overdue => Wait,
        (_, Ran) => End(InDoubt(Doubt::ResumedByAnother)),

        (Sending, _) if facts.cancel_sent && facts.overdue => End(InDoubt(Doubt::SourceUnknown)),
        (Sending, _) if !facts.cancel_sent && (facts.give_up || destination == Lost) => Cancel,
        (Sending, _) => Wait,
        // Should it wake up, it may find the cancellation waiting and keep the guest.
        (Unknown, _) if !facts.cancel_sent => Cancel,
        (Unknown, _) => End(InDoubt(Doubt::SourceUnknown)),

        (KeptPaused, _) if facts.was_running => ResumeSource,
        (Kept | KeptPaused, _) => End(Stayed),

        (Sent | Dead, Loaded) if facts.was_running => ResumeDestination,
        (Sent | Dead, Loaded) => End(Moved),
        (Sent | Dead, Receiving) if !facts.overdue => Wait,
        (Dead, _) => End(InDoubt(Doubt::SourceDied)),
        (Sent, _) if !facts.connected => End(InDoubt(Doubt::WentElsewhere)),
        (Sent, _) if facts.was_running => ResumeSource,
        (Sent, _) => End(Stayed),
    }
}

#[cfg(test)]
mod tests {
    use super::{Destination::*, Ending::*, Source::*, Step::*, *};

    /// Every combination, possible or not.
    fn all_facts() -> Vec<Facts> {
        let answers = [None, Some(Answer::Resumed), Some(Answer::Refused), Some(Answer::Nothing)];
        let mut all = Vec::new();
        for source in [Sending, Sent, Kept, KeptPaused, Dead, Unknown] {
            for destination in [Receiving, Loaded, Lost, Ran] {
                all.extend((0..512_usize).map(|bits| Facts {
                    source,
                    destination,
                    connected: bits & 1 != 0,
                    was_running: bits & 2 != 0,
                    give_up: bits & 4 != 0,
                    cancel_sent: bits & 8 != 0,
                    overdue: bits & 16 != 0,
                    destination_resumed: answers[(bits >> 5) & 3],
                    source_resumed: answers[bits >> 7],
                }));
            }
        }
        all
    }

    fn whenever(step: Step, holds: impl Fn(&Facts) -> bool) {
        let cases: Vec<_> = all_facts().into_iter().filter(|facts| decide(facts) == step).collect();
        assert!(!cases.is_empty(), "{step:?} is never chosen");
        for facts in cases {
            assert!(holds(&facts), "{step:?} for {facts:?}");
        }
    }

    #[test]
    fn the_destination_is_resumed_once_and_only_when_the_source_cannot_run() {
        whenever(ResumeDestination, |facts| {
            matches!(facts.source, Sent | Dead)
                && facts.destination == Loaded
                && facts.was_running
                && (facts.source_resumed, facts.destination_resumed) == (None, None)
        });
    }

    #[test]
    fn the_source_is_resumed_once_and_only_when_no_other_copy_can_have_run() {
        whenever(ResumeSource, |facts| {
            (facts.source == KeptPaused || facts.source == Sent && facts.connected)
                && facts.destination != Ran
                && facts.was_running
                && facts.source_resumed.is_none()
                && matches!(facts.destination_resumed, None | Some(Answer::Refused))
        });
    }

    #[test]
    fn a_cancellation_is_sent_once_and_never_beside_a_running_destination() {
        whenever(Cancel, |facts| !facts.cancel_sent && facts.destination != Ran);
    }

    #[test]
    fn moved_means_that_the_destination_has_the_guest_as_it_was() {
        whenever(End(Moved), |facts| {
            let left = matches!(facts.source, Sent | Dead);
            let arrived =
                facts.destination == Ran || facts.destination == Loaded && !facts.was_running;
            facts.source_resumed.is_none()
                && (facts.destination_resumed == Some(Answer::Resumed) || left && arrived)
        });
    }

    #[test]
    fn stayed_means_that_the_source_has_the_guest_as_it_was() {
        whenever(End(Stayed), |facts| {
            let paused_as_before = matches!(facts.source, Sent | KeptPaused) && !facts.was_running;
            facts.source_resumed == Some(Answer::Resumed)
                || (facts.source == Kept || paused_as_before) && facts.destination != Ran
        });
    }

    #[test]
    fn only_a_healthy_copy_is_waited_for_without_limit() {
        whenever(Wait, |facts| {
            !facts.overdue
                || facts.source == Sending
                    && !facts.give_up
                    && matches!(facts.destination, Receiving | Loaded)
        });
    }

    #[test]
    fn a_destination_lost_before_it_was_resumed_never_leaves_a_live_source_in_doubt() {
        for facts in all_facts() {
            let answered =
                matches!(facts.source, Sent | Kept | KeptPaused) && facts.source_resumed.is_none();
            if answered
                && facts.connected
                && facts.destination == Lost
                && facts.destination_resumed.is_none()
            {
                assert!(matches!(decide(&facts), ResumeSource | End(Stayed)), "{facts:?}");
            }
        }
    }
}
