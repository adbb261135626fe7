//! What the source's answers and events prove: whose migration it reports, and the guest's state at switchover.
//!
//! QEMU gives a migration no name, and another client can end ours and start its own between two of our looks. Any
//! one of three proofs shows that this has not happened, so a lost event takes none of the others away:
//!
//! - the `MIGRATION` events lead from our command to the present status;
//! - the migration is older than our last look at ours;
//! - our destination holds the whole guest, and the source has not been resumed since our command.

use super::handover::{Guest, Owner};

/// The status of a migration, in the detail that matters here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Status {
    UnderWay,
    Completed,
    /// Failed, cancelled, or never begun.
    Failed,
}

/// An event of the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum News {
    MigrationBegan,
    MigrationEnded(Status),
    /// QEMU has collected dirty pages.
    Pass,
    /// The switchover has stopped the guest. QEMU says so from 10.0.
    Switchover,
    Stopped,
    Resumed,
    Suspended,
    WokeUp,
    /// The guest has switched itself off.
    ShutDown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Evidence {
    /// What events, or a look at our completed one, say of the latest migration; `None` if neither has.
    reported: Option<Status>,
    /// The source has accepted our `migrate`.
    claimed: bool,
    /// Since then it has begun another migration, or has run the guest that it had sent.
    superseded: bool,
    /// Since then it has been resumed.
    resumed: bool,
    guest: Guest,
    /// Passes since a running guest stopped, for as long as that may have been the switchover.
    passes_since_stop: Option<u8>,
    /// The guest sleeps, or did so when it was stopped.
    pub suspended: bool,
    pub shut_down: bool,
}

impl Evidence {
    /// The source has just accepted our `migrate`. If events are on, it has announced that before its answer.
    pub(super) fn claim(&mut self) {
        self.reported = self.reported.filter(|&status| status == Status::UnderWay);
        (self.claimed, self.resumed) = (true, false);
    }

    pub(super) fn hear(&mut self, news: News) {
        match news {
            News::MigrationBegan => {
                self.superseded |= self.claimed;
                self.reported = Some(Status::UnderWay);
            }
            News::MigrationEnded(status) => self.reported = Some(status),
            // The stop at switchover is followed by one pass at most, so a second shows that this one came earlier.
            News::Pass => match &mut self.passes_since_stop {
                Some(passes @ 0) => *passes = 1,
                Some(_) => self.see(Guest::Paused),
                None => {}
            },
            // That one pass comes after this event.
            News::Switchover if self.passes_since_stop == Some(1) => self.see(Guest::Paused),
            News::Stopped if self.guest == Guest::Live => self.passes_since_stop = Some(0),
            News::Stopped | News::Switchover => {}
            News::Resumed => {
                self.superseded |= self.claimed && self.reported == Some(Status::Completed);
                self.resumed = true;
                self.see(Guest::Live);
            }
            News::Suspended => self.suspended = true,
            News::WokeUp => self.suspended &= self.passes_since_stop.is_some(),
            News::ShutDown => {
                self.shut_down = true;
                self.see(Guest::Halted);
            }
        }
    }

    /// The source has given the guest's run state, and the switchover has not begun.
    pub(super) fn see(&mut self, guest: Guest) {
        (self.guest, self.passes_since_stop) = (guest, None);
    }

    /// The state of the guest now or, if the switchover has begun, just before.
    pub(super) fn guest(&self) -> Guest {
        self.guest
    }

    /// Whether it is known that the source has sent everything in our migration, and has not run since.
    pub(super) fn has_sent(&self) -> bool {
        self.reported == Some(Status::Completed) && !self.superseded
    }

    /// Whose migration the source reports as `status`. It `is_old` if it began before our last look at ours.
    pub(super) fn owner(
        &mut self,
        status: Status,
        is_old: bool,
        destination_loaded: bool,
    ) -> Owner {
        let ours_failed = self.reported == Some(Status::Failed);
        if self.superseded || ours_failed && status == Status::Completed {
            Owner::Other
        } else if self.reported == Some(status)
            || is_old
            || status == Status::Completed && destination_loaded && !self.resumed
        {
            // From here on a resumption supersedes it, whether or not events are on.
            if status == Status::Completed {
                self.reported = Some(status);
            }
            Owner::Us
        } else {
            Owner::Unproven
        }
    }
}
