//! How a request went.

use num_enum::{FromPrimitive, IntoPrimitive};
use pageferry_abi as abi;

/// How a request went, by the numbers of libibverbs. Anything but success puts its queue pair in
/// the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromPrimitive, IntoPrimitive, thiserror::Error)]
#[repr(u32)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Status {
    #[error("success")]
    Success = abi::IBV_WC_SUCCESS,
    #[error("the message is longer than the receive buffer")]
    LocalLength = abi::IBV_WC_LOC_LEN_ERR,
    #[error("a local key, range or access right is wrong")]
    LocalProtection = abi::IBV_WC_LOC_PROT_ERR,
    #[error("the connection had ended")]
    Flushed = abi::IBV_WC_WR_FLUSH_ERR,
    #[error("the peer found the request invalid")]
    RemoteInvalidRequest = abi::IBV_WC_REM_INV_REQ_ERR,
    #[error("the peer refused the key, range or access")]
    RemoteAccess = abi::IBV_WC_REM_ACCESS_ERR,
    #[error("the peer could not carry it out")]
    RemoteOperation = abi::IBV_WC_REM_OP_ERR,
    #[error("the peer did not answer")]
    RetriesExceeded = abi::IBV_WC_RETRY_EXC_ERR,
    /// Another `ibv_wc_status`, from a NIC.
    #[error("the device reported status {0}")]
    #[num_enum(catch_all)]
    Other(u32),
}
