//! Undoes a lane's encoding, and answers its queries.

use std::sync::Arc;

use pageferry_iwarp::envelope::{Envelope, Item, Kind, parse_relative_head};
use pageferry_iwarp::lane::{Batch, Run};
use pageferry_iwarp::{Parsed, Violation};

use super::compression::Decompressor;
use super::differences::{Answers, Digester};
use crate::soft::counters::{Counter, Counters};
use crate::soft::fault::Outcome;
use crate::soft::keys::Slice;

#[derive(Default)]
pub(in crate::soft) struct Decoder {
    pub(super) version: u8,
    /// Only the responder answers queries.
    pub(super) digester: Option<Digester>,
    pub(super) answers: Arc<Answers>,
    pub(super) counters: Arc<Counters>,
    pub(super) decompressor: Decompressor,
}

impl Decoder {
    pub(in crate::soft) fn parse(&self, bytes: &[u8]) -> Result<Parsed<Item>, Violation> {
        Item::parse(bytes, self.version)
    }

    /// Returns the batch whose payload comes next, or deals with `item`. All earlier batches must
    /// be in place. `disclose` gives the target of a run if the peer may learn its digests.
    pub(in crate::soft) fn open(
        &mut self,
        item: Item,
        disclose: impl Fn(&Run) -> Option<Slice>,
    ) -> Outcome<Option<Batch>> {
        let (batch, unchanged) = match item {
            Item::Batch(batch) => (batch, 0),
            Item::Envelope(Envelope { kind, unpacked_len, unchanged_bytes, mut body }) => {
                if let Some(len) = unpacked_len {
                    let packed = std::mem::replace(&mut body, vec![0; len]);
                    self.decompressor.decompress(&packed, &mut body)?;
                }
                match (kind, &mut self.digester) {
                    (Kind::Head, _) => (parse_relative_head(body)?, unchanged_bytes as usize),
                    (Kind::Digests, None) => return self.answers.push(body).map(|()| None),
                    (Kind::Query, Some(digester)) => {
                        let mut answer = Vec::new();
                        // Only runs with payload count towards a batch's limit.
                        for run in parse_relative_head(body)?.runs.iter().filter(|run| !run.zero) {
                            digester.describe(disclose(run), run.len, &mut answer)?;
                        }
                        return self.answers.push(answer).map(|()| None);
                    }
                    _ => {
                        return Err(
                            Violation::Malformed("only the initiator may ask for digests").into()
                        );
                    }
                }
            }
        };
        let (covered, payload) =
            (batch.runs.iter().map(|run| run.len).sum::<usize>(), batch.payload_len());
        self.counters.add(Counter::PayloadBytesIn, covered + unchanged);
        self.counters.add(Counter::ZeroBytesIn, covered - payload);
        self.counters.add(Counter::UnchangedBytesIn, unchanged);
        let saved = payload - batch.compressed_len.unwrap_or(payload);
        self.counters.add(Counter::CompressionSavedBytesIn, saved);
        Ok(Some(batch))
    }

    /// Fills `plain` from a batch's compressed payload.
    pub(in crate::soft) fn unpack(&mut self, packed: &[u8], plain: &mut [u8]) -> Outcome {
        self.decompressor.decompress(packed, plain)
    }
}
