//! How a request went.

/// How a request went. Anything but success puts its queue pair in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Status {
    #[error("success")]
    Success,
    #[error("the message is longer than the receive buffer")]
    LocalLength,
    #[error("a local key, range or access right is wrong")]
    LocalProtection,
    #[error("the connection had ended")]
    Flushed,
    #[error("the peer found the request invalid")]
    RemoteInvalidRequest,
    #[error("the peer refused the key, range or access")]
    RemoteAccess,
    #[error("the peer could not carry it out")]
    RemoteOperation,
    #[error("the peer did not answer")]
    RetriesExceeded,
    /// Another `ibv_wc_status`, from a NIC.
    #[error("the device reported status {0}")]
    Other(u32),
}
