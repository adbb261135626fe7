//! How a migration can fail, and where the guest is then.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use pageferry_verbs::chunked::ChunkError;
use pageferry_verbs::memory::MemoryError;

pub(crate) type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// What a VMM's hook returns.
pub type HookResult<T = ()> = Result<T, AnyError>;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A migration after which the source must not resume the guest, nor the destination discard it.
///
/// Doubt is on this side of the `Result`, so code that treats all errors alike is still right.
#[derive(Debug)]
#[must_use = "the guest may be in doubt"]
pub enum Handover<T> {
    /// The guest is the destination's.
    Moved(T),
    /// Contact was lost in the middle of the handover. This host has the whole guest, paused. Ask
    /// the other host: if the guest runs there discard this copy, else resume exactly one.
    InDoubt(Error, T),
}

/// The guest is the source's, and is as it was unless the cause is [`Error::NotResumed`]. The
/// destination's copy is to be thrown away.
#[derive(Debug, thiserror::Error)]
#[error("the guest stayed on the source: {cause}")]
#[non_exhaustive]
pub struct Stayed<T> {
    /// What went wrong.
    pub cause: Error,
    /// How far the migration had come.
    pub report: Box<T>,
}

impl<T> Stayed<T> {
    pub(crate) fn new(cause: Error, report: T) -> Self {
        Self { cause, report: Box::new(report) }
    }
}

pub(crate) type Ending<T> = Result<Handover<T>, Stayed<T>>;

pub(crate) fn flatten<T>(ending: Ending<T>) -> Result<T, Failure> {
    match ending {
        Ok(Handover::Moved(report)) => Ok(report),
        Ok(Handover::InDoubt(cause, _)) => Err(Failure::InDoubt(cause)),
        Err(stayed) => Err(Failure::Stayed(stayed.cause)),
    }
}

/// A migration that did not end as *moved*. Whatever happens, the guest never runs on both hosts.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The guest is the source's, and runs there unless the cause is [`Error::NotResumed`]. The
    /// destination's copy is to be thrown away.
    #[error("the guest stayed on the source: {0}")]
    Stayed(Error),
    /// Contact was lost in the middle of the handover. This host has the whole guest, paused.
    #[error(
        "the guest is whole but paused here, and may run on the other host: {0}. Find out from \
         that host; if the guest runs there discard this copy, else resume exactly one of the two"
    )]
    InDoubt(Error),
}

impl Failure {
    /// What went wrong.
    pub fn cause(&self) -> &Error {
        let (Self::Stayed(cause) | Self::InDoubt(cause)) = self;
        cause
    }
}

/// What went wrong, with the cure where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("the other host gave up: {0}")]
    Peer(String),
    #[error("cancelled")]
    Cancelled,
    #[error("{0}")]
    Refused(String),
    #[error(
        "the two hosts speak versions {0} and {1} of the migration protocol: install the same \
         release of pageferry on both"
    )]
    Versions(u32, u32),
    #[error(
        "memory region {index} is {at_source} at the source but {at_destination} at the \
         destination: give the guest the same memory on both hosts"
    )]
    Layout { index: usize, at_source: String, at_destination: String },
    #[error(
        "the guest dirties memory faster than the link carries it, even when throttled: the last \
         {bytes} bytes do not fit in {max_downtime:?}. Allow a longer downtime, use a faster link, \
         set a deadline that switches over, or check that the VMM implements `throttle`"
    )]
    NotConverging { bytes: u64, max_downtime: Duration },
    #[error(
        "the guest was not ready to switch over within its deadline of {0:?}: allow more time or \
         a longer downtime, or have the deadline switch over"
    )]
    Deadline(Duration),
    #[error(
        "{what} is not the memory that is being moved, at guest address {address:#x}: make the \
         `Ram` and the tracker from the guest's present memory, and plug none in meanwhile"
    )]
    OtherMemory { what: &'static str, address: u64 },
    #[error("{what} has {len} bytes, but must have less than 64 MiB")]
    TooLong { what: &'static str, len: usize },
    #[error("cannot {action}: {cause}")]
    Hook { action: &'static str, cause: AnyError },
    #[error("{before}; then it could not be resumed, so it is still paused: {cause}")]
    NotResumed { before: Box<Error>, cause: Box<Error> },
    #[error("cannot track the guest's writes: {0}")]
    Tracker(io::Error),
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the other host broke the migration protocol")]
    Protocol,
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Transfer(ChunkError),
}

impl Error {
    pub(crate) fn hook(action: &'static str) -> impl Fn(AnyError) -> Self {
        // The hooks of a file fail with our own errors, which need no mention of a guest.
        move |cause| cause.downcast().map_or_else(|cause| Self::Hook { action, cause }, |own| *own)
    }
}

impl From<ChunkError> for Error {
    fn from(error: ChunkError) -> Self {
        match error {
            ChunkError::Aborted(reason) => Self::Peer(reason),
            ChunkError::Cancelled => Self::Cancelled,
            other => Self::Transfer(other),
        }
    }
}
