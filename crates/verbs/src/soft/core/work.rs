//! What goes into the state machine, and what comes out.

use pageferry_iwarp::{Control, Message, Place, Refusal};
use smallvec::SmallVec;

use crate::soft::fault::Fault;
use crate::{Completed, Completion, Operation, RequestFlags};

/// The index of the stream that speaks iWARP. The lanes follow it.
pub(in crate::soft) const FIRST_STREAM: usize = 0;

/// A request with its local side checked. `B` stands for registered memory, which the state machine
/// passes on and never looks into.
pub(in crate::soft) struct Work<B> {
    pub id: u64,
    pub operation: Operation,
    pub flags: RequestFlags,
    pub len: usize,
    /// A refusal fails the request only when its turn comes.
    pub local: Result<Local<B>, Refusal>,
}

impl<B> Work<B> {
    /// Whether it uses up a receive at the peer.
    pub(super) fn needs_receive(&self) -> bool {
        matches!(
            self.operation,
            Operation::Send { .. } | Operation::Write { immediate: Some(_), .. }
        )
    }
}

/// The bytes that a request sends, or the place for its answer.
#[derive(Clone)]
pub(in crate::soft) enum Local<B> {
    Registered(B),
    Inline(SmallVec<[u8; 64]>),
    Zeros,
}

/// A posted receive with its buffer checked.
pub(in crate::soft) struct Receive<B> {
    pub id: u64,
    pub len: usize,
    /// A refusal fails the receive only when a Send needs it.
    pub buffer: Result<B, Refusal>,
}

/// What has arrived for the oldest receive.
#[derive(Clone, Copy)]
pub(in crate::soft) struct Delivery {
    pub kind: Completed,
    pub len: usize,
    pub immediate: Option<u32>,
    pub solicited: bool,
}

impl Delivery {
    /// A plain Send of `len` bytes.
    pub(in crate::soft) fn send(len: usize) -> Self {
        Self { kind: Completed::Receive, len, immediate: None, solicited: false }
    }
}

/// The position of a request among all that its queue pair has posted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::soft) struct Serial(pub(super) usize);

/// What a job puts on the wire.
#[derive(Clone, Copy)]
pub(in crate::soft) enum Transfer {
    Write(Place),
    Send {
        solicited: bool,
        immediate: Option<u32>,
    },
    /// The answer to one of the peer's Reads.
    Response(Place),
    Message(Message),
    /// A lane's pieces of a Write: piece `first`, and each that falls to the same lane after it.
    Stripes {
        to: Place,
        /// The pieces may be placed once all tickets below this one have taken effect.
        after: u64,
        first: usize,
        /// Whether the target is a guest's memory, which nobody reads or changes meanwhile.
        is_migration: bool,
    },
}

/// One stream's part of a request, or an answer to one of the peer's.
pub(in crate::soft) struct Job<P> {
    /// The request and its first ticket, unless this is an answer.
    pub request: Option<(Serial, u64)>,
    pub transfer: Transfer,
    pub payload: P,
    pub len: usize,
}

/// What the state machine wants done.
pub(in crate::soft) enum Event<B> {
    /// Queue `job` on `stream`, and call `copied` once it no longer needs the program's memory.
    Transmit {
        stream: usize,
        job: Job<Local<B>>,
    },
    /// Send this on the first stream, ahead of its jobs.
    Control(Control),
    RequestCompleted {
        completion: Completion,
        signalled: bool,
    },
    ReceiveCompleted {
        completion: Completion,
        solicited: bool,
    },
    /// The first stream's reader has waited for a receive, and there is one now.
    WakeReader,
    /// End the connection.
    Failed(Fault),
}
