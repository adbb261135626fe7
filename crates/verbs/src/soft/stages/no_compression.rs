//! A build without zstd. Any peer may compress on a lane, so such a build takes no lanes.

use pageferry_iwarp::Violation;

use crate::soft::fault::Outcome;

#[derive(Default)]
pub(in crate::soft) struct Compressor {}

impl Compressor {
    /// Nothing gets shorter.
    pub(in crate::soft) fn compress(&mut self, _: i32, _: &[u8], _: &mut [u8]) -> Outcome<bool> {
        Ok(false)
    }
}

#[derive(Default)]
pub(super) struct Decompressor;

impl Decompressor {
    pub(super) fn decompress(&mut self, _: &[u8], _: &mut [u8]) -> Outcome {
        Err(Violation::Malformed("this build lacks the feature `compression`").into())
    }
}
