//! The MPA request and reply (RFC 5044, 6581), and the offer of our extensions within them.

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::lane::Secret;
use crate::{Parsed, Violation};

/// The first 16 bytes of a request.
pub const REQUEST_KEY: [u8; 16] = *b"MPA ID Req Frame";
const REPLY_KEY: [u8; 16] = *b"MPA ID Rep Frame";
const MAX_PRIVATE_DATA: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECTED: u8 = 0x20;
const ENHANCED: u8 = 0x10;
// Reserved bits, which a standard peer ignores or at most echoes.
const OFFER: u8 = 0x01;
const ACCEPTANCE: u8 = 0x02;
const BEYOND_VERSION_1: u8 = 0x04;

const DEPTH: u16 = 0x3fff;
const HIGH: u16 = 0x8000;
const LOW: u16 = 0x4000;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    key: [u8; 16],
    flags: u8,
    revision: u8,
    len: U16,
}

/// The empty first message by which an initiator in peer-to-peer mode says that it is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named after the messages")]
pub enum Ready {
    Write,
    Read,
}

/// The fields that revision 2 adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    /// Reads that the sender of this frame serves at once.
    pub inbound_reads: u16,
    /// Reads that it has in flight at once.
    pub outbound_reads: u16,
    /// Peer-to-peer mode, with the best kind of first message that is on offer.
    pub ready: Option<Ready>,
}

/// What both frames hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// CRCs are on if either end asks for them.
    pub crc: bool,
    /// Absent in revision 1.
    pub enhanced: Option<Enhanced>,
    /// The program's own.
    pub private_data: Vec<u8>,
}

/// The initiator's frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The standard part.
    pub terms: Terms,
    /// Whether the initiator speaks our extensions.
    pub offer: Offer,
}

/// What an initiator says of our extensions. Its Hello names the exact version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    /// It speaks plain iWARP.
    None,
    /// It speaks version 1 alone.
    Version1,
    /// It speaks version 2, and perhaps later ones.
    Later,
}

/// The responder's frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// The standard part.
    pub terms: Terms,
    /// The answer.
    pub verdict: Verdict,
}

/// A responder's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Accepted, as plain iWARP.
    Standard,
    /// Accepted, with our extensions.
    Extended(Invitation),
    /// Rejected by the program.
    Rejected,
    /// Rejected because exactly one of the two ends has a key.
    KeyAtOneEnd,
}

/// What a responder says to an offer, ahead of the program's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Invitation {
    /// The highest version of the extensions that it speaks.
    pub version: u8,
    /// The most lanes that it takes.
    pub lanes: u8,
    /// What lanes must show to join this connection.
    pub secret: Secret,
}

impl Request {
    /// The bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        let flags = match self.offer {
            Offer::None => 0,
            Offer::Version1 => OFFER,
            Offer::Later => OFFER | BEYOND_VERSION_1,
        };
        self.terms.encode(REQUEST_KEY, flags, &[])
    }

    /// Parses the start of `bytes`, and never asks for more than the frame.
    pub fn parse(bytes: &[u8]) -> Result<Parsed<Self>, Violation> {
        Terms::parse(bytes, REQUEST_KEY, |flags, terms| {
            let offer = match (flags & OFFER, flags & BEYOND_VERSION_1) {
                (0, _) => Offer::None,
                (_, 0) => Offer::Version1,
                _ => Offer::Later,
            };
            Ok(Self { terms, offer })
        })
    }
}

impl Reply {
    /// The bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        let (flags, prefix) = match &self.verdict {
            Verdict::Standard => (0, &[][..]),
            Verdict::Extended(invitation) => (ACCEPTANCE, invitation.as_bytes()),
            Verdict::Rejected => (REJECTED, &[][..]),
            Verdict::KeyAtOneEnd => (REJECTED | ACCEPTANCE, &[][..]),
        };
        self.terms.encode(REPLY_KEY, flags, prefix)
    }

    /// Parses the start of `bytes`, and never asks for more than the frame.
    pub fn parse(bytes: &[u8]) -> Result<Parsed<Self>, Violation> {
        Terms::parse(bytes, REPLY_KEY, |flags, mut terms| {
            let verdict = match (flags & REJECTED != 0, flags & (OFFER | ACCEPTANCE) == ACCEPTANCE)
            {
                (false, false) => Verdict::Standard,
                (false, true) => Verdict::Extended(take_prefix(&mut terms.private_data)?),
                (true, false) => Verdict::Rejected,
                (true, true) => Verdict::KeyAtOneEnd,
            };
            Ok(Self { terms, verdict })
        })
    }
}

impl Terms {
    /// The terms of a reply to these: the same form, with depths that fit the initiator's.
    #[must_use]
    pub fn answer(&self, crc: bool, inbound_reads: u8, outbound_reads: u8, data: &[u8]) -> Self {
        let enhanced = self.enhanced.map(|theirs| Enhanced {
            inbound_reads: if theirs.outbound_reads == DEPTH {
                DEPTH
            } else {
                inbound_reads.into()
            },
            outbound_reads: match theirs.inbound_reads {
                DEPTH => DEPTH,
                limit => limit.min(outbound_reads.into()),
            },
            ready: theirs.ready,
        });
        Self { crc: crc || self.crc, enhanced, private_data: data.to_vec() }
    }

    /// The most Reads that the sender of these terms wants served, and serves; at most `limit`.
    pub fn read_depths(&self, limit: u8) -> (u8, u8) {
        let fit = |depth: u16| u8::try_from(depth).map_or(limit, |depth| depth.min(limit));
        self.enhanced.map_or((limit, limit), |e| (fit(e.outbound_reads), fit(e.inbound_reads)))
    }

    fn encode(&self, key: [u8; 16], mut flags: u8, prefix: &[u8]) -> Vec<u8> {
        let mut body = Vec::new();
        if let Some(Enhanced { inbound_reads, outbound_reads, ready }) = self.enhanced {
            let (mode, kind) = match ready {
                None => (0, 0),
                Some(Ready::Write) => (HIGH, HIGH),
                Some(Ready::Read) => (HIGH, LOW),
            };
            flags |= ENHANCED;
            body.extend([mode | inbound_reads, kind | outbound_reads].map(U16::new).as_bytes());
        }
        body.extend(prefix);
        body.extend(self.private_data.iter().take(MAX_PRIVATE_DATA - body.len()));
        let header = Header {
            key,
            flags: flags | if self.crc { CRC } else { 0 },
            revision: if self.enhanced.is_some() { 2 } else { 1 },
            len: u16::try_from(body.len()).expect("cut to MAX_PRIVATE_DATA").into(),
        };
        [header.as_bytes(), &body].concat()
    }

    fn parse<T>(
        bytes: &[u8],
        key: [u8; 16],
        finish: impl FnOnce(u8, Self) -> Result<T, Violation>,
    ) -> Result<Parsed<T>, Violation> {
        if bytes.iter().zip(key).any(|(&got, wanted)| got != wanted) {
            return Err(Violation::Malformed("it does not speak iWARP"));
        }
        let Ok((header, rest)) = Header::read_from_prefix(bytes) else {
            return Ok(Parsed::Need(size_of::<Header>()));
        };
        let len = usize::from(header.len.get());
        if !(1..=2).contains(&header.revision) || len > MAX_PRIVATE_DATA {
            return Err(Violation::Malformed("its MPA frame has a bad revision or length"));
        }
        if header.flags & MARKERS != 0 {
            return Err(Violation::Malformed("it wants MPA markers, which are not supported"));
        }
        let Some(body) = rest.get(..len) else {
            return Ok(Parsed::Need(size_of::<Header>() + len));
        };
        let mut private_data = body.to_vec();
        let mut enhanced = None;
        if header.revision == 2 && header.flags & ENHANCED != 0 {
            let [inbound, outbound] = take_prefix::<[U16; 2]>(&mut private_data)?.map(U16::get);
            let by_read = outbound & (HIGH | LOW) == LOW;
            enhanced = Some(Enhanced {
                inbound_reads: inbound & DEPTH,
                outbound_reads: outbound & DEPTH,
                ready: (inbound & HIGH != 0).then_some(if by_read {
                    Ready::Read
                } else {
                    Ready::Write
                }),
            });
        }
        let terms = Self { crc: header.flags & CRC != 0, enhanced, private_data };
        Ok(Parsed::Done(finish(header.flags, terms)?, size_of::<Header>() + len))
    }
}

fn take_prefix<T: FromBytes>(bytes: &mut Vec<u8>) -> Result<T, Violation> {
    let too_short = Violation::Malformed("its MPA frame is too short");
    let (value, _) = T::read_from_prefix(bytes).map_err(|_| too_short)?;
    bytes.drain(..size_of::<T>());
    Ok(value)
}
