//! The parts of a work request in the form that the device takes.

use pageferry_abi::ibv_sge;
use pageferry_verbs::{
    Data, DeviceAddr, LocalKey, LocalSlice, Operation, RemoteAddr, RemoteKey, Request, RequestFlags,
};
use smallvec::SmallVec;

use crate::boundary::Errno;

pub(super) const UNKNOWN_OPERATIONS: &str =
    "requests other than Send, Write, Read and the two atomics";

pub(super) type Slices = SmallVec<[LocalSlice; 4]>;
pub(super) type InlineBytes = SmallVec<[u8; 256]>;

pub(super) fn slice(element: &ibv_sge) -> LocalSlice {
    let (addr, key) = (DeviceAddr(element.addr), LocalKey(element.lkey));
    LocalSlice { addr, len: element.length as usize, key }
}

pub(super) fn slices(elements: &[ibv_sge]) -> Slices {
    elements.iter().map(slice).collect()
}

pub(super) fn remote(key: u32, addr: u64) -> RemoteAddr {
    RemoteAddr { addr: DeviceAddr(addr), key: RemoteKey(key) }
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) drafts: Vec<Draft>,
    /// The builders return nothing, so the first mistake waits for `ibv_wr_complete`.
    pub(super) mistake: Option<Errno>,
}

pub(super) struct Draft {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) flags: RequestFlags,
    pub(super) payload: Payload,
}

#[allow(clippy::large_enum_variant, reason = "a box would cost an allocation for each request")]
pub(super) enum Payload {
    Registered(Slices),
    Inline(InlineBytes),
}

impl Draft {
    pub(super) fn request(&self) -> Request<'_> {
        let data = match &self.payload {
            Payload::Registered(slices) => Data::Registered(slices),
            Payload::Inline(bytes) => Data::Inline(bytes),
        };
        Request { id: self.id, operation: self.operation, data, flags: self.flags }
    }
}
