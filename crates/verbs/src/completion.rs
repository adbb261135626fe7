//! What comes of a request.

use pageferry_abi as abi;

use crate::{Error, QueuePairNumber, Result, Status};

/// The outcome of a request. If it failed, only `id`, `status` and `queue_pair` count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The request's id.
    pub id: u64,
    /// How it went.
    pub status: Status,
    /// What it was.
    pub kind: Completed,
    /// Bytes received or read. The soft device counts those sent or written too.
    pub len: u32,
    /// The immediate value that came with a receive.
    pub immediate: Option<u32>,
    /// Where it was posted, or which queue pair used a shared receive.
    pub queue_pair: QueuePairNumber,
}

impl Completion {
    /// Turns a failure into an error.
    pub fn check(self) -> Result<Self> {
        match self.status {
            Status::Success => Ok(self),
            status => Err(Error::Failed { id: self.id, status }),
        }
    }
}

/// The kind of request that completed. The numbers are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
#[allow(missing_docs, reason = "named after the operations")]
pub enum Completed {
    Send = abi::IBV_WC_SEND,
    Write = abi::IBV_WC_RDMA_WRITE,
    Read = abi::IBV_WC_RDMA_READ,
    FetchAdd = abi::IBV_WC_FETCH_ADD,
    CompareSwap = abi::IBV_WC_COMP_SWAP,
    /// A receive that a Send filled.
    Receive = abi::IBV_WC_RECV,
    /// A receive that a Write with an immediate value used up.
    ReceiveWrite = abi::IBV_WC_RECV_RDMA_WITH_IMM,
}

/// Which completion makes an armed queue announce itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
    /// The next solicited receive or failure.
    Solicited,
    /// The next of any kind.
    Any,
}
