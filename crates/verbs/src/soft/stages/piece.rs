//! A lane's unit of work, the part of a Write within one stripe, and the search for its zeros.

use std::ops::Range;

use pageferry_iwarp::Place;
use pageferry_iwarp::lane::{Run, Stripes};

use crate::soft::core::Transfer;
use crate::soft::fault::Outcome;
use crate::soft::keys::cut;
use crate::soft::outbox::{Payload, Queued, SHORT_JOB_BYTES};

pub(super) struct Piece {
    /// Its bytes, by their offsets in the Write.
    pub range: Range<usize>,
    pub is_last_of_job: bool,
    pub is_migration: bool,
    ticket: u64,
    after: u64,
    write: Place,
    stripes: Stripes,
}

/// Bytes of a piece that travel as one run, by their offsets in the Write.
pub(super) struct Stretch {
    pub range: Range<usize>,
    pub is_zero: bool,
}

/// Appends a stretch, or lengthens the last one by it.
pub(super) fn extend(stretches: &mut Vec<Stretch>, range: Range<usize>, is_zero: bool) {
    match stretches.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.range.end == range.start && last.is_zero == is_zero => {
            last.range.end = range.end;
        }
        _ => stretches.push(Stretch { range, is_zero }),
    }
}

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(64).all(|line| line.iter().fold(0, |all, byte| all | byte) == 0)
}

impl Piece {
    /// The piece of a job that follows `progress` earlier ones on the same lane, out of `lanes`.
    pub(super) fn of(queued: &Queued, progress: usize, lanes: usize) -> Self {
        let (Transfer::Stripes { to, after, first, is_migration }, Some((_, first_ticket))) =
            (queued.job.transfer, queued.job.request)
        else {
            unreachable!("only stripes go to lanes");
        };
        let stripes = Stripes { addr: to.addr, len: queued.job.len };
        let index = first + progress * lanes;
        Self {
            range: stripes.piece(index),
            is_last_of_job: index + lanes >= stripes.count(),
            is_migration,
            ticket: first_ticket + index as u64,
            after,
            write: to,
            stripes,
        }
    }

    /// The run for `range` of it.
    pub(super) fn run(&self, range: &Range<usize>, zero: bool, last: bool) -> Run {
        // Nobody polls a guest's memory for the end of a Write, so there it needs no tail.
        let held = if self.is_migration { 0 } else { self.stripes.held(range) };
        let (to, len) = (self.write.offset(range.start), range.len());
        Run { ticket: self.ticket, after: self.after, to, len, held, zero, last }
    }

    /// Cuts it into zero pages and the rest. `zero_pages` is scratch space.
    pub(super) fn split_at_zeros(
        &self,
        queued: &Queued,
        copies: &[u8],
        zero_pages: &mut Vec<Range<usize>>,
        stretches: &mut Vec<Stretch>,
    ) -> Outcome {
        let whole = self.range.clone();
        match &queued.job.payload {
            Payload::Copied(at) => {
                extend(stretches, whole.clone(), is_zero(&copies[at.clone()][whole]))
            }
            Payload::Zeros => extend(stretches, whole, true),
            // Making sure that a lone page can be read would cost more than sending it.
            Payload::Borrowed(_) if queued.job.len <= SHORT_JOB_BYTES => {
                extend(stretches, whole, false)
            }
            Payload::Borrowed(slices) => {
                let mut done = whole.start;
                for slice in cut(slices, whole) {
                    zero_pages.clear();
                    slice.lease()?.zero_runs(slice.offset, slice.len, zero_pages);
                    let start = done;
                    for zeros in zero_pages.iter() {
                        let zeros =
                            zeros.start - slice.offset + start..zeros.end - slice.offset + start;
                        extend(stretches, done..zeros.start, false);
                        done = zeros.end;
                        extend(stretches, zeros, true);
                    }
                    extend(stretches, done..start + slice.len, false);
                    done = start + slice.len;
                }
            }
        }
        Ok(())
    }
}
