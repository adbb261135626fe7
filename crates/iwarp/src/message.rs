//! Messages that fit one frame and carry none of the program's memory.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::frame::{Tagged, opcode};
use crate::{Place, Termination, Violation};

/// A message that the device itself acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Message {
    /// Asks for `len` bytes at `source`, to be addressed to `sink`.
    Read { sink: Place, len: u32, source: Place },
    /// Follows a Write of `len` bytes, and uses up a receive.
    Immediate { value: u32, len: u32, solicited: bool },
    /// Asks for an atomic operation.
    Atomic { id: u32, at: Place, operation: Atomic },
    /// Answers the atomic `id` with the old value.
    AtomicResult { id: u32, old: u64 },
    /// The last message of a stream that failed.
    Terminate(Termination),
    /// One of pageferry's own.
    Control(Control),
}

/// An atomic operation on a `u64` in the target's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "as in the verbs")]
pub enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

/// pageferry's own messages, sent only once both ends have agreed to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Control {
    /// The initiator's first frame: what it takes of the invitation, and its stall timeout.
    Hello { version: u8, lanes: u8, stall_ms: u32 },
    /// The responder's first frame: all lanes have joined.
    Welcome { stall_ms: u32 },
    /// This many more receives are posted; `u32::MAX` lifts the need for credits.
    Credit(u32),
    /// A Send is waiting for a credit.
    Want,
    /// The sender is alive, and has given out this many tickets.
    Heartbeat { tickets: u64 },
    /// The next request has this ticket; those in between are on the lanes.
    Fence { ticket: u64 },
    /// The next Send carries this immediate value.
    SendImmediate(u32),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReadBody {
    sink: Tagged,
    len: U32,
    source: Tagged,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AtomicBody {
    operation: U32,
    id: U32,
    at: Tagged,
    operand: U64,
    operand_mask: U64,
    compare: U64,
    compare_mask: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ResultBody {
    id: U32,
    old: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlBody {
    kind: u8,
    small: [u8; 3],
    count: U32,
    ticket: U64,
}

const FETCH_ADD: u32 = 0;
const COMPARE_SWAP: u32 = 2;

impl Message {
    /// No message, a peer's Terminate with all its headers included, is longer.
    pub(crate) const MAX_LEN: usize = 256;

    /// Whether it is a request, which has a ticket.
    pub(crate) fn takes_turn(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Immediate { .. } | Self::Atomic { .. })
    }

    /// Calls `emit` with the opcode and the body.
    pub(crate) fn encode(&self, emit: impl FnOnce(u8, &[u8])) {
        match *self {
            Self::Read { sink, len, source } => {
                let body = ReadBody { sink: sink.into(), len: len.into(), source: source.into() };
                emit(opcode::READ_REQUEST, body.as_bytes());
            }
            Self::Immediate { value, len, solicited } => {
                emit(
                    opcode::IMMEDIATE + u8::from(solicited),
                    [value, len].map(U32::new).as_bytes(),
                );
            }
            Self::Atomic { id, at, operation } => {
                let (operation, operand, operand_mask, compare) = match operation {
                    Atomic::FetchAdd(add) => (FETCH_ADD, add, 0, 0),
                    Atomic::CompareSwap { expected, new } => (COMPARE_SWAP, new, !0, expected),
                };
                let body = AtomicBody {
                    operation: operation.into(),
                    id: id.into(),
                    at: at.into(),
                    operand: operand.into(),
                    operand_mask: operand_mask.into(),
                    compare: compare.into(),
                    compare_mask: U64::MAX_VALUE,
                };
                emit(opcode::ATOMIC_REQUEST, body.as_bytes());
            }
            Self::AtomicResult { id, old } => {
                emit(
                    opcode::ATOMIC_RESPONSE,
                    ResultBody { id: id.into(), old: old.into() }.as_bytes(),
                );
            }
            Self::Terminate(Termination([kind, code])) => {
                emit(opcode::TERMINATE, &[kind, code, 0, 0])
            }
            Self::Control(control) => emit(opcode::CONTROL, control.body().as_bytes()),
        }
    }

    pub(crate) fn decode(opcode: u8, body: &[u8]) -> Result<Self, Violation> {
        Ok(match opcode {
            opcode::READ_REQUEST => {
                let ReadBody { sink, len, source } = exactly(body)?;
                Self::Read { sink: sink.into(), len: len.get(), source: source.into() }
            }
            opcode::IMMEDIATE | opcode::IMMEDIATE_SOLICITED => {
                let [value, len] = exactly::<[U32; 2]>(body)?.map(U32::get);
                Self::Immediate { value, len, solicited: opcode == opcode::IMMEDIATE_SOLICITED }
            }
            opcode::ATOMIC_REQUEST => {
                let body: AtomicBody = exactly(body)?;
                let masks = (body.operand_mask.get(), body.compare_mask.get());
                let operation = match (body.operation.get(), masks) {
                    (FETCH_ADD, (0, _)) => Atomic::FetchAdd(body.operand.get()),
                    (COMPARE_SWAP, (u64::MAX, u64::MAX)) => Atomic::CompareSwap {
                        expected: body.compare.get(),
                        new: body.operand.get(),
                    },
                    _ => return Err(Violation::Opcode),
                };
                Self::Atomic { id: body.id.get(), at: body.at.into(), operation }
            }
            opcode::ATOMIC_RESPONSE => {
                let ResultBody { id, old } = exactly(body)?;
                Self::AtomicResult { id: id.get(), old: old.get() }
            }
            opcode::TERMINATE => {
                Self::Terminate(Termination(*body.first_chunk().ok_or(WRONG_LEN)?))
            }
            opcode::CONTROL => Self::Control(Control::from_body(&exactly(body)?)?),
            _ => return Err(Violation::Opcode),
        })
    }
}

impl Control {
    fn body(self) -> ControlBody {
        let (kind, small, count, ticket) = match self {
            Self::Hello { version, lanes, stall_ms } => (1, [version, lanes, 0], stall_ms, 0),
            Self::Welcome { stall_ms } => (2, [0; 3], stall_ms, 0),
            Self::Credit(count) => (3, [0; 3], count, 0),
            Self::Want => (4, [0; 3], 0, 0),
            Self::Heartbeat { tickets } => (5, [0; 3], 0, tickets),
            Self::Fence { ticket } => (6, [0; 3], 0, ticket),
            Self::SendImmediate(value) => (7, [0; 3], value, 0),
        };
        ControlBody { kind, small, count: count.into(), ticket: ticket.into() }
    }

    fn from_body(body: &ControlBody) -> Result<Self, Violation> {
        let (count, ticket) = (body.count.get(), body.ticket.get());
        let [a, b, _] = body.small;
        Ok(match body.kind {
            1 => Self::Hello { version: a, lanes: b, stall_ms: count },
            2 => Self::Welcome { stall_ms: count },
            3 => Self::Credit(count),
            4 => Self::Want,
            5 => Self::Heartbeat { tickets: ticket },
            6 => Self::Fence { ticket },
            7 => Self::SendImmediate(count),
            _ => return Err(Violation::Malformed("a control message is of an unknown kind")),
        })
    }
}

pub(crate) const WRONG_LEN: Violation = Violation::Malformed("a message has the wrong length");

fn exactly<T: FromBytes>(body: &[u8]) -> Result<T, Violation> {
    T::read_from_bytes(body).map_err(|_| WRONG_LEN)
}
