//! Requests from posting to completion, both strictly in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::run_ahead::RunAhead;
use super::session::Session;
use super::work::Work;
use crate::backend::own;
use crate::soft::completion::{self, Entry, Places};
use crate::soft::fault::Fault;
use crate::soft::keys::Slice;
use crate::{
    Completion, Operation, QueuePairConfig, QueuePairNumber, Request, RequestFlags, Result, Status,
};

/// Answers that the queue keeps, which may be stuck behind a slow request. More go by the first stream.
const MAX_ANSWERS: usize = 256;

/// Counts the requests of a queue pair.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::soft) struct Serial(usize);

struct Posted {
    /// `None` once it has been reported, and for work of the device's own, which takes no place.
    completion: Option<Completion>,
    /// The bytes that a plain Write takes from the program's memory.
    written: Option<u32>,
    signalled: bool,
    needs_receive: bool,
    /// Once it has started: the copies and the answer that it still waits for.
    parts_left: usize,
}

pub(super) struct SendQueue {
    completions: Arc<completion::Queue>,
    number: QueuePairNumber,
    depth: u32,
    places: Arc<Places>,
    /// All that has not completed. The last of them have not started, and are in `waiting` too.
    posted: VecDeque<Posted>,
    waiting: VecDeque<Work>,
    oldest: Serial,
    sends_under_way: usize,
    unsignalled: u32,
    has_written: bool,
    run_ahead: RunAhead,
    muted: bool,
}

impl SendQueue {
    pub(super) fn new(number: QueuePairNumber, config: &QueuePairConfig) -> Result<Self> {
        Ok(Self {
            completions: own(config.send_completions.backend.clone())?,
            number,
            depth: config.send_depth,
            places: Arc::default(),
            posted: VecDeque::new(),
            waiting: VecDeque::new(),
            oldest: Serial(0),
            sends_under_way: 0,
            unsignalled: 0,
            has_written: false,
            run_ahead: RunAhead::default(),
            muted: false,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    pub(super) fn places_used(&self) -> u32 {
        self.places.used()
    }

    /// How many more requests are sure to fit.
    pub(super) fn room(&self) -> usize {
        self.depth.saturating_sub(self.places.used()) as usize
    }

    pub(super) fn completions(&self) -> Arc<completion::Queue> {
        self.completions.clone()
    }

    pub(super) fn nudge(&self) {
        self.completions.nudge();
    }

    pub(super) fn oldest(&self) -> Serial {
        self.oldest
    }

    pub(super) fn has_send_under_way(&self) -> bool {
        self.sends_under_way > 0
    }

    pub(super) fn has_room_for(&self, work: &Work) -> bool {
        self.places.used() < self.depth_for(work)
    }

    pub(super) fn has_room_for_own(&self) -> bool {
        self.posted.len() - self.run_ahead.writes() < 2 * self.depth as usize
    }

    pub(super) fn push(&mut self, request: &Request<'_>, work: Work) -> Result<()> {
        let completion = self.take_place(request, &work)?;
        self.enqueue(Some(completion), work);
        Ok(())
    }

    pub(super) fn push_own(&mut self, work: Work) {
        self.enqueue(None, work);
    }

    /// Starts an answer, ahead of what is waiting. It has tickets like a request, and so no later
    /// request may complete before it: a disconnect would leave a gap in front of that one.
    pub(super) fn answer(&mut self, session: &mut Session, source: Slice) -> bool {
        let index = self.started();
        let serial = Serial(self.oldest.0 + index);
        let parts =
            (index < self.depth as usize + MAX_ANSWERS).then(|| session.answer(serial, source));
        let Some(parts_left) = parts.flatten() else { return false };
        let posted = Posted {
            completion: None,
            written: None,
            signalled: false,
            needs_receive: false,
            parts_left,
        };
        self.posted.insert(index, posted);
        true
    }

    /// Reports success, ahead of all that is posted, and sends nothing.
    pub(super) fn complete_at_once(&mut self, request: &Request<'_>, work: &Work) -> Result<()> {
        let completion = self.take_place(request, work)?;
        self.completions.push(Entry { completion, places: self.places.clone(), frees: 1 }, false);
        Ok(())
    }

    /// QEMU retries a Write on a full queue, but gives up the migration on a Send.
    fn depth_for(&self, work: &Work) -> u32 {
        self.depth + u32::from(self.has_written && matches!(work.operation, Operation::Send { .. }))
    }

    fn take_place(&mut self, request: &Request<'_>, work: &Work) -> Result<Completion> {
        self.places.take(self.depth_for(work))?;
        self.has_written |= matches!(work.operation, Operation::Write { .. });
        Ok(Completion {
            id: request.id,
            status: Status::Success,
            kind: work.operation.completed(),
            len: u32::try_from(work.len).unwrap_or(u32::MAX),
            immediate: None,
            queue_pair: self.number,
        })
    }

    fn enqueue(&mut self, completion: Option<Completion>, work: Work) {
        self.posted.push_back(Posted {
            completion,
            written: matches!(work.operation, Operation::Write { immediate: None, .. })
                .then(|| completion.map_or(0, |completion| completion.len)),
            signalled: work.flags.contains(RequestFlags::SIGNALLED),
            needs_receive: work.needs_receive(),
            parts_left: 0,
        });
        self.waiting.push_back(work);
    }

    pub(super) fn finish_part(&mut self, serial: Serial) {
        self.posted[serial.0 - self.oldest.0].parts_left -= 1;
    }

    /// Completes what has finished, and starts what may.
    pub(super) fn advance(&mut self, session: &mut Session) {
        self.complete_and_start(session);
        while session.qemu_blocks.is_some()
            && let index = self.run_ahead.writes()
            && index < self.started()
            && self.posted[index].written.is_some_and(|len| {
                self.run_ahead.admit(len, || (Instant::now(), session.wire_bytes()))
            })
        {
            self.report(index, Status::Success);
        }
    }

    fn complete_and_start(&mut self, session: &mut Session) {
        loop {
            while self.started() > 0 && self.posted[0].parts_left == 0 {
                self.sends_under_way -= usize::from(self.posted[0].needs_receive);
                self.complete(Status::Success);
            }
            let index = self.started();
            let Some(work) = self.waiting.front() else { return };
            if let Err(refusal) = work.local {
                if index == 0 {
                    let fault = Fault::local(format!("its local memory is refused, as {refusal}"));
                    session.fail(fault.of_request(Status::LocalProtection));
                }
                return;
            }
            let Some(parts) = session.start(Serial(self.oldest.0 + index), work) else { return };
            self.posted[index].parts_left = parts;
            self.sends_under_way += usize::from(work.needs_receive());
            self.waiting.pop_front();
        }
    }

    pub(super) fn flush(&mut self, mut status: Status) {
        self.waiting.clear();
        self.sends_under_way = 0;
        while let Some(oldest) = self.posted.front() {
            let takes_the_blame = oldest.completion.is_some();
            self.complete(status);
            if takes_the_blame {
                status = Status::Flushed;
            }
        }
    }

    /// While muted, requests vanish without completions, as do those not polled yet.
    pub(super) fn mute(&mut self, muted: bool) {
        self.muted = muted;
        self.completions.forget(self.number);
        self.places.free(std::mem::take(&mut self.unsignalled));
    }

    fn started(&self) -> usize {
        self.posted.len() - self.waiting.len()
    }

    fn complete(&mut self, status: Status) {
        self.report(0, status);
        let written = self.posted.pop_front().and_then(|posted| posted.written);
        self.run_ahead.finish(written.unwrap_or(0));
        self.oldest.0 += 1;
    }

    fn report(&mut self, index: usize, status: Status) {
        let posted = &mut self.posted[index];
        let Some(completion) = posted.completion.take() else { return };
        self.unsignalled += 1;
        if !self.muted && (posted.signalled || status != Status::Success) {
            let entry = Entry {
                completion: Completion { status, ..completion },
                places: self.places.clone(),
                frees: std::mem::take(&mut self.unsignalled),
            };
            self.completions.push(entry, false);
        }
    }
}
