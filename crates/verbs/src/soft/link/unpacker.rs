//! The payload of a compressed batch, on its way from the socket to its targets.

use pageferry_iwarp::Violation;
use pageferry_iwarp::lane::{Batch, MIN_BATCH_LEN};
use pageferry_memory::Target;
use zstd::bulk::Decompressor;

use super::input::{Input, fill};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::Stream;

#[derive(Default)]
pub(super) struct Unpacker {
    /// The length of a zstd frame that has yet to arrive whole.
    awaited: Option<usize>,
    /// As long as the batch's runs say, which its parser has bounded. No frame can make it longer.
    plain: Vec<u8>,
    served: usize,
    context: Option<Decompressor<'static>>,
}

impl Unpacker {
    pub(super) fn expect(&mut self, batch: &Batch) {
        (self.awaited, self.served) = (batch.compressed_len, 0);
        self.plain.resize(batch.compressed_len.map_or(0, |_| batch.payload_len()), 0);
    }

    /// Fills the start of `targets` with the batch's next payload, whether it is compressed or not.
    pub(super) fn place<'a>(
        &mut self,
        stream: &Stream,
        input: &'a mut Input,
        mut targets: Vec<Target<'a>>,
    ) -> Outcome<Option<usize>> {
        if self.plain.is_empty() {
            return input.place(stream, targets, MIN_BATCH_LEN);
        }
        if let Some(len) = self.awaited {
            if !input.gather(stream, len, MIN_BATCH_LEN)? {
                return Ok(None);
            }
            self.unpack(&input.buffered()[..len])?;
            input.consume(len);
            self.awaited = None;
        }
        let placed = fill(&mut targets, &self.plain[self.served..])?;
        self.served += placed;
        Ok(Some(placed))
    }

    fn unpack(&mut self, packed: &[u8]) -> Outcome {
        let context = match &mut self.context {
            Some(context) => context,
            empty => empty.insert(Decompressor::new().map_err(Fault::local)?),
        };
        match context.decompress_to_buffer(packed, self.plain.as_mut_slice()) {
            Ok(len) if len == self.plain.len() => Ok(()),
            _ => Err(Violation::Malformed("a batch does not decompress to its length").into()),
        }
    }
}
