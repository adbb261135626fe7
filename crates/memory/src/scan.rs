//! The zero scan: volatile vector loads from memory that may be changing.
#![allow(unsafe_code)]

const LINE: usize = 64;
/// Bytes read between two tests. Every page is a multiple of it.
const BLOCK: usize = 4 * LINE;
/// The most pages that [`zero_pages`] takes: one for each bit of its result.
pub(crate) const BATCH_ORDER: u32 = u64::BITS.ilog2();

#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Vector = u64;

/// Whether `BYTES` bytes are zero, loaded as `V`, which is a vector or an integer of whole words.
///
/// # Safety
/// The bytes are readable and aligned for `V`.
#[inline(always)]
unsafe fn is_blank<V: Copy, const BYTES: usize>(start: *const u8) -> bool {
    let words = size_of::<V>() / size_of::<u64>();
    let mut seen = [0_u64; LINE / size_of::<u64>()];
    for index in 0..BYTES / size_of::<V>() {
        // SAFETY: the load is within the caller's bytes, and a `V` is `words` aligned words.
        unsafe {
            let vector = start.cast::<V>().add(index).read_volatile();
            for (word, seen) in seen.iter_mut().enumerate().take(words) {
                *seen |= (&raw const vector).cast::<u64>().add(word).read();
            }
        }
    }
    seen.iter().fold(0, |all, word| all | word) == 0
}

/// Bit n of the result says that page n of `count` is zero.
///
/// # Safety
/// `start` is page-aligned, and the pages are readable.
pub(crate) unsafe fn zero_pages(start: *const u8, page: usize, count: usize) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide(start: *const u8, page: usize, count: usize) -> u64 {
            // SAFETY: the caller's promise is passed on.
            unsafe { zero_pages_with::<std::arch::x86_64::__m256i>(start, page, count) }
        }
        // SAFETY: the processor has AVX2, and the caller's promise is passed on.
        return unsafe { wide(start, page, count) };
    }
    // SAFETY: the caller's promise is passed on.
    unsafe { zero_pages_with::<Vector>(start, page, count) }
}

#[inline(always)]
unsafe fn zero_pages_with<V: Copy>(start: *const u8, page: usize, count: usize) -> u64 {
    assert!(count <= 1 << BATCH_ORDER);
    let page_at = |index: u32| start.wrapping_add(index as usize * page);

    // Most pages show data in their first line. Without a branch, these cache misses overlap.
    let mut zero = 0;
    for index in 0..count {
        // SAFETY: the line starts one of the caller's pages.
        zero |= u64::from(unsafe { is_blank::<V, LINE>(start.add(index * page)) }) << index;
    }

    let mut candidates = zero;
    while candidates != 0 {
        let index = candidates.trailing_zeros();
        candidates &= candidates - 1;
        let mut at = 0;
        while at < page {
            // SAFETY: the block is aligned and inside one of the caller's pages.
            if !unsafe { is_blank::<V, BLOCK>(page_at(index).add(at)) } {
                zero &= !(1 << index);
                break;
            }
            at += BLOCK;
        }
    }
    zero
}

/// Whether `len` bytes at any alignment are zero.
///
/// # Safety
/// The bytes are readable.
pub(crate) unsafe fn is_zero(start: *const u8, len: usize) -> bool {
    let mut at = 0;
    while at < len {
        // SAFETY: a line is read only if it is aligned and ends within the caller's bytes.
        let (blank, step) = unsafe {
            let here = start.add(at);
            if here.addr() % LINE == 0 && len - at >= LINE {
                (is_blank::<Vector, LINE>(here), LINE)
            } else {
                (here.read_volatile() == 0, 1)
            }
        };
        if !blank {
            return false;
        }
        at += step;
    }
    true
}
