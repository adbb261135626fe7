//! Jobs that wait for a stream's writer.

use std::collections::VecDeque;
use std::ops::Range;

use super::core::{self, Local, Serial};
use super::fault::Outcome;
use super::keys::Slices;

/// Up to this long, waking a thread for a job costs more than copying it.
pub(super) const SHORT_JOB_BYTES: usize = 32 << 10;

pub(super) enum Payload {
    /// In the outbox's `copies`.
    Copied(Range<usize>),
    /// Still in the program's memory.
    Borrowed(Slices),
    Zeros,
}

pub(super) struct Queued {
    pub job: core::Job<Payload>,
    /// The request to tell once the job has been copied out, unless it has been told already.
    pub reports_to: Option<Serial>,
    /// Bytes, or on a lane pieces, that have been encoded.
    pub progress: usize,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub jobs: VecDeque<Queued>,
    pub copies: Vec<u8>,
    /// The length of all the jobs.
    pub bytes: usize,
    /// How many of them answer the peer.
    pub answers: usize,
    /// Whether the writer may take the jobs.
    pub released: bool,
}

impl Outbox {
    /// Returns whether the job is done with the program's memory. None counts as done once
    /// `room_bytes` are used up, which slows the program down to the link's pace.
    pub(super) fn push(
        &mut self,
        job: core::Job<Local<Slices>>,
        may_copy: bool,
        room_bytes: usize,
    ) -> Outcome<bool> {
        let core::Job { request, transfer, payload, len } = job;
        let start = self.copies.len();
        let has_room = start + self.jobs.len() * size_of::<Queued>() < room_bytes;
        let payload = match payload {
            Local::Registered(slices) if may_copy && has_room && len <= SHORT_JOB_BYTES => {
                slices.iter().try_for_each(|slice| slice.append_to(&mut self.copies))?;
                Payload::Copied(start..start + len)
            }
            Local::Registered(slices) => Payload::Borrowed(slices),
            Local::Inline(bytes) => {
                self.copies.extend_from_slice(&bytes);
                Payload::Copied(start..start + len)
            }
            Local::Zeros => Payload::Zeros,
        };
        let is_done = has_room && !matches!(payload, Payload::Borrowed(_));
        let reports_to = request.filter(|_| !is_done).map(|(serial, _)| serial);
        self.bytes += len;
        self.answers += usize::from(request.is_none());
        let job = core::Job { request, transfer, payload, len };
        self.jobs.push_back(Queued { job, reports_to, progress: 0 });
        Ok(is_done)
    }

    /// Returns whether that gave the writer something new.
    pub(super) fn release(&mut self) -> bool {
        !self.jobs.is_empty() && !std::mem::replace(&mut self.released, true)
    }

    /// Takes over the jobs that `posted` has released. Jobs with copies wait until this is empty.
    pub(super) fn refill(&mut self, posted: &mut Self) {
        if self.jobs.is_empty() {
            self.clear();
            if posted.released {
                std::mem::swap(self, posted);
            }
        } else if posted.released && posted.copies.is_empty() {
            self.jobs.append(&mut posted.jobs);
            posted.clear();
        }
    }

    /// Keeps only the jobs of requests that have completed, as the program counts on those.
    pub(super) fn keep_completed(&mut self, oldest_incomplete: Serial) {
        let has_completed = |(serial, _)| serial < oldest_incomplete;
        self.jobs.retain(|queued| queued.job.request.is_some_and(has_completed));
        self.release();
    }

    fn clear(&mut self) {
        self.jobs.clear();
        self.copies.clear();
        (self.bytes, self.answers, self.released) = (0, 0, false);
    }
}
