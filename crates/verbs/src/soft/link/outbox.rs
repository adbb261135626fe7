//! Work that waits for a lane's writer.

use std::collections::VecDeque;
use std::ops::Range;

use pageferry_iwarp::{Message, Place};

use crate::soft::fault::Outcome;
use crate::soft::keys::{Slice, Slices};
use crate::soft::queues::Serial;

/// Up to this long, waking a thread for a job costs more than copying it.
pub(super) const SHORT: usize = 32 << 10;

/// What to do with a job that is [`SHORT`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::soft) enum Short {
    /// The same as with a long one.
    Send,
    /// Copy it, so that its request completes at once and it can wait for others.
    Gather,
    /// Let it wait for others where it is, as the program has not to wait for it.
    Hold,
}

/// What a job puts on the wire.
#[derive(Clone, Copy)]
pub(in crate::soft) enum Errand {
    Write(Place),
    Send {
        solicited: bool,
        immediate: Option<u32>,
    },
    Response(Place),
    Message(Message),
    /// A lane's pieces of a Write: `first`, and each that falls to the same lane after it.
    Stripes {
        to: Place,
        after: u64,
        first: usize,
        has_tail: bool,
    },
}

/// The bytes of a job that is being queued.
#[derive(Clone, Copy)]
pub(in crate::soft) enum Cargo<'a> {
    Registered(&'a [Slice], usize),
    Inline(&'a [u8]),
    Zeros(usize),
}

pub(super) enum Payload {
    /// In the outbox's `gathered`.
    Gathered(Range<usize>),
    Borrowed(Slices),
    Zeros,
}

pub(in crate::soft) struct Job {
    /// The request and its first ticket, unless this answers one of the peer's.
    pub(super) request: Option<(Serial, u64)>,
    pub(super) errand: Errand,
    pub(super) payload: Payload,
    pub(super) len: usize,
    /// Whether the request waits to hear that this job has been copied out.
    pub(super) awaited: bool,
    /// Bytes, or on a lane pieces, that have been encoded.
    pub(super) progress: usize,
}

impl Job {
    pub(in crate::soft) fn new(request: Option<(Serial, u64)>, errand: Errand) -> Self {
        Self {
            request,
            errand,
            payload: Payload::Gathered(0..0),
            len: 0,
            awaited: false,
            progress: 0,
        }
    }

    /// The request to report to once the job has been copied out.
    pub(super) fn reports_to(&self) -> Option<Serial> {
        self.request.filter(|_| self.awaited).map(|(serial, _)| serial)
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) jobs: VecDeque<Job>,
    pub(super) gathered: Vec<u8>,
    /// Of all the jobs.
    pub(super) bytes: usize,
    /// Jobs that answer the peer.
    pub(super) answers: usize,
    /// Whether the writer may take the jobs.
    pub(super) released: bool,
}

impl Outbox {
    /// Returns whether the job's request must wait for it, as all do once `room` is used up.
    pub(super) fn push(
        &mut self,
        mut job: Job,
        cargo: Cargo<'_>,
        short: Short,
        room: usize,
    ) -> Outcome<bool> {
        let start = self.gathered.len();
        let has_room = start + self.jobs.len() * size_of::<Job>() < room;
        job.awaited = !has_room;
        (job.len, job.payload) = match cargo {
            Cargo::Registered(slices, len)
                if short == Short::Gather && has_room && len <= SHORT =>
            {
                slices.iter().try_for_each(|slice| slice.append_to(&mut self.gathered))?;
                (len, Payload::Gathered(start..start + len))
            }
            Cargo::Registered(slices, len) => {
                job.awaited = true;
                (len, Payload::Borrowed(slices.into()))
            }
            Cargo::Inline(bytes) => {
                self.gathered.extend_from_slice(bytes);
                (bytes.len(), Payload::Gathered(start..self.gathered.len()))
            }
            Cargo::Zeros(len) => (len, Payload::Zeros),
        };
        let awaited = job.awaited;
        self.bytes += job.len;
        self.answers += usize::from(job.request.is_none());
        self.jobs.push_back(job);
        Ok(awaited)
    }

    /// Returns whether that gave the writer something new.
    pub(super) fn release(&mut self) -> bool {
        !self.jobs.is_empty() && !std::mem::replace(&mut self.released, true)
    }

    /// Keeps only the jobs of requests that have completed, as the program counts on those.
    pub(super) fn keep_completed(&mut self, oldest_incomplete: Serial) {
        self.jobs.retain(|job| job.request.is_some_and(|(serial, _)| serial < oldest_incomplete));
        self.release();
    }

    pub(super) fn clear(&mut self) {
        self.jobs.clear();
        self.gathered.clear();
        (self.bytes, self.answers, self.released) = (0, 0, false);
    }
}
