//! A request, from its posting until it starts.

use pageferry_iwarp::{Place, Refusal};
use smallvec::SmallVec;

use crate::soft::keys::{Keys, Slices};
use crate::{Access, Data, DeviceAddr, Operation, RemoteAddr, RemoteKey, Request, RequestFlags};

/// A request with its local side checked.
pub(super) struct Work {
    pub(super) operation: Operation,
    pub(super) flags: RequestFlags,
    pub(super) len: usize,
    /// A refusal fails the request only when its turn comes.
    pub(super) local: Result<Local, Refusal>,
}

pub(super) enum Local {
    Registered(Slices),
    Inline(SmallVec<[u8; 64]>),
    Zeros,
}

impl Work {
    pub(super) fn new(request: &Request<'_>, keys: &Keys) -> Self {
        let Request { operation, flags, data, .. } = *request;
        let needs = if operation.has_response() { Access::LOCAL_WRITE } else { Access::empty() };
        let local = match data {
            Data::Registered(slices) => keys.resolve_local(slices, needs).map(Local::Registered),
            Data::Inline(bytes) => Ok(Local::Inline(SmallVec::from_slice(bytes))),
        };
        Self { operation, flags, len: data.len(), local }
    }

    pub(super) fn zeros(to: Place, len: usize) -> Self {
        let to = RemoteAddr { key: RemoteKey(to.key), addr: DeviceAddr(to.addr) };
        let operation = Operation::Write { to, immediate: None };
        Self { operation, flags: RequestFlags::empty(), len, local: Ok(Local::Zeros) }
    }

    /// Whether it uses up a receive at the peer.
    pub(super) fn needs_receive(&self) -> bool {
        matches!(
            self.operation,
            Operation::Send { .. } | Operation::Write { immediate: Some(_), .. }
        )
    }
}
