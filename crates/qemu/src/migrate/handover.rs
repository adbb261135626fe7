//! Who may run the guest: a pure state machine, told what was observed and answering with what to do.
//!
//! The destination has been told to `stop` beforehand, so it never starts the guest by itself, and a source that has
//! sent everything never resumes by itself. So the guest runs twice only if somebody resumes the wrong side:
//!
//! - we resume nothing unless the source's migration is proved to be ours;
//! - we resume the destination only when the source is known not to run;
//! - we resume the source only when the destination is known never to have run.
//!
//! QMP cannot make a `cont` depend on a state, so another client's may slip in between our look and ours. We
//! therefore look once more afterwards. `model.rs` checks all of this.

/// What the source was last seen doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// A migration is under way, or being cancelled.
    Sending,
    /// It has sent everything and keeps the guest paused.
    Sent,
    /// No migration is under way, and the guest is there in a run state of its own.
    Holds,
    /// The migration failed, but QEMU keeps the guest paused as if it had been sent. QEMU 7.2 does so.
    Stranded,
    /// Its process has ended.
    Dead,
    /// It does not answer, so it may be running the guest.
    Unknown,
}

/// What the destination was last seen doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Destination {
    /// It waits for the guest, or is loading it.
    Receiving,
    /// It holds the whole guest, which has not run there.
    Loaded,
    /// It failed, ended or does not answer.
    Lost,
    /// The guest has been started there.
    Ran,
}

/// Whose migration the source reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    Us,
    Unproven,
    Other,
}

/// The run state that the operator or the guest itself has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Guest {
    /// Running, or suspended and able to wake up.
    #[default]
    Live,
    Paused,
    /// Never started, switched off, crashed, or stopped by an error.
    Halted,
}

/// What came of a `cont`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Answer {
    Resumed,
    Refused,
    /// It may have been carried out, or may be yet.
    Nothing,
}

/// What is known at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Facts {
    pub source: Source,
    /// The guest was last seen running on both sides.
    pub both_run: bool,
    pub destination: Destination,
    pub owner: Owner,
    pub guest: Guest,
    /// Our destination has reported a connection, so the guest went to it and not to some other QEMU.
    pub connected: bool,
    /// An agent beside the destination can wait there for the guest, and has not been asked to yet.
    pub may_offer: bool,
    /// The operator or a limit wants the migration to end.
    pub give_up: bool,
    pub cancel_sent: bool,
    /// The stall timeout has passed since the copy ended or was given up.
    pub overdue: bool,
    pub destination_resumed: Option<Answer>,
    pub source_resumed: Option<Answer>,
}

impl Facts {
    /// What is known when the source has just accepted our `migrate`.
    pub(super) const AT_START: Self = Self {
        source: Source::Sending,
        both_run: false,
        destination: Destination::Receiving,
        owner: Owner::Us,
        guest: Guest::Live,
        connected: false,
        may_offer: false,
        give_up: false,
        cancel_sent: false,
        overdue: false,
        destination_resumed: None,
        source_resumed: None,
    };

    /// Whether, on course, what was just seen of the source needs no fresh look at the destination. A source that
    /// holds the guest must end the migration at once, or its earlier `completed` could be believed after all.
    pub(super) fn spares_the_destination(&self) -> bool {
        self.source == Source::Holds
            || self.owner == Owner::Us && matches!(self.source, Source::Sending | Source::Sent)
    }

    /// Nothing has gone wrong or been resumed, so that the next round trip may fall into the blackout. Meanwhile a far
    /// destination is not looked at while the source sends, and a far source's `completed` is taken at its word.
    pub(super) fn is_on_course(&self) -> bool {
        matches!(self.destination, Destination::Receiving | Destination::Loaded)
            && self.guest == Guest::Live
            && self.connected
            && !(self.give_up || self.cancel_sent || self.overdue)
            && (self.source_resumed, self.destination_resumed) == (None, None)
    }
}

/// What to do next. Each step but the last is followed by a look at the destination, then at the source.
///
/// Until the first resumption or cancellation, a far side's events may stand in for a look: see [`Facts::is_on_course`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Wait,
    Cancel,
    ResumeDestination,
    /// Has the destination's agent resume it if it is loaded, or soon will be. That saves the round trips of a look.
    OfferResume,
    /// For a paused guest, `stop` follows at once: only `cont` takes QEMU out of `postmigrate`.
    ResumeSource,
    /// The guest runs on both sides. Ends as [`Doubt::RanTwice`].
    StopSource,
    End(Ending),
}

/// How a migration ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Ending {
    Moved,
    Stayed,
    InDoubt(Doubt),
}

/// Why we cannot say where the guest runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub(super) enum Doubt {
    #[display("the source did not confirm that it has either kept or given up the guest")]
    SourceUnknown,
    #[display("the source's QEMU ended before the destination could take the guest over")]
    SourceDied,
    #[display("the guest shut down during the copy, and the source's QEMU ended with it")]
    ShutDown,
    #[display("the handover failed, and the source did not confirm that it has resumed")]
    SourceNotResumed,
    #[display("the destination was told to resume the guest and did not confirm it")]
    DestinationUnconfirmed,
    #[display("the source has sent the guest, but the destination reported no connection")]
    WentElsewhere,
    #[display("the destination has run the guest, and the source has not given it up")]
    ResumedByAnother,
    #[display(
        "another client resumed one side during the handover, so the guest ran on both; the source was told to stop"
    )]
    RanTwice,
    /// The source's migration is another client's, or an earlier command's.
    #[display(
        "the source is in a migration that is not this command's, or has sent its guest in one"
    )]
    OtherMigration,
    /// We began nothing, and the source has no guest or does not answer.
    #[display("the guest was not seen on the source")]
    Unseen,
}

pub(super) fn decide(facts: &Facts) -> Step {
    use {Destination::*, Ending::*, Source::*, Step::*};

    let answers = (facts.source_resumed, facts.destination_resumed);
    let we_acted = facts.cancel_sent && facts.source == Holds || answers != (None, None);
    let destination = match facts.destination_resumed {
        Some(Answer::Resumed) => Ran,
        Some(Answer::Refused) if facts.destination != Ran => Lost,
        _ => facts.destination,
    };
    match (facts.source, destination, answers) {
        (_, Ran, _) if facts.both_run && we_acted => return StopSource,
        (_, Ran, _) if facts.owner == Owner::Other && we_acted => {
            return End(InDoubt(Doubt::ResumedByAnother));
        }
        (Holds | Stranded, Ran, _) => return End(InDoubt(Doubt::ResumedByAnother)),
        (Sent, _, (Some(Answer::Resumed), _)) => return End(InDoubt(Doubt::OtherMigration)),
        (_, _, (Some(Answer::Resumed), _)) => return End(Stayed),
        (_, _, (Some(_), _)) => return End(InDoubt(Doubt::SourceNotResumed)),
        (_, _, (_, Some(Answer::Resumed))) => return End(Moved),
        (_, _, (_, Some(Answer::Nothing))) => return End(InDoubt(Doubt::DestinationUnconfirmed)),
        _ => {}
    }

    let ours = facts.owner == Owner::Us;
    // A destination that is still receiving shows that our migration goes on.
    let may_cancel = ours || facts.owner == Owner::Unproven && destination == Receiving;
    let wants_cancel = !facts.cancel_sent && (facts.give_up || destination == Lost);
    match (facts.source, destination) {
        (Holds, _) => End(Stayed),
        (Stranded, _) if ours && facts.guest != Guest::Halted => ResumeSource,
        (Stranded, _) => End(Stayed),
        (Sent | Dead, Ran) => End(Moved),
        _ if facts.owner == Owner::Other => End(InDoubt(Doubt::OtherMigration)),

        // Cancelling now would make QEMU resume the source beside the running destination.
        (Sending, Ran) if !facts.overdue => Wait,
        (_, Ran) => End(InDoubt(Doubt::ResumedByAnother)),
        (Sending, _) if wants_cancel && may_cancel => Cancel,
        (Sending, _) if !facts.overdue => Wait,
        // Should it wake up, it may find the cancellation waiting and keep the guest.
        (Sending | Unknown, _) if !facts.cancel_sent && may_cancel => Cancel,
        (Sending | Unknown, _) => End(InDoubt(Doubt::SourceUnknown)),

        (Sent, Receiving)
            if ours && facts.guest == Guest::Live && facts.may_offer && !facts.overdue =>
        {
            OfferResume
        }
        (Sent | Dead, Receiving) if !facts.overdue => Wait,
        (Sent | Dead, Loaded) if ours && facts.guest == Guest::Live => ResumeDestination,
        (Sent | Dead, Loaded) if ours => End(Moved),
        (Dead, _) => End(InDoubt(Doubt::SourceDied)),
        (Sent, _) if !ours => End(InDoubt(Doubt::OtherMigration)),
        (Sent, _) if !facts.connected => End(InDoubt(Doubt::WentElsewhere)),
        (Sent, _) if facts.guest == Guest::Halted => End(Stayed),
        (Sent, _) => ResumeSource,
    }
}
