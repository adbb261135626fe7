//! Who may run the guest. Each host does what its state says, and moves on by how that went.
//!
//! The destination runs the guest only on the source's `Commit`. From the moment it may have sent
//! that, the source runs it only on the destination's word that it never will.

#[cfg(test)]
mod simulation;

use crate::error::{Ending, Error, Handover, Result, Stayed};

/// How a step went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// It worked, or the awaited message came.
    Done,
    /// The peer aborted, which it does only on ending as [`Outcome::Stayed`].
    Declined,
    /// Anything else: a hook failed, the link was lost, time ran out.
    Failed,
}

impl Event {
    /// What `result` means. The first error is kept in `cause`.
    pub(crate) fn of(result: Result<()>, cause: &mut Option<Error>) -> Self {
        let Err(error) = result else { return Self::Done };
        let event = if matches!(error, Error::Peer(_)) { Self::Declined } else { Self::Failed };
        cause.get_or_insert(error);
        event
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Outcome {
    Moved,
    Stayed,
    InDoubt,
}

impl Outcome {
    pub(crate) fn explain<T>(self, cause: Option<Error>, report: T) -> Ending<T> {
        let cause = cause.unwrap_or(Error::Protocol);
        match self {
            Self::Moved => Ok(Handover::Moved(report)),
            Self::Stayed => Err(Stayed::new(cause, report)),
            Self::InDoubt => Ok(Handover::InDoubt(cause, report)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Precopy,
    Pause,
    SendState,
    AwaitLoaded,
    SendCommit,
    AwaitRunning,
    Resume,
    End(Outcome),
}

impl Source {
    pub(crate) fn next(self, event: Event) -> Self {
        match (self, event) {
            (Self::Precopy, Event::Done) => Self::Pause,
            (Self::Pause, Event::Done) => Self::SendState,
            (Self::SendState, Event::Done) => Self::AwaitLoaded,
            (Self::AwaitLoaded, Event::Done) => Self::SendCommit,
            (Self::SendCommit, Event::Done) => Self::AwaitRunning,
            (Self::AwaitRunning, Event::Done) => Self::End(Outcome::Moved),
            // A send that failed may have arrived all the same.
            (Self::SendCommit | Self::AwaitRunning, Event::Failed) => Self::End(Outcome::InDoubt),
            (Self::Precopy | Self::Resume, _) => Self::End(Outcome::Stayed),
            (Self::End(_), _) => self,
            (_, Event::Declined | Event::Failed) => Self::Resume,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Destination {
    AwaitState,
    Load,
    SendLoaded,
    AwaitCommit,
    Resume,
    SendRunning,
    End(Outcome),
}

impl Destination {
    pub(crate) fn next(self, event: Event) -> Self {
        match (self, event) {
            (Self::AwaitState, Event::Done) => Self::Load,
            (Self::Load, Event::Done) => Self::SendLoaded,
            (Self::SendLoaded, Event::Done) => Self::AwaitCommit,
            (Self::AwaitCommit, Event::Done) => Self::Resume,
            (Self::Resume, Event::Done) => Self::SendRunning,
            (Self::SendRunning, _) => Self::End(Outcome::Moved),
            // The source may have committed, so this copy may be the only one left.
            (Self::SendLoaded | Self::AwaitCommit, Event::Failed) => Self::End(Outcome::InDoubt),
            (Self::End(_), _) => self,
            (_, Event::Declined | Event::Failed) => Self::End(Outcome::Stayed),
        }
    }
}
