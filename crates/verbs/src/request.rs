//! What can be posted to a send queue.

use pageferry_abi as abi;

use crate::{Completed, LocalSlice, RemoteAddr};

/// One piece of work. Requests of a queue pair take effect and complete in posting order.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub operation: Operation,
    /// The bytes to send, or where a Read or an atomic stores its result.
    pub data: Data<'a>,
    /// How to do it.
    pub flags: RequestFlags,
}

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Operation {
    /// Fills the peer's next posted receive, whose completion carries `immediate`.
    Send { immediate: Option<u32> },
    /// Writes to the peer's memory. With `immediate` it also uses up a receive there.
    Write { to: RemoteAddr, immediate: Option<u32> },
    /// Reads the peer's memory.
    Read { from: RemoteAddr },
    /// Adds to an aligned `u64` of the peer, and returns its old value.
    FetchAdd { at: RemoteAddr, add: u64 },
    /// Stores `new` in an aligned `u64` of the peer if that is `expected`; returns the old value.
    CompareSwap { at: RemoteAddr, expected: u64, new: u64 },
}

impl Operation {
    /// Whether the peer answers it with data.
    pub(crate) fn has_response(self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Write { .. })
    }

    pub(crate) fn completed(self) -> Completed {
        match self {
            Self::Send { .. } => Completed::Send,
            Self::Write { .. } => Completed::Write,
            Self::Read { .. } => Completed::Read,
            Self::FetchAdd { .. } => Completed::FetchAdd,
            Self::CompareSwap { .. } => Completed::CompareSwap,
        }
    }
}

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// Registered memory, which the device uses until the request completes.
    Registered(&'a [LocalSlice]),
    /// Any bytes, copied while posting. For Sends and Writes.
    Inline(&'a [u8]),
}

impl Data<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Registered(slices) => total_len(slices),
            Self::Inline(bytes) => bytes.len(),
        }
    }
}

pub(crate) fn total_len(slices: &[LocalSlice]) -> usize {
    slices.iter().fold(0, |sum, slice| sum.saturating_add(slice.len))
}

bitflags::bitflags! {
    /// How a request is carried out. The bits are those of libibverbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RequestFlags: u32 {
        /// Starts only after earlier Reads and atomics have completed.
        const FENCE = abi::IBV_SEND_FENCE;
        /// Gives a completion on success too. Without it, the request holds its place in the
        /// queue until a later completion is polled.
        const SIGNALLED = abi::IBV_SEND_SIGNALED;
        /// Wakes a peer that waits with [`Wake::Solicited`](crate::Wake::Solicited).
        const SOLICITED = abi::IBV_SEND_SOLICITED;
    }
}
