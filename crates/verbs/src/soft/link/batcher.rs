//! Encodes a lane's jobs as batches, in which zero pages travel as ranges.

use std::ops::Range;

use pageferry_iwarp::lane::{Batch, MAX_RUNS, Run, STRIPE, Stripes};

use super::compressor::Compressor;
use super::outbox::{Errand, Job, Outbox, Payload, SHORT};
use super::output::Output;
use crate::Traffic;
use crate::soft::fault::Outcome;
use crate::soft::keys::cut;
use crate::soft::queues::Serial;
use crate::soft::stream::Stream;

/// A batch ends with the piece that takes its payload to this.
const PAYLOAD: usize = 256 << 10;
/// Or its zeros to this, so that the peer can start on them.
const ZEROS: usize = 2 << 20;
/// Zeros are found in whole pages, and in a gather list a single byte can part two of them.
const RUNS_IN_PIECE: usize = 2 * STRIPE / 4096 + 1;

pub(super) struct Batcher {
    lanes: usize,
    batch: Batch,
    zeros: Vec<Range<usize>>,
    pub(super) compressor: Compressor,
    spare: Vec<u8>,
}

impl Batcher {
    pub(super) fn new(lanes: usize) -> Self {
        let batch = Batch { runs: Vec::new(), compressed_len: None };
        Self { lanes, batch, zeros: Vec::new(), compressor: Compressor::new(), spare: Vec::new() }
    }

    /// Moves a batch of `backlog` to `output`, which is empty.
    pub(super) fn encode(
        &mut self,
        stream: &Stream,
        backlog: &mut Outbox,
        output: &mut Output,
        copied: &mut Vec<Serial>,
    ) -> Outcome<Traffic> {
        let mut traffic = Traffic::default();
        self.batch.runs.clear();
        while traffic.payload_bytes - traffic.zero_bytes < PAYLOAD as u64
            && traffic.zero_bytes < ZEROS as u64
            && self.batch.runs.len() + RUNS_IN_PIECE <= MAX_RUNS
            && !output.is_crowded()
            && let Some(job) = backlog.jobs.front_mut()
        {
            if self.encode_piece(job, &backlog.gathered, output, &mut traffic)? {
                output.mark(job.reports_to());
                backlog.jobs.pop_front();
            }
        }
        self.batch.compressed_len = None;
        if traffic.payload_bytes > traffic.zero_bytes && self.compressor.is_wanted(stream) {
            output.flatten(&backlog.gathered, &mut self.spare, copied)?;
            if self.compressor.compress(&output.own, &mut self.spare)? {
                traffic.compression_saved_bytes = (output.own.len() - self.spare.len()) as u64;
                std::mem::swap(&mut output.own, &mut self.spare);
                self.batch.compressed_len = Some(output.own.len());
            }
        }
        if !self.batch.runs.is_empty() {
            output.prepend(|out| self.batch.encode(out));
        }
        Ok(traffic)
    }

    /// Returns whether that was the job's last piece.
    fn encode_piece(
        &mut self,
        job: &mut Job,
        gathered: &[u8],
        output: &mut Output,
        traffic: &mut Traffic,
    ) -> Outcome<bool> {
        let (Errand::Stripes { to, after, first, has_tail }, Some((_, first_ticket))) =
            (job.errand, job.request)
        else {
            unreachable!("only stripes go to lanes");
        };
        let stripes = Stripes { addr: to.addr, len: job.len };
        let index = first + job.progress * self.lanes;
        let piece = stripes.piece(index);
        self.find_zeros(&job.payload, piece.clone(), gathered)?;

        let mut start = piece.start;
        let bounds = self.zeros.iter().flat_map(|zeros| [(zeros.start, false), (zeros.end, true)]);
        for (end, zero) in bounds.chain([(piece.end, false)]) {
            let part = std::mem::replace(&mut start, end)..end;
            if part.is_empty() {
                continue;
            }
            self.batch.runs.push(Run {
                ticket: first_ticket + index as u64,
                after,
                to: to.offset(part.start),
                len: part.len(),
                held: if has_tail { stripes.held(&part) } else { 0 },
                zero,
                last: part.end == piece.end,
            });
            traffic.payload_bytes += part.len() as u64;
            if zero {
                traffic.zero_bytes += part.len() as u64;
            } else {
                output.add(&job.payload, part, gathered, false)?;
            }
        }
        job.progress += 1;
        Ok(index + self.lanes >= stripes.count())
    }

    fn find_zeros(&mut self, payload: &Payload, piece: Range<usize>, gathered: &[u8]) -> Outcome {
        self.zeros.clear();
        match payload {
            Payload::Gathered(whole) => {
                let mut lines = gathered[whole.clone()].chunks(64);
                if lines.all(|line| line.iter().fold(0, |all, byte| all | byte) == 0) {
                    self.zeros.push(piece);
                }
            }
            Payload::Zeros => self.zeros.push(piece),
            // Making sure that a lone page can be read would cost more than sending it.
            Payload::Borrowed(slices)
                if slices.iter().map(|slice| slice.len).sum::<usize>() <= SHORT => {}
            Payload::Borrowed(slices) => {
                let mut start = piece.start;
                for slice in cut(slices, piece) {
                    let known = self.zeros.len();
                    slice.lease()?.zero_runs(slice.offset, slice.len, &mut self.zeros);
                    for zeros in &mut self.zeros[known..] {
                        *zeros =
                            zeros.start - slice.offset + start..zeros.end - slice.offset + start;
                    }
                    start += slice.len;
                }
            }
        }
        Ok(())
    }
}
