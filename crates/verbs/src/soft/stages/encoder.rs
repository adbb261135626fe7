//! Turns a lane's jobs into batches.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pageferry_iwarp::envelope::{self, BLOCK, Envelope, Kind, PAGE, relative_head};
use pageferry_iwarp::lane::{Batch, MAX_BATCH, MAX_RUNS, STRIPE};

use super::compression::Compressor;
use super::differences::{Answers, Differences, Plan};
use super::governor::{Governor, Limit, Period};
use super::piece::{Piece, Stretch, extend};
use crate::soft::core::Serial;
use crate::soft::counters::{Counter, Counters};
use crate::soft::fault::Outcome;
use crate::soft::outbox::{Outbox, Queued};
use crate::soft::output::Output;

/// How long a lane is observed for each of the governor's decisions.
const PERIOD: Duration = Duration::from_millis(20);

/// Which end of the differences a lane's encoder is.
pub(super) enum Role {
    Neither,
    Asks(Box<Differences>),
    Answers(Arc<Answers>),
}

pub(in crate::soft) struct Encoder {
    lanes: usize,
    version: u8,
    role: Role,
    counters: Arc<Counters>,
    compressor: Compressor,
    governor: Governor,
    period: Period,
    period_began: Instant,
    on_link_before: Duration,
    blocked_since: Option<Instant>,
    idle_since: Option<Instant>,
    /// Scratch space.
    batch: Batch,
    stretches: Vec<Stretch>,
    zero_pages: Vec<Range<usize>>,
    spare: Vec<u8>,
}

/// What a batch stands for, in bytes.
#[derive(Default)]
struct Tally {
    span: usize,
    zeros: usize,
    payload: usize,
}

impl Encoder {
    pub(super) fn new(lanes: usize, version: u8, role: Role, counters: Arc<Counters>) -> Self {
        Self {
            lanes,
            version,
            role,
            counters,
            compressor: Compressor::default(),
            governor: Governor::default(),
            period: Period::default(),
            period_began: Instant::now(),
            on_link_before: Duration::ZERO,
            blocked_since: None,
            idle_since: Some(Instant::now()),
            batch: Batch { runs: Vec::new(), compressed_len: None },
            stretches: Vec::new(),
            zero_pages: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// Whether it asks for digests, for which it has to see as many jobs as there are.
    pub(in crate::soft) fn sends_differences(&self) -> bool {
        self.governor.wants_differences && matches!(self.role, Role::Asks(_))
    }

    pub(in crate::soft) fn compresses_all(&self) -> bool {
        self.governor.compresses_all()
    }

    pub(in crate::soft) fn set_compression(&mut self, compression: crate::Compression) {
        self.governor.compression = compression;
    }

    #[cfg(test)]
    pub(super) fn force(&mut self, period: &Period) {
        self.governor.decide(period);
    }

    /// The link closes, so no more digests come or go.
    pub(in crate::soft) fn close(&mut self) {
        self.role = Role::Neither;
    }

    /// Whether answers to the peer's queries are waiting to be sent.
    pub(in crate::soft) fn has_answers(&self) -> bool {
        matches!(&self.role, Role::Answers(answers) if !answers.is_empty())
    }

    /// Takes note of what the socket made of an attempt to send, and whether that was all there is.
    pub(in crate::soft) fn note_sent(&mut self, sent: Option<usize>, was_all: bool) {
        if was_all {
            self.idle_since.get_or_insert_with(Instant::now);
        }
        match sent {
            None => _ = self.blocked_since.get_or_insert_with(Instant::now),
            Some(len) => {
                self.period.wire_bytes += len;
                self.period.blocked += time_since(&mut self.blocked_since);
            }
        }
    }

    /// Moves the next thing to send into `output`, which is empty and stays so if there is none.
    /// Requests that are copied out on the way go to `copied`.
    pub(in crate::soft) fn encode(
        &mut self,
        backlog: &mut Outbox,
        output: &mut Output,
        copied: &mut Vec<Serial>,
        time_on_link: impl FnOnce() -> Duration,
    ) -> Outcome {
        if let Role::Answers(answers) = &self.role
            && let Some(body) = answers.pop()
        {
            let answer =
                Envelope { kind: Kind::Digests, unpacked_len: None, unchanged_bytes: 0, body };
            answer.encode(&mut output.own);
            return Ok(());
        }
        if backlog.jobs.is_empty() {
            return Ok(());
        }
        self.period.idle += time_since(&mut self.idle_since);
        self.consult_governor(time_on_link);
        if let Role::Asks(differences) = &mut self.role
            && self.governor.wants_differences
            && let Some(query) = differences.look_ahead(backlog)?
        {
            self.counters.count(Counter::Queries);
            seal(Kind::Query, &query, 0, &mut self.compressor)?.encode(&mut output.own);
            return Ok(());
        }
        let tally = self.fill_batch(backlog, output)?;
        if self.batch.runs.is_empty() {
            return Ok(());
        }
        let unchanged = tally.span - tally.zeros - tally.payload;
        self.counters.add(Counter::PayloadBytes, tally.span);
        self.counters.add(Counter::ZeroBytes, tally.zeros);
        self.counters.add(Counter::UnchangedBytes, unchanged);
        self.period.data_bytes += tally.span - tally.zeros;
        self.period.unchanged_bytes += unchanged;

        let compresses = tally.payload > 0 && self.governor.compresses_next();
        self.batch.compressed_len =
            if compresses { self.compress(backlog, output, copied)? } else { None };
        self.counters.add(Counter::BatchesPlain, (!compresses).into());
        // A head is 36 bytes a run, which counts where bytes are being saved.
        if (compresses || unchanged > 0) && self.version >= envelope::FIRST_VERSION {
            let head = seal(Kind::Head, &self.batch, unchanged, &mut self.compressor)?;
            output.prepend(|out| head.encode(out));
        } else {
            output.prepend(|out| self.batch.encode(out));
        }
        Ok(())
    }

    fn consult_governor(&mut self, time_on_link: impl FnOnce() -> Duration) {
        let elapsed = self.period_began.elapsed();
        if elapsed < PERIOD {
            return;
        }
        let total = time_on_link();
        let on_link = total.saturating_sub(std::mem::replace(&mut self.on_link_before, total));
        let period = Period { elapsed, on_link, ..std::mem::take(&mut self.period) };
        let limit = self.governor.decide(&period);
        tracing::trace!(?limit, ?period, "a lane's period");
        let counter = match limit {
            Limit::Link => Counter::LinkMicros,
            Limit::Processor => Counter::ProcessorMicros,
            Limit::Program => Counter::ProgramMicros,
        };
        self.counters.add_time(counter, elapsed);
        self.period_began = Instant::now();
    }

    fn fill_batch(&mut self, backlog: &mut Outbox, output: &mut Output) -> Outcome<Tally> {
        let mut tally = Tally::default();
        self.batch.runs.clear();
        // These are bounds, not tuning. A piece adds a stripe at most, so the payload stays within the
        // wire's limit and a lane's buffers small. The same limit on zeros bounds the lane's turn.
        while tally.payload < STRIPE
            && tally.span < MAX_BATCH
            && !output.is_crowded()
            && let Some(queued) = backlog.jobs.front_mut()
        {
            let piece = Piece::of(queued, queued.progress, self.lanes);
            // Every other block may have changed, and every page may begin or end zeros.
            let most_runs = piece.range.len() / (2 * BLOCK) + 2 * (piece.range.len() / PAGE + 1);
            if self.batch.runs.len() + most_runs > MAX_RUNS
                || !self.add_piece(&piece, queued, &backlog.copies, output, &mut tally)?
            {
                break;
            }
            queued.progress += 1;
            if piece.is_last_of_job {
                output.mark(queued.reports_to);
                backlog.jobs.pop_front();
            }
        }
        Ok(tally)
    }

    /// Returns false if the piece has to wait for its digests.
    fn add_piece(
        &mut self,
        piece: &Piece,
        queued: &Queued,
        copies: &[u8],
        output: &mut Output,
        tally: &mut Tally,
    ) -> Outcome<bool> {
        self.stretches.clear();
        let mut compared = None;
        if let Role::Asks(differences) = &mut self.role {
            match differences.take_plan(piece) {
                None => return Ok(false),
                Some(Plan::Zeros) => extend(&mut self.stretches, piece.range.clone(), true),
                Some(Plan::Compare)
                    if differences.compare(piece, queued, &mut self.stretches)? =>
                {
                    compared = Some(&differences.digester.copy);
                }
                Some(_) => {}
            }
        }
        if self.stretches.is_empty() {
            piece.split_at_zeros(queued, copies, &mut self.zero_pages, &mut self.stretches)?;
        }
        tally.span += piece.range.len();
        for (index, Stretch { range, is_zero }) in self.stretches.iter().enumerate() {
            self.batch.runs.push(piece.run(range, *is_zero, index + 1 == self.stretches.len()));
            *(if *is_zero { &mut tally.zeros } else { &mut tally.payload }) += range.len();
            match compared {
                _ if *is_zero => {}
                Some(copy) => {
                    output.own.extend(&copy[range.start - piece.range.start..][..range.len()])
                }
                None => output.add(&queued.job.payload, range.clone(), copies, false)?,
            }
        }
        Ok(true)
    }

    /// Replaces the payload by a zstd frame if that is shorter, and returns the frame's length.
    fn compress(
        &mut self,
        backlog: &Outbox,
        output: &mut Output,
        copied: &mut Vec<Serial>,
    ) -> Outcome<Option<usize>> {
        output.flatten(&backlog.copies, &mut self.spare, copied)?;
        if !self.compressor.compress(self.governor.level(), &output.own, &mut self.spare)? {
            self.counters.count(Counter::BatchesIncompressible);
            return Ok(None);
        }
        self.counters.count(Counter::BatchesCompressed);
        self.counters.add(Counter::CompressionSavedBytes, output.own.len() - self.spare.len());
        std::mem::swap(&mut output.own, &mut self.spare);
        Ok(Some(output.own.len()))
    }
}

fn seal(
    kind: Kind,
    batch: &Batch,
    unchanged: usize,
    compressor: &mut Compressor,
) -> Outcome<Envelope> {
    let (plain, mut packed) = (relative_head(batch), Vec::new());
    let (unpacked_len, body) = match compressor.compress(1, &plain, &mut packed)? {
        true => (Some(plain.len()), packed),
        false => (None, plain),
    };
    Ok(Envelope {
        kind,
        unpacked_len,
        unchanged_bytes: unchanged.try_into().unwrap_or(u32::MAX),
        body,
    })
}

/// Stops a stopwatch.
fn time_since(start: &mut Option<Instant>) -> Duration {
    start.take().map_or(Duration::ZERO, |start| start.elapsed())
}
