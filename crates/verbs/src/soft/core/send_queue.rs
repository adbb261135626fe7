//! Requests from posting to completion, both strictly in order.

use std::collections::VecDeque;

use super::session::Session;
use super::work::{Event, Serial, Work};
use crate::soft::fault::{Fault, Outcome};
use crate::{Completed, Completion, QueuePairNumber, RequestFlags, Status};

/// A request that has not completed.
struct Posted {
    id: u64,
    kind: Completed,
    len: usize,
    signalled: bool,
    needs_receive: bool,
    /// Once it has started: the copies and the answer that it still waits for.
    parts_left: usize,
}

#[derive(Default)]
pub(super) struct SendQueue<B> {
    /// The last of these have not started, and are in `waiting` too.
    posted: VecDeque<Posted>,
    waiting: VecDeque<Work<B>>,
    pub(super) oldest: Serial,
    /// Requests that have started and use up a receive at the peer.
    pub(super) sends_under_way: usize,
}

impl<B: Clone + Default> SendQueue<B> {
    pub(super) fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    pub(super) fn push(&mut self, work: Work<B>) {
        self.posted.push_back(Posted {
            id: work.id,
            kind: work.operation.completed(),
            len: work.len,
            signalled: work.flags.contains(RequestFlags::SIGNALLED),
            needs_receive: work.needs_receive(),
            parts_left: usize::MAX,
        });
        self.waiting.push_back(work);
    }

    pub(super) fn finish_part(&mut self, serial: Serial) {
        self.posted[serial.0 - self.oldest.0].parts_left -= 1;
    }

    pub(super) fn has_finished_oldest(&self) -> bool {
        self.posted.front().is_some_and(|oldest| oldest.parts_left == 0)
    }

    /// Starts the next request, if it may. An error ends the connection.
    pub(super) fn start_next(
        &mut self,
        session: &mut Session<B>,
        events: &mut VecDeque<Event<B>>,
    ) -> Outcome {
        let index = self.started();
        let Some(work) = self.waiting.front() else { return Ok(()) };
        match work.local {
            // The requests before it complete first, so that this one takes the blame.
            Err(_) if index > 0 => return Ok(()),
            Err(refusal) => {
                return Err(Fault::local(format!("its local memory is refused, as {refusal}")));
            }
            Ok(_) => session.check(work.operation).map_err(Fault::local)?,
        }
        if session.may_start(work, events)
            && let Some(work) = self.waiting.pop_front()
        {
            self.sends_under_way += usize::from(work.needs_receive());
            self.posted[index].parts_left =
                session.start(Serial(self.oldest.0 + index), work, events)?;
        }
        Ok(())
    }

    /// Ends the oldest request, finished or not.
    pub(super) fn complete(
        &mut self,
        status: Status,
        queue_pair: QueuePairNumber,
    ) -> Option<Event<B>> {
        let has_started = self.started() > 0;
        let Posted { id, kind, len, signalled, needs_receive, .. } = self.posted.pop_front()?;
        if has_started {
            self.sends_under_way -= usize::from(needs_receive);
        } else {
            self.waiting.pop_front();
        }
        self.oldest.0 += 1;
        let len = u32::try_from(len).unwrap_or(u32::MAX);
        let completion = Completion { id, status, kind, len, immediate: None, queue_pair };
        Some(Event::RequestCompleted { completion, signalled })
    }

    fn started(&self) -> usize {
        self.posted.len() - self.waiting.len()
    }
}
