//! The pages that are still to be sent.

use std::ops::Range;

use pageferry_verbs::memory::PageSize;
use vm_memory::GuestAddress;

use crate::GuestRange;

const WORD: usize = u64::BITS as usize;

/// A set of the guest's base pages, which a [`DirtyTracker`](crate::DirtyTracker) adds to by
/// address. A range or a whole page outside the guest's [`Ram`](crate::Ram) makes the migration fail: the
/// guest has memory that would be left behind.
#[derive(Debug)]
pub struct DirtyPages {
    page: usize,
    regions: Vec<(GuestRange, Vec<u64>)>,
    /// The start of the first range that reached outside the regions.
    pub(crate) stray: Option<GuestAddress>,
}

impl DirtyPages {
    /// No pages of a guest with this `layout`.
    pub fn new(layout: &[GuestRange]) -> Self {
        let page = PageSize::base().bytes();
        let bits = |region: &GuestRange| (*region, vec![0; region.len.div_ceil(page * WORD)]);
        Self { page, regions: layout.iter().map(bits).collect(), stray: None }
    }

    /// Adds every page that holds a byte of `range`.
    pub fn mark(&mut self, range: GuestRange) {
        self.mark_pages_of(self.page, range);
    }

    /// Less than one page of `page_len` may be outside, since a region may end within a page.
    fn mark_pages_of(&mut self, page_len: usize, range: GuestRange) {
        let mut outside = range.len;
        for (region, words) in &mut self.regions {
            if let Some(Range { start, end }) = region.offsets_of(range) {
                outside = outside.saturating_sub(end - start);
                for (index, mask) in masks(start / self.page..end.div_ceil(self.page)) {
                    words[index] |= mask;
                }
            }
        }
        if outside >= page_len.min(range.len).max(1) {
            self.stray.get_or_insert(range.start);
        }
    }

    /// Adds a bitmap in which bit `n % 64` of word `n / 64` stands for the `n`th `page_len` bytes
    /// from `start`.
    pub fn merge(&mut self, start: GuestAddress, page_len: usize, bitmap: &[u64]) {
        for run in runs(bitmap) {
            let offset = (run.start as u64).saturating_mul(page_len as u64);
            let start = GuestAddress(start.0.saturating_add(offset));
            self.mark_pages_of(
                page_len,
                GuestRange { start, len: run.len().saturating_mul(page_len) },
            );
        }
    }

    /// The runs of pages, as the index of a region and offsets in it.
    pub fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.regions.iter().enumerate().flat_map(move |(index, (region, words))| {
            runs(words)
                .map(move |run| (index, run.start * self.page..region.len.min(run.end * self.page)))
        })
    }

    /// The bytes in all runs.
    pub fn bytes(&self) -> u64 {
        self.runs().map(|(_, run)| run.len() as u64).sum()
    }

    /// Removes the pages that lie wholly inside `offsets` of region `index`.
    pub(crate) fn remove(&mut self, index: usize, offsets: Range<usize>) {
        let (region, words) = &mut self.regions[index];
        let end = if offsets.end == region.len { offsets.end + self.page - 1 } else { offsets.end };
        for (index, mask) in masks(offsets.start.div_ceil(self.page)..end / self.page) {
            words[index] &= !mask;
        }
    }

    /// Keeps only the pages that are also in `other`, which has the same layout, and takes those
    /// out of `other`.
    pub(crate) fn claim_from(&mut self, other: &mut Self) {
        for ((_, own), (_, others)) in self.regions.iter_mut().zip(&mut other.regions) {
            for (own, other) in own.iter_mut().zip(others) {
                *own &= *other;
                *other &= !*own;
            }
        }
    }

    pub(crate) fn clear(&mut self) {
        self.regions.iter_mut().for_each(|(_, words)| words.fill(0));
    }
}

/// Each word that holds some of `bits`, with their mask.
fn masks(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let words = if bits.is_empty() { 0..0 } else { bits.start / WORD..bits.end.div_ceil(WORD) };
    words.map(move |index| {
        let below = bits.start.saturating_sub(index * WORD);
        let above = ((index + 1) * WORD).saturating_sub(bits.end);
        (index, (u64::MAX << below) & (u64::MAX >> above))
    })
}

/// The maximal runs of set bits.
fn runs(words: &[u64]) -> impl Iterator<Item = Range<usize>> {
    // The first bit from `from` on that differs from those of `skipped`.
    let next = move |from: usize, skipped: u64| {
        let first = (words.get(from / WORD)? ^ skipped) >> (from % WORD);
        if first != 0 {
            return Some(from + first.trailing_zeros() as usize);
        }
        let after = from / WORD + 1;
        let index = after + words[after..].iter().position(|&word| word != skipped)?;
        Some(index * WORD + (words[index] ^ skipped).trailing_zeros() as usize)
    };
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = next(end, 0)?;
        end = next(start, u64::MAX).unwrap_or(words.len() * WORD);
        Some(start..end)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn range(start: usize, len: usize) -> GuestRange {
        GuestRange { start: GuestAddress(start as u64), len }
    }

    #[test]
    fn a_bitmap_of_other_pages_is_placed_by_address() {
        let page = PageSize::base().bytes();
        let mut dirty = DirtyPages::new(&[range(0, 4 * page), range(130 * page, 3 * page + 1)]);
        dirty.merge(GuestAddress(2 * page as u64), 2 * page, &[0b11, 0b10]);
        let runs: Vec<_> = dirty.runs().collect();
        assert_eq!(runs, [(0, 2 * page..4 * page), (1, 2 * page..3 * page + 1)]);
        assert_eq!(dirty.bytes(), 3 * page as u64 + 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        /// In half pages, so that partial ones occur.
        #[test]
        fn it_agrees_with_a_list_of_flags(
            steps in prop::collection::vec((any::<bool>(), 0..512_usize, 1..300_usize), 0..12),
        ) {
            let half = PageSize::base().bytes() / 2;
            let (mut dirty, mut flags) = (DirtyPages::new(&[range(0, 512 * half)]), [false; 256]);
            for (marks, start, len) in steps {
                let end = (start + len).min(512);
                if marks {
                    dirty.mark(range(start * half, len * half));
                    flags[start / 2..end.div_ceil(2)].fill(true);
                } else {
                    dirty.remove(0, start * half..end * half);
                    (start.div_ceil(2)..end / 2).for_each(|page| flags[page] = false);
                }
            }
            let pages = dirty.runs().flat_map(|(_, run)| run.start / half / 2..run.end / half / 2);
            prop_assert!(pages.eq((0..256).filter(|&page| flags[page])));
            prop_assert_eq!(dirty.runs().count(), flags.split(|set| !set).filter(|run| !run.is_empty()).count());
        }
    }
}
