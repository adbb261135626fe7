//! zstd, with contexts that are made when first needed, as most lanes never compress.

use pageferry_iwarp::Violation;
use zstd::bulk;

use crate::soft::fault::{Fault, Outcome};

#[derive(Default)]
pub(in crate::soft) struct Compressor(Option<bulk::Compressor<'static>>);

impl Compressor {
    /// Returns whether `packed` is enough shorter than `plain` to be worth unpacking.
    pub(in crate::soft) fn compress(
        &mut self,
        level: i32,
        plain: &[u8],
        packed: &mut Vec<u8>,
    ) -> Outcome<bool> {
        let context = match &mut self.0 {
            Some(context) => context,
            empty => empty.insert(bulk::Compressor::new(level).map_err(Fault::local)?),
        };
        context.set_compression_level(level).map_err(Fault::local)?;
        packed.clear();
        packed.reserve(zstd::zstd_safe::compress_bound(plain.len()));
        let len = context.compress_to_buffer(plain, packed).map_err(Fault::local)?;
        Ok(len < plain.len() - plain.len() / 64)
    }
}

#[derive(Default)]
pub(super) struct Decompressor(Option<bulk::Decompressor<'static>>);

impl Decompressor {
    /// Fills exactly `plain`, so no frame can take more memory than its parser has allowed.
    pub(super) fn decompress(&mut self, packed: &[u8], plain: &mut [u8]) -> Outcome {
        let context = match &mut self.0 {
            Some(context) => context,
            empty => empty.insert(bulk::Decompressor::new().map_err(Fault::local)?),
        };
        match context.decompress_to_buffer(packed, plain) {
            Ok(len) if len == plain.len() => Ok(()),
            _ => Err(Violation::Malformed("a batch does not decompress to its length").into()),
        }
    }
}
