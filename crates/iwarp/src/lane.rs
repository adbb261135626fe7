//! Lanes: further TCP connections that carry large Writes, striped by target address.
//!
//! ```text
//! Join, once | header, runs, payload of the runs that are not zero | header, runs, payload | …
//! ```

use std::ops::Range;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Parsed, Place, Violation};

/// Keeps arithmetic on tickets from overflowing.
pub(crate) const MAX_TICKET: u64 = 1 << 62;
/// The most lanes of one connection.
pub const MAX_LANES: u8 = 16;
/// The most lanes that a peer of version 1 gets. With more it would send long Sends over them, by
/// two messages that no later version has.
pub const MAX_LANES_OF_VERSION_1: u8 = 4;
/// Bytes of target address that go to one lane before the next takes over.
pub const STRIPE: usize = 256 << 10;
/// A Write's last bytes, which show only after the rest of it and after all earlier Writes.
pub const TAIL: usize = 64;
/// The most runs in a batch.
pub const MAX_RUNS: usize = 1024;
/// The most payload in a batch, compressed or not.
pub const MAX_BATCH: usize = 1 << 20;
/// A batch is at least this long.
pub const MIN_BATCH_LEN: usize = HEADER_LEN + RUN_LEN;
pub(crate) const HEADER_LEN: usize = size_of::<Header>();
pub(crate) const RUN_LEN: usize = size_of::<WireRun>();

/// What a lane must show to join a connection.
pub type Secret = [u8; 16];

/// The first bytes on a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Join {
    key: [u8; 16],
    /// From the invitation.
    pub secret: Secret,
    /// The lane's number, from 0.
    pub lane: u8,
}

impl Join {
    /// Tells a lane from a new connection.
    pub const KEY: [u8; 16] = *b"pageferry lane 1";

    /// The bytes to send.
    pub fn encode(secret: Secret, lane: u8) -> Vec<u8> {
        Self { key: Self::KEY, secret, lane }.as_bytes().to_vec()
    }

    /// Parses the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Parsed<Self>, Violation> {
        match Self::read_from_prefix(bytes) {
            Ok((join, _)) if join.key == Self::KEY => Ok(Parsed::Done(join, size_of::<Self>())),
            Ok(_) => Err(Violation::Malformed("it is no lane")),
            Err(_) => Ok(Parsed::Need(size_of::<Self>())),
        }
    }
}

/// How a Write is cut into pieces, one for each stripe that it touches. Each piece has a ticket.
#[derive(Clone, Copy, Debug)]
pub struct Stripes {
    /// The target address.
    pub addr: u64,
    /// The Write's length, at least 1.
    pub len: usize,
}

#[allow(clippy::cast_possible_truncation, reason = "remainders of a division by a usize")]
impl Stripes {
    /// The number of pieces.
    pub fn count(self) -> usize {
        (self.lead() + self.len).div_ceil(STRIPE)
    }

    /// The lane, out of `lanes`, that carries piece `index`.
    pub fn lane(self, index: usize, lanes: usize) -> usize {
        ((self.addr / STRIPE as u64 + index as u64) % lanes as u64) as usize
    }

    /// The bytes of the Write that make piece `index`.
    pub fn piece(self, index: usize) -> Range<usize> {
        let start = (index * STRIPE).saturating_sub(self.lead());
        start..((index + 1) * STRIPE - self.lead()).min(self.len)
    }

    /// How many of the last bytes of `part` belong to the Write's tail.
    pub fn held(self, part: &Range<usize>) -> usize {
        part.end.saturating_sub(part.start.max(self.len.saturating_sub(TAIL)))
    }

    fn lead(self) -> usize {
        (self.addr % STRIPE as u64) as usize
    }
}

/// A stretch of one piece that is all zeros, or that has payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The piece's ticket.
    pub ticket: u64,
    /// It may start once all tickets below this one have taken effect.
    pub after: u64,
    /// Where it goes.
    pub to: Place,
    /// Its length, from 1 to [`STRIPE`].
    pub len: usize,
    /// How many of its last bytes are tail.
    pub held: usize,
    /// Whether it is all zeros, and has no payload.
    pub zero: bool,
    /// Whether it ends the piece.
    pub last: bool,
}

/// The head of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// At least one.
    pub runs: Vec<Run>,
    /// The length of the zstd frame that stands for the payload, if it is compressed.
    pub compressed_len: Option<usize>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    runs: U32,
    compressed_len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireRun {
    ticket: U64,
    after: U64,
    addr: U64,
    key: U32,
    len: U32,
    held: u8,
    flags: u8,
    reserved: [u8; 2],
}

const ZERO: u8 = 1;
const LAST: u8 = 2;

impl Batch {
    /// The payload's length before compression.
    pub fn payload_len(&self) -> usize {
        self.runs.iter().filter(|run| !run.zero).map(|run| run.len).sum()
    }

    /// Appends the head, after which the payload goes.
    ///
    /// # Panics
    /// If the batch is far beyond this module's limits.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let word = |value: usize| U32::new(u32::try_from(value).expect("within the limits"));
        let compressed_len = word(self.compressed_len.unwrap_or(0));
        out.extend(Header { runs: word(self.runs.len()), compressed_len }.as_bytes());
        for run in &self.runs {
            let wire = WireRun {
                ticket: run.ticket.into(),
                after: run.after.into(),
                addr: run.to.addr.into(),
                key: run.to.key.into(),
                len: word(run.len),
                held: u8::try_from(run.held).expect("within TAIL"),
                flags: if run.zero { ZERO } else { 0 } | if run.last { LAST } else { 0 },
                reserved: [0; 2],
            };
            out.extend(wire.as_bytes());
        }
    }

    /// Parses the head at the start of `bytes`, and never asks for any of the payload.
    pub fn parse(bytes: &[u8]) -> Result<Parsed<Self>, Violation> {
        let Ok((header, rest)) = Header::read_from_prefix(bytes) else {
            return Ok(Parsed::Need(MIN_BATCH_LEN));
        };
        let (count, compressed_len) =
            (header.runs.get() as usize, header.compressed_len.get() as usize);
        if !(1..=MAX_RUNS).contains(&count) {
            return Err(Violation::Malformed("a batch has no runs or too many"));
        }
        let runs_len = count * size_of::<WireRun>();
        let Some(runs) = rest.get(..runs_len) else {
            return Ok(Parsed::Need(size_of::<Header>() + runs_len));
        };
        let runs =
            runs.chunks_exact(size_of::<WireRun>()).map(Run::decode).collect::<Result<_, _>>()?;
        let batch = Self { runs, compressed_len: (compressed_len > 0).then_some(compressed_len) };
        if batch.payload_len() > MAX_BATCH || compressed_len > batch.payload_len() {
            return Err(Violation::Malformed("a batch is too long"));
        }
        Ok(Parsed::Done(batch, size_of::<Header>() + runs_len))
    }
}

impl Run {
    fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let invalid = Violation::Malformed("a run in a batch is invalid");
        let wire = WireRun::read_from_bytes(bytes).map_err(|_| invalid)?;
        let run = Self {
            ticket: wire.ticket.get(),
            after: wire.after.get(),
            to: Place { key: wire.key.get(), addr: wire.addr.get() },
            len: wire.len.get() as usize,
            held: wire.held.into(),
            zero: wire.flags & ZERO != 0,
            last: wire.flags & LAST != 0,
        };
        let valid = (1..=STRIPE).contains(&run.len)
            && run.held <= TAIL.min(run.len)
            && run.after <= run.ticket
            && run.ticket <= MAX_TICKET
            && wire.flags & !(ZERO | LAST) == 0;
        if valid { Ok(run) } else { Err(invalid) }
    }
}
