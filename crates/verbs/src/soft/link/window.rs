//! Where the lanes put a long Send, or a long answer to a Read.
//!
//! The first stream opens the window when that message's turn has come, and closes it behind the
//! lanes' pieces. So such a message is ordered like any other, and copied by several threads.

use std::sync::Arc;

use pageferry_iwarp::lane::Run;
use pageferry_iwarp::{Long, Refusal, Violation};
use parking_lot::Mutex;

use crate::soft::fault::Outcome;
use crate::soft::keys::{Slices, cut};

const MISUSED: Violation = Violation::Malformed("a long message is out of order");

#[derive(Default)]
pub(super) struct Window(Mutex<Option<Arc<Opening>>>);

/// A lane holds on to it for as long as it may store to the buffer.
pub(super) struct Opening {
    kind: Long,
    buffer: Slices,
    len: usize,
}

impl Window {
    pub(super) fn open(&self, kind: Long, buffer: Slices, len: usize) -> Outcome {
        let before = self.0.lock().replace(Arc::new(Opening { kind, buffer, len }));
        before.map_or(Ok(()), |_| Err(MISUSED.into()))
    }

    /// The part of the buffer that `run` fills.
    pub(super) fn resolve(&self, run: &Run) -> Result<(Slices, Arc<Opening>), Refusal> {
        let opening = self.0.lock().clone().ok_or(Refusal::Key)?;
        let start = usize::try_from(run.to.addr).ok();
        let start = start.filter(|&start| start <= opening.len && run.len <= opening.len - start);
        let start = start.ok_or(Refusal::Bounds)?;
        Ok((cut(&opening.buffer, start..start + run.len).collect(), opening))
    }

    /// What has arrived, and its length. No lane touches the buffer afterwards.
    pub(super) fn close(&self) -> Outcome<(Long, usize)> {
        let opening = self.0.lock().take().and_then(Arc::into_inner).ok_or(MISUSED)?;
        Ok((opening.kind, opening.len))
    }

    /// Before a buffer of this `kind` goes back to the program.
    pub(super) fn check_closed(&self, kind: Long) -> Outcome {
        let is_open = self.0.lock().as_ref().is_some_and(|opening| opening.kind == kind);
        if is_open { Err(MISUSED.into()) } else { Ok(()) }
    }
}
