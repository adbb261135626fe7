//! The error of every parser here.

/// Input that makes no sense, with what to type instead. Ends a command with exit status 2.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);
