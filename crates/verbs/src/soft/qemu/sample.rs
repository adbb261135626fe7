//! Estimates how much a guest has changed since its pages were sent, from a sample of them.
//!
//! The device cannot see QEMU's dirty log. So it picks one page at random from each stride of
//! memory, keeps checksums of it as it was posted, and reads it again when asked.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use pageferry_iwarp::envelope::{BLOCK, PAGE};
use pageferry_memory::Memory;
use rustc_hash::FxBuildHasher;

use crate::soft::stages::Compressor;

/// The first so many bytes of changes are compressed, to judge the rest by. It bounds the memory
/// and the time of a scan.
const MAX_COMPRESSED_BYTES: usize = 128 << 10;
/// What a run's head comes to on the wire, once it is compressed.
const RUN_BYTES: usize = 8;

type Checksums = [u32; PAGE / BLOCK];

/// What a scan is asked for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    /// The size of the changes once they are compressed.
    pub compressed: bool,
    /// A count of the pages that have not been posted, each of which costs a system call.
    pub unsent: bool,
}

/// What a scan found.
#[derive(Clone, Copy, Default)]
pub(super) struct Changes {
    /// Sampled pages that have changed. Each stands for `stride_bytes` of dirty memory.
    pub pages: u32,
    pub stride_bytes: u64,
    /// What those pages would take on the wire as differences.
    pub wire_bytes: usize,
    /// Sampled pages that hold data and have not been posted yet.
    pub unsent_pages: u32,
}

/// How much of a guest of `total` bytes each sampled page stands for. A coarser sample holds rounds
/// back for longer. But a scan takes about 2 µs a page, and has to be short beside the migration.
pub(super) fn stride_bytes(total: u64) -> u64 {
    (total / 512).clamp(1 << 20, 4 << 20).max(total / 2048) / PAGE as u64 * PAGE as u64
}

pub(super) struct Sample {
    stride: u64,
    blocks: Vec<Block>,
    picker: RandomState,
    of_zeros: Checksums,
    compressor: Compressor,
    /// Of the page that was last sampled.
    wire_bytes_per_page: usize,
}

struct Block {
    /// At the destination.
    addresses: Range<u64>,
    /// Known from its first Write on.
    memory: Option<Memory>,
    /// For each stride, once its page has been posted.
    posted: Vec<Option<Checksums>>,
}

impl Sample {
    pub(super) fn new(blocks: impl Iterator<Item = Range<u64>>) -> Self {
        let mut blocks: Vec<_> = blocks.collect();
        blocks.sort_by_key(|block| block.start);
        // The list is the peer's. An address in two blocks could lead to the wrong memory here.
        if blocks.windows(2).any(|pair| pair[0].end > pair[1].start) {
            blocks.clear();
        }
        let total: u64 = blocks.iter().map(|block| block.end - block.start).sum();
        let stride = stride_bytes(total);
        let blocks = blocks.into_iter().map(|addresses| {
            let posted =
                (addresses.start..addresses.end).step_by(index(stride)).map(|_| None).collect();
            Block { addresses, memory: None, posted }
        });
        let (picker, compressor) = Default::default();
        Self {
            stride,
            blocks: blocks.collect(),
            picker,
            of_zeros: checksums(&[0; PAGE]),
            compressor,
            wire_bytes_per_page: PAGE,
        }
    }

    /// Takes note of `len` bytes that have been posted for `addr`. They are zeros unless there is
    /// a way to `open` their block, which gets their offset in it and its length. Returns about
    /// what they will take on the wire.
    pub(super) fn note(
        &mut self,
        addr: u64,
        len: usize,
        open: Option<impl FnOnce(usize, usize) -> Option<Memory>>,
        compresses: bool,
    ) -> usize {
        let Some(block) = self.blocks.iter_mut().find(|block| block.addresses.contains(&addr))
        else {
            return len;
        };
        let (start, is_zero) = (index(addr - block.addresses.start), open.is_none());
        if let (None, Some(open)) = (&block.memory, open) {
            block.memory = open(start, index(block.addresses.end - block.addresses.start));
        }
        let stride = index(self.stride);
        let strides = block.posted.iter_mut().enumerate().take((start + len).div_ceil(stride));
        for (number, posted) in strides.skip(start / stride) {
            let offset = pick(&self.picker, &block.addresses, number, stride);
            if (start..start + len).contains(&offset) {
                let page = block
                    .memory
                    .as_ref()
                    .filter(|_| !is_zero)
                    .and_then(|memory| read(memory, offset));
                let is_known = is_zero || block.memory.is_some();
                *posted = is_known.then(|| page.as_ref().map_or(self.of_zeros, checksums));
                let mut packed = Vec::new();
                self.wire_bytes_per_page = match page {
                    None if is_known => 0,
                    Some(page)
                        if compresses
                            && self.compressor.compress(1, &page, &mut packed).is_ok() =>
                    {
                        packed.len().min(PAGE)
                    }
                    _ => PAGE,
                };
            }
        }
        if is_zero { 0 } else { len.div_ceil(PAGE) * self.wire_bytes_per_page }
    }

    /// `None` if no guest memory can be read.
    pub(super) fn scan(&mut self, wanted: Wanted) -> Option<Changes> {
        self.blocks.iter().find(|block| block.memory.is_some())?;
        let (mut pages, mut unsent_pages, mut changed_bytes, mut changed) = (0, 0, 0, Vec::new());
        for Block { addresses, memory, posted } in &self.blocks {
            for (number, before) in posted.iter().enumerate() {
                let Some(memory) = memory else { continue };
                let offset = pick(&self.picker, addresses, number, index(self.stride));
                let Some(before) = before else {
                    let holds_data = || memory.is_zero(offset, PAGE).is_ok_and(|is_zero| !is_zero);
                    unsent_pages += u32::from(wanted.unsent && holds_data());
                    continue;
                };
                let page = read(memory, offset);
                let now = page.as_ref().map_or(self.of_zeros, checksums);
                if now == *before {
                    continue;
                }
                pages += 1;
                let blocks =
                    page.iter().flat_map(|page| page.chunks(BLOCK)).zip(now.iter().zip(before));
                for (bytes, _) in blocks.filter(|(_, (now, before))| now != before) {
                    changed_bytes += BLOCK;
                    if wanted.compressed && changed.len() < MAX_COMPRESSED_BYTES {
                        changed.extend(bytes);
                    }
                }
            }
        }
        let mut packed = Vec::new();
        if !changed.is_empty()
            && self.compressor.compress(1, &changed, &mut packed).unwrap_or(false)
        {
            changed_bytes = changed_bytes * packed.len() / changed.len();
        }
        Some(Changes {
            pages,
            unsent_pages,
            stride_bytes: self.stride,
            wire_bytes: changed_bytes + pages as usize * RUN_BYTES,
        })
    }
}

/// The offset in `block` of the page that stands for stride `number`. It may lie past the block's end.
fn pick(picker: &RandomState, block: &Range<u64>, number: usize, stride: usize) -> usize {
    number * stride + index(picker.hash_one((block.start, number))) % (stride / PAGE) * PAGE
}

/// `None` for a page of zeros, which may be absent and must stay so.
fn read(memory: &Memory, offset: usize) -> Option<[u8; PAGE]> {
    let mut page = [0; PAGE];
    (!memory.is_zero(offset, PAGE).ok()? && memory.read_at(offset, &mut page).is_ok())
        .then_some(page)
}

/// A guest that fools these misjudges only its own downtime, so they need no key.
#[allow(clippy::cast_possible_truncation, reason = "any 32 bits of a hash will do")]
fn checksums(page: &[u8; PAGE]) -> Checksums {
    std::array::from_fn(|block| FxBuildHasher.hash_one(&page[block * BLOCK..][..BLOCK]) as u32)
}

#[allow(clippy::cast_possible_truncation, reason = "only 64-bit hosts are supported")]
fn index(number: u64) -> usize {
    number as usize
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pageferry_memory::Pages;

    use super::*;

    #[test]
    fn a_scan_finds_the_changed_blocks_and_counts_unsent_data_only_if_asked() {
        const MIB: usize = 1 << 20;
        let memory = Arc::new(Memory::allocate(8 * MIB, Pages::Plain).unwrap());
        memory.write_at(0, &vec![1; 7 * MIB]).unwrap();
        let mut sample = Sample::new(std::iter::once(0..8 << 20));
        sample.note(0, 4 * MIB, Some(|_, _| Some(Memory::renewed(&memory))), false);
        (0..3 * MIB).step_by(PAGE).for_each(|page| memory.write_at(page, &[2]).unwrap());
        let found = [false, true].map(|unsent| {
            let changes = sample.scan(Wanted { compressed: false, unsent }).unwrap();
            (changes.pages, changes.wire_bytes, changes.unsent_pages)
        });
        assert_eq!(found, [(3, 792, 0), (3, 792, 3)]);
    }

    #[test]
    fn a_scan_reads_few_pages_whatever_the_size() {
        let pages = |mib: u64| (mib << 20) / stride_bytes(mib << 20);
        assert_eq!([64, 1024, 4096, 1 << 20].map(pages), [64, 512, 1024, 2048]);
    }
}
