//! What a lane carries between its batches, from version 2 on.
//!
//! ```text
//! initiator                               responder
//!     ── Query: places that it will write ──▶
//!     ◀─────── Digests of what is there now ─
//!     ── Head, payload: the changed blocks ─▶
//! ```

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::lane::{Batch, HEADER_LEN, MIN_BATCH_LEN, RUN_LEN};
use crate::{Parsed, Violation};

/// The first version that has envelopes.
pub const FIRST_VERSION: u8 = 2;
/// The most queries of a lane that may be unanswered.
pub const MAX_QUERIES: usize = 64;
/// The longest body in bytes, packed or not: more than the longest head, or answer to a query.
const MAX_BODY_LEN: usize = 48 << 10;
/// A digest stands for this many bytes.
pub const BLOCK: usize = 256;
/// An answer has a mark for each stretch of this many bytes, which says whether digests follow.
pub const PAGE: usize = 4096;

/// A keyed digest of one block.
pub type Digest = [u8; 8];

/// What an envelope holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The head of a batch, in [relative](relative_head) form. Its payload follows the envelope.
    Head = 1,
    /// The same form, with no payload: the places of which digests are wanted.
    Query = 2,
    /// The answer to the oldest query.
    Digests = 3,
}

/// One message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// What it holds.
    pub kind: Kind,
    /// The length that `body` unpacks to, if it is a zstd frame.
    pub unpacked_len: Option<usize>,
    /// How many bytes a head leaves out as unchanged. It only feeds the receiver's counters.
    pub unchanged_bytes: u32,
    /// Its content.
    pub body: Vec<u8>,
}

/// What comes next on a lane.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named after their types")]
pub enum Item {
    Batch(Batch),
    Envelope(Envelope),
}

/// Its first byte is never 0, as that of a batch always is.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: u8,
    reserved: [u8; 3],
    body_len: U32,
    unpacked_len: U32,
    unchanged_bytes: U32,
}

impl Envelope {
    /// Appends it, padded to the length of the shortest batch so that one read serves both.
    ///
    /// # Panics
    /// If it is far beyond this module's limits.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let word = |len: usize| U32::new(u32::try_from(len).expect("within the limits"));
        let header = Header {
            kind: self.kind as u8,
            reserved: [0; 3],
            body_len: word(self.body.len()),
            unpacked_len: word(self.unpacked_len.unwrap_or(0)),
            unchanged_bytes: self.unchanged_bytes.into(),
        };
        let shortest_end = out.len() + MIN_BATCH_LEN;
        out.extend(header.as_bytes());
        out.extend(&self.body);
        out.resize(shortest_end.max(out.len()), 0);
    }
}

impl Item {
    /// Parses the start of `bytes` on a lane of `version`, and never asks for any payload.
    pub fn parse(bytes: &[u8], version: u8) -> Result<Parsed<Self>, Violation> {
        let (header, rest) = match Header::read_from_prefix(bytes) {
            Ok((header, rest)) if header.kind != 0 && version >= FIRST_VERSION => (header, rest),
            Err(_) => return Ok(Parsed::Need(MIN_BATCH_LEN)),
            _ => return Ok(Batch::parse(bytes)?.map(Self::Batch)),
        };
        let invalid = Violation::Malformed("an envelope is of an unknown kind, or too long");
        let kind = [Kind::Head, Kind::Query, Kind::Digests].get(usize::from(header.kind) - 1);
        let (len, unpacked_len) =
            (header.body_len.get() as usize, header.unpacked_len.get() as usize);
        let kind = *kind.filter(|_| len.max(unpacked_len) <= MAX_BODY_LEN).ok_or(invalid)?;
        let whole_len = MIN_BATCH_LEN.max(size_of::<Header>() + len);
        if bytes.len() < whole_len {
            return Ok(Parsed::Need(whole_len));
        }
        let envelope = Envelope {
            kind,
            unpacked_len: (unpacked_len > 0).then_some(unpacked_len),
            unchanged_bytes: header.unchanged_bytes.get(),
            body: rest[..len].to_vec(),
        };
        Ok(Parsed::Done(Self::Envelope(envelope), whole_len))
    }
}

/// The head of `batch`, with each run's ticket, `after` and address as the difference from the run
/// before. That is no shorter, but compresses to a few bytes a run.
pub fn relative_head(batch: &Batch) -> Vec<u8> {
    let mut head = Vec::new();
    batch.encode(&mut head);
    rewrite_words(&mut head, |word, before| word.wrapping_sub(std::mem::replace(before, word)));
    head
}

/// The reverse of [`relative_head`].
pub fn parse_relative_head(mut head: Vec<u8>) -> Result<Batch, Violation> {
    rewrite_words(&mut head, |word, before| {
        *before = before.wrapping_add(word);
        *before
    });
    match Batch::parse(&head)? {
        Parsed::Done(batch, used) if used == head.len() => Ok(batch),
        _ => Err(Violation::Malformed("a head has the wrong length")),
    }
}

/// Rewrites the first three words of each run. `rewrite` has one number of state for each of the three.
fn rewrite_words(head: &mut [u8], rewrite: impl Fn(u64, &mut u64) -> u64) {
    let mut states = [0; 3];
    for run in head.get_mut(HEADER_LEN..).unwrap_or_default().chunks_exact_mut(RUN_LEN) {
        for (word, state) in run.as_chunks_mut().0.iter_mut().zip(&mut states) {
            *word = rewrite(u64::from_be_bytes(*word), state).to_be_bytes();
        }
    }
}

/// Appends the part of an answer for one page: its digests, or none if it is zero or not to be told.
pub fn put_digests(answer: &mut Vec<u8>, digests: Option<impl Iterator<Item = Digest>>) {
    answer.push(digests.is_some().into());
    answer.extend(digests.into_iter().flatten().flatten());
}

/// Takes the part for a page of `page_len` bytes off the front of `answer`. It may have no digests.
pub fn take_digests<'a>(answer: &mut &'a [u8], page_len: usize) -> Result<&'a [Digest], Violation> {
    let invalid = Violation::Malformed("digests do not fit their query");
    let count = match answer.split_off_first() {
        Some(0) => 0,
        Some(1) => page_len.div_ceil(BLOCK),
        _ => return Err(invalid),
    };
    Ok(answer.split_off(..count * size_of::<Digest>()).ok_or(invalid)?.as_chunks().0)
}
