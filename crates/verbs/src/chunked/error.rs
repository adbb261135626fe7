//! What can go wrong in a chunked transfer.

use std::io;
use std::time::Duration;

use crate::{ConnectionError, Error};

/// Why a chunked transfer cannot go on. Give up its channel after any of them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ChunkError {
    #[error("the peer gave up: {0}")]
    Aborted(String),
    #[error("cancelled")]
    Cancelled,
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer was silent for {0:?}: it is frozen, or the network is down")]
    Silent(Duration),
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    #[error(
        "the two ends speak versions {0} and {1} of the chunk protocol: install the same release \
         of pageferry on both"
    )]
    Versions(u32, u32),
    #[error("the two ends' memories differ in number or length: give both the same layout")]
    Lengths,
    #[error("a pin budget of {budget} bytes is too small: allow at least {least}")]
    BudgetTooSmall { budget: u64, least: u64 },
    #[error(
        "one end asks to pin all {bytes} bytes, but a pin budget or a device allows only \
         {allowed}: register in chunks, or raise the budget or `ulimit -l`"
    )]
    CannotPinAll { bytes: u64, allowed: u64 },
    #[error("the range {start}..{end} is not inside memory {part}")]
    OutOfBounds { part: usize, start: usize, end: usize },
    #[error("a message of {len} bytes is longer than the limit of {limit}")]
    MessageTooLong { len: usize, limit: usize },
    #[error(transparent)]
    Device(#[from] Error),
    #[error(transparent)]
    Access(#[from] io::Error),
}

impl From<ConnectionError> for ChunkError {
    fn from(error: ConnectionError) -> Self {
        Self::Device(error.into())
    }
}
