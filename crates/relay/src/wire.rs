//! What two relays say to each other. Integers are big-endian.
//!
//! ```text
//! caller                                    answerer
//!   Hello, as private data   ───────▶       connects to the port on its own host
//!                            ◀───────       Answer, as private data of its accept or reject
//!   Ready                    ───────▶
//!   RDMA Writes, Written     ◀══════▶       each end fills the other's ring; Urgent is a Written too
//!   Freed                    ◀──────▶
//!   Finish, then Done        ◀──────▶       or Reset, at any time
//! ```
//!
//! A probe begins in the same way. The answerer connects to nothing and frees each `Written` at once,
//! until the caller disconnects.
//!
//! This is version 1. The caller names the highest version that it speaks, the answerer names the
//! lower of that and its own, and both then use that one. Later versions only add fields to the end
//! of a hello or an answer, where unknown bytes are ignored. They may add purposes; a relay refuses
//! one that it does not know with [`Refusal::Unsupported`]. Every answer tells the relay's ports.

use pageferry_verbs::{DeviceAddr, RemoteAddr, RemoteKey};
use zerocopy::byteorder::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Ports, Refusal};

/// The highest version that this release speaks.
pub const VERSION: u8 = 1;
/// A ring is two or more pieces of this length, and no Write crosses the end of a piece.
pub const PIECE_LEN: usize = 256 << 10;
/// The most [`Notice::Written`] that an end may have sent and not seen freed.
pub const MAX_UNFREED: usize = 32;

const MAGIC: [u8; 8] = *b"pf-relay";

/// Where an end wants the other's bytes. Byte n of the stream goes to offset n mod `len`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// Its first byte.
    pub start: RemoteAddr,
    /// Its length in bytes.
    pub len: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawRing {
    addr: U64,
    key: U32,
    len: U32,
}

impl RawRing {
    fn new(Ring { start, len }: Ring) -> Self {
        Self { addr: start.addr.0.into(), key: start.key.0.into(), len: len.into() }
    }

    fn check(&self) -> Option<Ring> {
        let start =
            RemoteAddr { addr: DeviceAddr(self.addr.get()), key: RemoteKey(self.key.get()) };
        let len = self.len.get();
        (len as usize > PIECE_LEN && (len as usize).is_multiple_of(PIECE_LEN))
            .then_some(Ring { start, len })
    }
}

/// What a caller asks for. It fits the 56 bytes of private data that InfiniBand allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The highest version that the caller speaks.
    pub version: u8,
    /// What it wants.
    pub purpose: Purpose,
    /// After how many milliseconds of silence it gives up.
    pub stall_ms: u32,
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A stream to a port of the address that was called.
    Stream {
        /// The port.
        port: u16,
        /// The caller's ring.
        ring: Ring,
    },
    /// A test of the way between the relays. Its bytes are thrown away.
    Probe {
        /// The caller's ring, which stays empty.
        ring: Ring,
    },
    /// One of a later version, by its number, which is neither 1 nor 2.
    Other(u8),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    magic: [u8; 8],
    version: u8,
    purpose: u8,
    port: U16,
    ring: RawRing,
    stall_ms: U32,
}

impl Hello {
    const STREAM: u8 = 1;
    const PROBE: u8 = 2;

    /// As private data.
    pub fn to_bytes(self) -> Vec<u8> {
        let (purpose, port, ring) = match self.purpose {
            Purpose::Stream { port, ring } => (Self::STREAM, port.into(), RawRing::new(ring)),
            Purpose::Probe { ring } => (Self::PROBE, U16::ZERO, RawRing::new(ring)),
            Purpose::Other(number) => (number, U16::ZERO, RawRing::default()),
        };
        let (version, stall_ms) = (self.version, self.stall_ms.into());
        RawHello { magic: MAGIC, version, purpose, port, ring, stall_ms }.as_bytes().to_vec()
    }

    /// `None` if it is not from a relay.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (raw, _) = RawHello::read_from_prefix(bytes).ok()?;
        let purpose = match raw.purpose {
            Self::STREAM => Purpose::Stream { port: raw.port.get(), ring: raw.ring.check()? },
            Self::PROBE => Purpose::Probe { ring: raw.ring.check()? },
            number => Purpose::Other(number),
        };
        let hello = Self { version: raw.version, purpose, stall_ms: raw.stall_ms.get() };
        (raw.magic == MAGIC && raw.version > 0).then_some(hello)
    }
}

/// What the called relay says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The version that both use.
    pub version: u8,
    /// The ports that it serves.
    pub ports: Ports,
    /// Whether it takes the call.
    pub verdict: Verdict,
    /// After how many milliseconds of silence it gives up.
    pub stall_ms: u32,
    /// The major, minor and patch number of its pageferry.
    pub release: [u16; 3],
}

/// Whether a call is taken, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is, and this is the answerer's ring.
    Accepted(Ring),
    /// It is not.
    Refused(Refusal),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawAnswer {
    magic: [u8; 8],
    version: u8,
    verdict: u8,
    ports: [U16; 2],
    ring: RawRing,
    stall_ms: U32,
    release: [U16; 3],
}

impl Answer {
    /// As private data.
    pub fn to_bytes(self) -> Vec<u8> {
        let (verdict, ring) = match self.verdict {
            Verdict::Accepted(ring) => (0, Some(ring)),
            Verdict::Refused(Refusal::Unsupported) => (1, None),
            Verdict::Refused(Refusal::PortNotServed(_)) => (2, None),
            Verdict::Refused(Refusal::NobodyListens) => (3, None),
            Verdict::Refused(Refusal::Full) => (4, None),
            Verdict::Refused(Refusal::Stopping) => (5, None),
            Verdict::Refused(Refusal::Failed) => (6, None),
        };
        let ports = [self.ports.first(), self.ports.last()].map(U16::new);
        let ring = ring.map(RawRing::new).unwrap_or_default();
        let (version, stall_ms) = (self.version, self.stall_ms.into());
        let release = self.release.map(U16::new);
        RawAnswer { magic: MAGIC, version, verdict, ports, ring, stall_ms, release }
            .as_bytes()
            .to_vec()
    }

    /// `None` if it is not from a relay.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (raw, _) = RawAnswer::read_from_prefix(bytes).ok()?;
        let ports = Ports::new(raw.ports[0].get(), raw.ports[1].get())?;
        let verdict = match raw.verdict {
            0 => Verdict::Accepted(raw.ring.check()?),
            1 => Verdict::Refused(Refusal::Unsupported),
            2 => Verdict::Refused(Refusal::PortNotServed(ports)),
            3 => Verdict::Refused(Refusal::NobodyListens),
            4 => Verdict::Refused(Refusal::Full),
            5 => Verdict::Refused(Refusal::Stopping),
            _ => Verdict::Refused(Refusal::Failed),
        };
        (raw.magic == MAGIC && (1..=VERSION).contains(&raw.version)).then_some(Self {
            version: raw.version,
            ports,
            verdict,
            stall_ms: raw.stall_ms.get(),
            release: raw.release.map(U16::get),
        })
    }
}

/// One Send: a kind, and a position in the stream of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The caller's first. On iWARP, the answerer may send nothing before it.
    Ready,
    /// The sender's bytes up to this position are in the receiver's ring.
    Written(u64),
    /// A `Written` that is to be freed as soon as it has been passed on.
    Urgent(u64),
    /// The receiver's bytes up to this position, which a `Written` named, have left the sender's ring.
    Freed(u64),
    /// The sender's program has closed its sending direction.
    Finish,
    /// The sender has sent `Finish`, and has passed on all up to the receiver's.
    Done,
    /// The sender's program has broken off. The receiver passes on what it has, and disconnects.
    Reset,
}

impl Notice {
    /// The length of every notice.
    pub const LEN: usize = 9;

    /// As a Send.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let (kind, position) = match self {
            Self::Ready => (1, 0),
            Self::Written(position) => (2, position),
            Self::Freed(position) => (3, position),
            Self::Finish => (4, 0),
            Self::Done => (5, 0),
            Self::Reset => (6, 0),
            Self::Urgent(position) => (7, position),
        };
        let mut bytes = [kind; Self::LEN];
        bytes[1..].copy_from_slice(&position.to_be_bytes());
        bytes
    }

    /// `None` if it is no notice of this version.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (kind, position) = bytes.split_first()?;
        match (kind, u64::from_be_bytes(position.try_into().ok()?)) {
            (1, 0) => Some(Self::Ready),
            (2, position) => Some(Self::Written(position)),
            (3, position) => Some(Self::Freed(position)),
            (4, 0) => Some(Self::Finish),
            (5, 0) => Some(Self::Done),
            (6, 0) => Some(Self::Reset),
            (7, position) => Some(Self::Urgent(position)),
            _ => None,
        }
    }
}
