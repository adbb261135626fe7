//! When a link ends, and which of several causes counts.

use std::time::{Duration, Instant};

use pageferry_iwarp::Violation;

use crate::soft::fault::Fault;

#[derive(Default)]
pub(in crate::soft) struct Shutdown {
    /// The first one counts.
    fault: Option<Fault>,
    /// The peer's Terminate, which counts once its lanes have been placed.
    last_word: Option<Fault>,
    is_process_exiting: bool,
    is_closed: bool,
    peer_left_at: Option<Instant>,
}

/// What the link has to do next.
pub(in crate::soft) enum Step {
    Nothing,
    /// Ask again in a moment.
    Linger,
    /// Close and flush, and tell the program once all has been sent.
    Drain,
    /// Close and flush, and tell the program at once.
    End(Option<Fault>),
}

impl Shutdown {
    pub(in crate::soft) fn raise(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// The peer has ended the first stream with `fault`. Writes that completed there before it may
    /// still be on the lanes.
    pub(in crate::soft) fn note_last_word(&mut self, fault: Fault) {
        self.last_word = Some(fault);
    }

    pub(in crate::soft) fn note_process_exit(&mut self) {
        self.is_process_exiting = true;
    }

    /// The link closes now, for `fault` or as a disconnect. Returns the cause that counts.
    pub(in crate::soft) fn close(&mut self, fault: Option<Fault>) -> Option<Fault> {
        // The peer's last word explains a write that fails because the peer has gone.
        self.fault = self.last_word.take().or(self.fault.take()).or(fault);
        self.is_closed = true;
        self.fault.clone()
    }

    pub(in crate::soft) fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// `inbound` says whether anything more can arrive, as `Sequencer::outcome` does. The peer's
    /// disconnect is kept from the program for `linger`.
    pub(in crate::soft) fn poll(
        &mut self,
        now: Instant,
        inbound: Option<Result<(), Violation>>,
        linger: Duration,
    ) -> Step {
        match (&self.fault, inbound) {
            (Some(fault), _) => Step::End(Some(fault.clone())),
            _ if self.is_closed => Step::Nothing,
            _ if self.is_process_exiting => Step::Drain,
            (None, Some(Err(violation))) => Step::End(Some(violation.into())),
            (None, Some(Ok(()))) if now < *self.peer_left_at.get_or_insert(now) + linger => {
                Step::Linger
            }
            (None, Some(Ok(()))) => Step::End(None),
            (None, None) => Step::Nothing,
        }
    }
}
