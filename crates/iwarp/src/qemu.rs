//! The messages of QEMU's `rdma:` migration that the soft device understands.
//!
//! The end that reads the stream sends READY for each message that it wants. Guest memory moves by
//! RDMA Write, in rounds:
//!
//! ```text
//! source                                          destination
//!     ── stream bytes that open a round ─────────▶
//!     ── register this MiB, or: it is all zeros ─▶       only without `rdma-pin-all`
//!     ══ Writes ═════════════════════════════════▶
//!     ── the round has finished ─────────────────▶
//!     ── stream bytes that close it ─────────────▶       QEMU now decides whether to pause the guest
//! ```
//!
//! A destination that registers whole blocks lists their keys at the start, and then the source's
//! device knows the answer to both questions.

use std::ops::Range;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Place;
use crate::setup::Terms;

/// The length of both questions.
pub const QUESTION_LEN: usize = size_of::<Header>() + size_of::<Register>();
/// QEMU's longest message, in bytes.
pub const MAX_MESSAGE_LEN: usize = 512 << 10;

const ERROR: u32 = 1;
const READY: u32 = 2;
const QEMU_FILE: u32 = 3;
const RAM_BLOCKS_RESULT: u32 = 5;
const COMPRESS: u32 = 6;
const REGISTER_REQUEST: u32 = 7;
const REGISTER_RESULT: u32 = 8;
const REGISTER_FINISHED: u32 = 9;

/// In the stream: the mark of a section that is sent while the guest runs.
const SECTION_PART: u8 = 2;
/// In the stream: the mark of a section's footer, which has five bytes.
const FOOTER: u8 = 0x7e;
/// In the stream: the words that come before and after a round's Writes.
const HOOK: [u8; 8] = 0x80_u64.to_be_bytes();
const END_OF_SECTION: [u8; 8] = 0x10_u64.to_be_bytes();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: U32,
    kind: U32,
    repeat: U32,
    padding: [u8; 4],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable)]
#[repr(C)]
struct Block {
    addr: U64,
    position: U64,
    len: U64,
    key: U32,
    padding: [u8; 4],
}

#[derive(FromBytes)]
#[repr(C)]
struct Register {
    position: U64,
    block: U32,
    padding: [u8; 4],
    more_chunks: U64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Registered {
    key: U32,
    padding: [u8; 4],
    block_addr: U64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Compress {
    fill: U32,
    block: U32,
    position: U64,
    len: U64,
}

/// Whether a request with these terms is that of a QEMU, in the one version of its protocol that
/// this module knows.
pub fn is_handshake(terms: &Terms) -> bool {
    is_greeting(&terms.private_data) && terms.read_depths(3) == (2, 0)
}

/// Whether this is the private data with which QEMU connects or accepts.
pub fn is_greeting(private_data: &[u8]) -> bool {
    matches!(private_data, [0, 0, 0, 1, 0, 0, 0, 0 | 1])
}

/// Turns QEMU's handshake into that of one with `rdma-pin-all`. Only the destination acts on it: a
/// source ignores the echo of what it did not ask for.
pub fn ask_for_whole_blocks(handshake: &mut Terms) {
    if let Some(flags) = handshake.private_data.last_mut() {
        *flags = 1;
    }
}

/// The message by which a reader asks for the next.
pub fn ready() -> Vec<u8> {
    message(READY, &[])
}

/// What a message is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Its sender has failed or was cancelled, and disconnects next.
    Error,
    /// Its sender wants another message.
    Ready,
    /// Stream bytes that open a round while the guest runs. The last round is not one of these.
    RoundOpens,
    /// All Writes of a round have been posted.
    RoundFinished,
    /// Stream bytes that close a round.
    RoundCloses,
    /// The footer of a round's section, which QEMU 7.2 sends by itself while it measures its rate.
    Footer,
    /// Stream bytes with the end of the device state, on which the destination may start the
    /// guest; or with the end of the description after it, on which the source gives the guest up.
    StreamEnds,
    /// Any other bytes of the migration stream, or of the return path.
    Stream,
    /// The list of [`Blocks`].
    Blocks,
    /// Anything else.
    Other,
}

impl Kind {
    /// Of a whole message.
    pub fn of(message: &[u8]) -> Self {
        let Ok((header, body)) = Header::read_from_prefix(message) else { return Self::Other };
        match (header.kind.get(), body.last_chunk::<13>()) {
            (ERROR, _) => Self::Error,
            (READY, _) => Self::Ready,
            (QEMU_FILE, Some([SECTION_PART, _, _, _, _, word @ ..])) if *word == HOOK => {
                Self::RoundOpens
            }
            (QEMU_FILE, _) if body == END_OF_SECTION => Self::RoundCloses,
            (QEMU_FILE, _) if matches!(body, [FOOTER, _, _, _, _]) => Self::Footer,
            (QEMU_FILE, _) if ends_the_stream(body) => Self::StreamEnds,
            (QEMU_FILE, _) => Self::Stream,
            (REGISTER_FINISHED, _) => Self::RoundFinished,
            (RAM_BLOCKS_RESULT, _) => Self::Blocks,
            _ => Self::Other,
        }
    }
}

/// Device state has no lengths, so this goes by looks. A wrong yes costs only a round trip.
fn ends_the_stream(body: &[u8]) -> bool {
    // The last footer is followed by 0, and mostly by 6, a length and a description in JSON.
    matches!(body, [.., FOOTER, _, _, _, _, 0] | [.., b']', b'}'])
        || body.windows(8).any(|bytes| matches!(bytes, [0, 6, _, _, _, _, b'{', b'"']))
}

/// The destination's blocks of RAM.
#[derive(Debug)]
pub struct Blocks(Vec<Block>);

/// What the destination would do about a question.
#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    /// It would make this many bytes read as zeros.
    pub zeros: Option<(Place, usize)>,
    /// It would send these, in this order.
    pub replies: Vec<Vec<u8>>,
}

impl Blocks {
    /// Parses the list, if `message` is one.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let (RAM_BLOCKS_RESULT, list) = split(message)? else { return None };
        Some(Self(<[Block]>::ref_from_bytes(list).ok()?.to_vec()))
    }

    /// The addresses of each block at the destination.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0
            .iter()
            .map(|block| block.addr.get()..block.addr.get().saturating_add(block.len.get()))
    }

    /// `None` for anything that the destination has to see, and for anything in doubt.
    pub fn answer(&self, question: &[u8]) -> Option<Answer> {
        let ready = ready();
        match split(question)? {
            (REGISTER_REQUEST, body) => {
                let Register { block, position, .. } = Register::read_from_bytes(body).ok()?;
                let (block, _) = self.find(block, position, 1)?;
                let result = Registered { key: block.key, padding: [0; 4], block_addr: block.addr };
                let replies = vec![message(REGISTER_RESULT, result.as_bytes()), ready];
                Some(Answer { zeros: None, replies })
            }
            (COMPRESS, body) => {
                let Compress { fill, block, position, len } =
                    Compress::read_from_bytes(body).ok()?;
                let (block, addr) = self.find(block, position, len.get()).filter(|_| fill == 0)?;
                let zeros = (Place { key: block.key.get(), addr }, len.get().try_into().ok()?);
                Some(Answer { zeros: Some(zeros), replies: vec![ready] })
            }
            _ => None,
        }
    }

    /// The block, if it has a key and holds `len` bytes at `position`, and their address.
    fn find(&self, index: U32, position: U64, len: u64) -> Option<(&Block, u64)> {
        let block = self.0.get(index.get() as usize).filter(|block| block.key != 0)?;
        let offset = position.get().checked_sub(block.position.get())?;
        let addr = block.addr.get().checked_add(offset)?;
        (offset.checked_add(len)? <= block.len.get()).then_some((block, addr))
    }
}

/// The kind and the body of a message that holds one item.
fn split(message: &[u8]) -> Option<(u32, &[u8])> {
    let (header, body) = Header::read_from_prefix(message).ok()?;
    (header.len.get() as usize == body.len() && header.repeat == 1)
        .then_some((header.kind.get(), body))
}

fn message(kind: u32, body: &[u8]) -> Vec<u8> {
    let len = u32::try_from(body.len()).expect("a short reply").into();
    let header = Header { len, kind: kind.into(), repeat: 1.into(), padding: [0; 4] };
    [header.as_bytes(), body].concat()
}
