//! The iWARP wire format and pageferry's extensions, with no I/O, threads or clock.
//!
//! ```text
//! initiator                             responder
//!     ── MPA request (offer bit) ──────────▶         setup
//!     ◀───────── MPA reply (invitation) ────
//!     ── Hello ────────────────────────────▶         only between two pageferry ends
//!     ══ Join, on each lane ═══════════════▶         lane
//!     ◀─────────────────────────── Welcome ─
//!     ◀── frames, on the first connection ─▶         Outbound, Inbound
//!     ◀══ batches, on each lane ═══════════▶         lane, order
//! ```
//!
//! The responder invites to the highest version it speaks, and the initiator answers with the
//! lower of that and its own. `docs/protocol.md` has every byte.

#![forbid(unsafe_code)]

pub mod by_hand;
pub mod credit;
pub mod envelope;
mod frame;
mod inbound;
pub mod lane;
mod message;
pub mod order;
mod outbound;
pub mod qemu;
pub mod setup;
mod violation;

pub use frame::{MAX_FRAME_LEN, MAX_PAYLOAD};
pub use inbound::{Content, Frame, Inbound};
pub use message::{Atomic, Control, Message};
pub use outbound::{OpenFrame, Outbound};
pub use violation::{Refusal, Termination, Violation};

/// The highest version of pageferry's extensions that this crate speaks.
pub const VERSION: u8 = 2;

/// A key and an address under it: an STag and a tagged offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The STag.
    pub key: u32,
    /// The tagged offset.
    pub addr: u64,
}

impl Place {
    /// The place `bytes` further on. One that would wrap is in no region.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self { addr: self.addr.saturating_add(bytes as u64), ..self }
    }
}

/// One frame's share of a message that carries the program's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where the bytes go.
    pub destination: Destination,
    /// How many there are.
    pub len: usize,
    /// Whether they end the message.
    pub last: bool,
}

/// Where a segment's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Destination {
    /// An RDMA Write.
    Write(Place),
    /// The answer to the oldest Read.
    Response(Place),
    /// A Send, at `offset` in the oldest receive.
    Receive { offset: usize, solicited: bool, immediate: Option<u32> },
}

/// What a parser made of the bytes so far.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parsed<T> {
    /// Call again with at least this many bytes in all.
    Need(usize),
    /// The result, and the number of bytes that it used.
    Done(T, usize),
}

impl<T> Parsed<T> {
    /// Converts the result, if there is one.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Parsed<U> {
        match self {
            Self::Need(len) => Parsed::Need(len),
            Self::Done(item, used) => Parsed::Done(convert(item), used),
        }
    }
}
