//! Sends only the blocks that differ from what the target holds, by digests that the target reports.
//!
//! A wrong difference is a corrupt guest, so the digests must be of the very bytes that the piece
//! will meet. They are, because a query travels on the lane that owns its addresses, behind every
//! earlier Write to them: a piece that overlaps one that has not left yet is sent whole.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use pageferry_iwarp::Violation;
use pageferry_iwarp::envelope::{BLOCK, Digest, MAX_QUERIES, PAGE, put_digests, take_digests};
use pageferry_iwarp::lane::{Batch, MAX_BATCH, MAX_RUNS, STRIPE, Secret};
use parking_lot::Mutex;
use siphasher::sip::SipHasher13;

use super::piece::{Piece, Stretch, extend, is_zero};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::{Slice, cut};
use crate::soft::outbox::{Outbox, Payload, Queued, SHORT_JOB_BYTES};

/// How far a lane asks ahead. Its answers take 3% of this in memory.
const LOOKAHEAD_BYTES: usize = 16 << 20;

/// Answers on their way from a lane's reader to its writer: to be sent by the responder, and to be
/// used by the initiator.
#[derive(Default)]
pub(super) struct Answers(Mutex<VecDeque<Vec<u8>>>);

impl Answers {
    pub(super) fn push(&self, answer: Vec<u8>) -> Outcome {
        let mut answers = self.0.lock();
        answers.push_back(answer);
        let too_many = Violation::Malformed("too many queries are unanswered");
        if answers.len() > MAX_QUERIES { Err(too_many.into()) } else { Ok(()) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(super) fn pop(&self) -> Option<Vec<u8>> {
        self.0.lock().pop_front()
    }
}

/// Makes digests under the connection's secret, as a guest chooses its own bytes.
#[derive(Default)]
pub(super) struct Digester {
    hasher: SipHasher13,
    /// A private copy of the bytes at hand, which their owner may be changing.
    pub copy: Vec<u8>,
}

impl Digester {
    pub(super) fn new(secret: &Secret) -> Self {
        Self { hasher: SipHasher13::new_with_key(secret), copy: Vec::new() }
    }

    fn digests(&self, page: &[u8]) -> impl Iterator<Item = Digest> {
        page.chunks(BLOCK).map(|block| self.hasher.hash(block).to_be_bytes())
    }

    /// Appends the answer for `len` bytes. They are in `target`, unless the peer may not know them.
    pub(super) fn describe(
        &mut self,
        target: Option<Slice>,
        len: usize,
        answer: &mut Vec<u8>,
    ) -> Outcome {
        self.copy.clear();
        if let Some(target) = target
            && !is_long_and_zero(&target)?
        {
            target.append_to(&mut self.copy)?;
        }
        let mut pages = self.copy.chunks(PAGE);
        for _ in 0..len.div_ceil(PAGE) {
            let page = pages.next().filter(|page| !is_zero(page));
            put_digests(answer, page.map(|page| self.digests(page)));
        }
        Ok(())
    }
}

/// It touches no absent page, which is worth its system call only for a long range.
fn is_long_and_zero(slice: &Slice) -> Outcome<bool> {
    Ok(slice.len > SHORT_JOB_BYTES
        && slice.lease()?.is_zero(slice.offset, slice.len).map_err(Fault::memory)?)
}

/// How a piece is going to travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Plan {
    Whole,
    /// It was all zeros when it was looked at. Any moment after its posting is as good as another.
    Zeros,
    /// Its digests have been asked for.
    Compare,
}

/// The sender's side, on one lane.
#[derive(Default)]
pub(super) struct Differences {
    lanes: usize,
    pub digester: Digester,
    answers: Arc<Answers>,
    /// For the backlog's first pieces, with the address that is their key in `unsent`.
    plans: VecDeque<(Plan, u64)>,
    /// How many pieces have left `plans`.
    pieces_sent: u64,
    /// The first piece without a plan: its job's index in the backlog, and its progress there.
    cursor: (usize, usize),
    /// The targets of planned pieces, merged where they overlap. By start: the end, and the newest piece.
    unsent: BTreeMap<u64, (u64, u64)>,
    asked_bytes: usize,
    open_queries: usize,
    answer: Vec<u8>,
    answer_used: usize,
}

impl Differences {
    pub(super) fn new(lanes: usize, secret: &Secret, answers: Arc<Answers>) -> Self {
        Self { lanes, digester: Digester::new(secret), answers, ..Self::default() }
    }

    /// Plans further pieces, and returns a query for those that need one. It must be sent before
    /// any of them, and behind all pieces that have been encoded.
    pub(super) fn look_ahead(&mut self, backlog: &Outbox) -> Outcome<Option<Batch>> {
        if self.open_queries == MAX_QUERIES || self.asked_bytes + MAX_BATCH > LOOKAHEAD_BYTES {
            return Ok(None);
        }
        if self.plans.is_empty() {
            self.cursor = (0, backlog.jobs.front().map_or(0, |first| first.progress));
        }
        let (mut runs, mut asked_bytes, mut seen_bytes) = (Vec::new(), 0, 0);
        while runs.len() < MAX_RUNS
            && asked_bytes + STRIPE <= MAX_BATCH
            && seen_bytes < LOOKAHEAD_BYTES
            && let Some(queued) = backlog.jobs.get(self.cursor.0)
        {
            let piece = Piece::of(queued, self.cursor.1, self.lanes);
            let run = piece.run(&piece.range, false, true);
            let (key, overlaps) = self.note_unsent(run.to.addr, run.to.offset(run.len).addr);
            let plan = match &queued.job.payload {
                Payload::Borrowed(slices) if piece.is_migration && !overlaps => {
                    let mut parts = cut(slices, piece.range.clone());
                    let is_zero = parts
                        .try_fold(true, |all, part| Outcome::Ok(all && is_long_and_zero(&part)?))?;
                    if is_zero { Plan::Zeros } else { Plan::Compare }
                }
                _ => Plan::Whole,
            };
            if plan == Plan::Compare {
                asked_bytes += run.len;
                runs.push(run);
            }
            seen_bytes += run.len;
            self.plans.push_back((plan, key));
            let (job, progress) = self.cursor;
            self.cursor = if piece.is_last_of_job { (job + 1, 0) } else { (job, progress + 1) };
        }
        self.asked_bytes += asked_bytes;
        self.open_queries += usize::from(asked_bytes > 0);
        Ok((asked_bytes > 0).then_some(Batch { runs, compressed_len: None }))
    }

    /// Notes the target of the piece that is being planned. Returns its key, and whether an earlier
    /// piece that has not left overlaps it.
    fn note_unsent(&mut self, mut start: u64, mut end: u64) -> (u64, bool) {
        let mut overlaps = false;
        while let Some((&other_start, &(other_end, _))) = self.unsent.range(..end).next_back()
            && other_end > start
        {
            self.unsent.remove(&other_start);
            (start, end, overlaps) = (start.min(other_start), end.max(other_end), true);
        }
        self.unsent.insert(start, (end, self.pieces_sent + self.plans.len() as u64));
        (start, overlaps)
    }

    /// The plan for the backlog's first piece, which is now encoded; or `None` while its digests
    /// are on their way.
    pub(super) fn take_plan(&mut self, piece: &Piece) -> Option<Plan> {
        let Some(&(plan, key)) = self.plans.front() else { return Some(Plan::Whole) };
        if plan == Plan::Compare {
            if self.answer_used == self.answer.len() {
                (self.answer, self.answer_used) = (self.answers.pop()?, 0);
                self.open_queries = self.open_queries.saturating_sub(1);
            }
            self.asked_bytes -= piece.range.len();
        }
        if self.unsent.get(&key).is_some_and(|&(_, newest)| newest == self.pieces_sent) {
            self.unsent.remove(&key);
        }
        self.plans.pop_front();
        self.pieces_sent += 1;
        self.cursor.0 -= usize::from(piece.is_last_of_job);
        Some(plan)
    }

    /// Finds what the target lacks of a piece whose plan was [`Plan::Compare`]. The stretches must be
    /// sent from the digester's copy. Returns false if there were no digests to compare with.
    pub(super) fn compare(
        &mut self,
        piece: &Piece,
        queued: &Queued,
        stretches: &mut Vec<Stretch>,
    ) -> Outcome<bool> {
        let (mut answer, range) = (&self.answer[self.answer_used..], piece.range.clone());
        let held = (range.clone().step_by(PAGE))
            .map(|start| take_digests(&mut answer, PAGE.min(range.end - start)))
            .collect::<Result<smallvec::SmallVec<[_; 8]>, _>>()?;
        self.answer_used = self.answer.len() - answer.len();
        let Payload::Borrowed(slices) = &queued.job.payload else { return Ok(false) };
        if held.iter().all(|digests| digests.is_empty()) {
            return Ok(false);
        }
        self.digester.copy.clear();
        cut(slices, range.clone())
            .try_for_each(|slice| slice.append_to(&mut self.digester.copy))?;
        let pages = self.digester.copy.chunks(PAGE).zip(range.clone().step_by(PAGE));
        for ((page, start), held) in pages.zip(held) {
            let (end, is_zero) = (start + page.len(), is_zero(page));
            if is_zero || held.is_empty() {
                extend(stretches, start..end, is_zero);
                continue;
            }
            let blocks = self.digester.digests(page).zip(held).zip((start..end).step_by(BLOCK));
            for (_, block) in blocks.filter(|((ours, theirs), _)| ours != *theirs) {
                extend(stretches, block..end.min(block + BLOCK), false);
            }
        }
        if stretches.is_empty() {
            // The piece's ticket needs a run to carry it.
            extend(stretches, range.start..range.start + 1, false);
        }
        Ok(true)
    }
}
