//! Exit statuses. Scripts rely on these numbers.

use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::migrate::Outcome;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// It did what was asked.
    Done = 0,
    /// It failed. For a migration, the guest stayed on the source.
    Failed = 1,
    /// The arguments make no sense.
    Usage = 2,
    /// The guest runs on at most one host, and the operator has to find out which.
    InDoubt = 3,
    /// A signal stopped it.
    Interrupted = 130,
}

impl Exit {
    /// The status for a migration.
    pub(crate) fn for_outcome(outcome: Outcome, interrupt: &Interrupt) -> Self {
        match outcome {
            Outcome::Moved => Self::Done,
            Outcome::Stayed if interrupt.happened() => Self::Interrupted,
            Outcome::Stayed => Self::Failed,
            Outcome::InDoubt => Self::InDoubt,
        }
    }
}
