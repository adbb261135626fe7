//! The few messages of QEMU's `rdma:` migration that the soft device understands.
//!
//! Without `rdma-pin-all`, QEMU waits for a round trip before each MiB: either for its key, or to
//! say that it is all zeros. A destination that registers whole blocks lists their keys at the
//! start, and then the source's device knows every answer.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Place;

/// The length of both questions.
pub const QUESTION_LEN: usize = size_of::<Header>() + size_of::<Register>();
/// The start of a message, which says what it is.
pub const HEADER_LEN: usize = size_of::<Header>();

const READY: u32 = 2;
const QEMU_FILE: u32 = 3;
const RAM_BLOCKS_RESULT: u32 = 5;
const COMPRESS: u32 = 6;
const REGISTER_REQUEST: u32 = 7;
const REGISTER_RESULT: u32 = 8;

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

/// Turns a source's private data into that of one with `rdma-pin-all`. Only the destination acts
/// on it: a source ignores the echo of what it did not ask for.
pub fn ask_for_whole_blocks(private_data: &mut [u8]) {
    if let [0, 0, 0, 1, 0, 0, 0, flags @ 0] = private_data {
        *flags = 1;
    }
}

/// What a message from the peer is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// Bytes of the migration stream, or of the return path.
    Stream,
    /// The list of [`Blocks`].
    Blocks,
}

impl Subject {
    /// Of the message that starts with `header`, unless it is another.
    pub fn of(header: &[u8]) -> Option<Self> {
        match Header::read_from_prefix(header).ok()?.0.kind.get() {
            QEMU_FILE => Some(Self::Stream),
            RAM_BLOCKS_RESULT => Some(Self::Blocks),
            _ => None,
        }
    }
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

    /// `None` for anything that the destination has to see, and for anything in doubt.
    pub fn answer(&self, question: &[u8]) -> Option<Answer> {
        let ready = message(READY, &[]);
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
