//! The layout of a frame: an MPA FPDU around one DDP segment (RFC 5044, 5041, 5040, 7306).
//!
//! ```text
//! length u16 | DDP byte | RDMAP byte | tagged or untagged fields | payload | pad to 4 | CRC32c
//! ```

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most payload that we put in a frame: within the RFC's 64768, in whole cache lines.
pub const MAX_PAYLOAD: usize = 64704;
/// The longest frame that a peer can send.
pub const MAX_FRAME_LEN: usize = 65544;

pub(crate) const TAGGED: u8 = 0x80;
pub(crate) const LAST: u8 = 0x40;
pub(crate) const DDP_VERSION: u8 = 1;
pub(crate) const RDMAP_VERSION: u8 = 0x40;
pub(crate) const QUEUES: usize = 5;
pub(crate) const CRC_LEN: usize = 4;

pub(crate) mod opcode {
    pub(crate) const WRITE: u8 = 0;
    pub(crate) const READ_REQUEST: u8 = 1;
    pub(crate) const READ_RESPONSE: u8 = 2;
    pub(crate) const SEND: u8 = 3;
    pub(crate) const SEND_SOLICITED: u8 = 5;
    pub(crate) const TERMINATE: u8 = 7;
    pub(crate) const IMMEDIATE: u8 = 8;
    pub(crate) const IMMEDIATE_SOLICITED: u8 = 9;
    pub(crate) const ATOMIC_REQUEST: u8 = 10;
    pub(crate) const ATOMIC_RESPONSE: u8 = 11;
    pub(crate) const CONTROL: u8 = 15;

    /// The queue of an untagged opcode.
    pub(crate) fn queue(opcode: u8) -> Option<u8> {
        match opcode {
            SEND | SEND_SOLICITED | IMMEDIATE | IMMEDIATE_SOLICITED => Some(0),
            READ_REQUEST | ATOMIC_REQUEST => Some(1),
            TERMINATE => Some(2),
            ATOMIC_RESPONSE => Some(3),
            CONTROL => Some(4),
            _ => None,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Prefix {
    pub(crate) len: U16,
    pub(crate) ddp: u8,
    pub(crate) rdmap: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Tagged {
    pub(crate) key: U32,
    pub(crate) addr: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Untagged {
    pub(crate) invalidate: U32,
    pub(crate) queue: U32,
    pub(crate) sequence: U32,
    pub(crate) offset: U32,
}

impl From<crate::Place> for Tagged {
    fn from(place: crate::Place) -> Self {
        Self { key: place.key.into(), addr: place.addr.into() }
    }
}

impl From<Tagged> for crate::Place {
    fn from(fields: Tagged) -> Self {
        Self { key: fields.key.get(), addr: fields.addr.get() }
    }
}

/// Both kinds of header are a multiple of 4 long, so the payload alone decides the padding.
pub(crate) fn pad_len(payload_len: usize) -> usize {
    payload_len.wrapping_neg() % 4
}

pub(crate) fn crc(bytes: &[u8]) -> [u8; CRC_LEN] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}
