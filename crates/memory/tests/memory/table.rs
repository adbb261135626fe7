use pageferry_memory::{HostAddr, HostRange, PageSize, ScatterError, TranslationTable};
use proptest::prelude::*;

use crate::{MIB, page, seeded};

fn range(start: usize, len: usize) -> HostRange {
    HostRange::new(HostAddr(start), len).unwrap()
}

#[test]
fn a_gibibyte_of_huge_pages_takes_512_entries_in_one_run() {
    let table = TranslationTable::contiguous(range(1 << 30, 1 << 30), PageSize::HUGE_2M);
    assert_eq!((table.entries(), table.runs().len()), (512, 1));
    let shifted = TranslationTable::contiguous(range(MIB, 1 << 30), PageSize::HUGE_2M);
    assert_eq!(shifted.entries(), 513);
}

#[test]
fn an_access_out_of_bounds_resolves_to_nothing() {
    let table = TranslationTable::contiguous(range(MIB, 100), PageSize::base());
    assert_eq!(table.resolve(100, 0).unwrap().count(), 0);
    for (offset, len) in [(100, 1), (101, 0), (0, 101), (1, usize::MAX), (usize::MAX, 2)] {
        assert!(table.resolve(offset, len).is_none(), "{offset} + {len}");
    }
}

#[test]
fn an_element_that_continues_the_last_shares_its_page() {
    let list = [range(page(), page() / 2), range(page() * 3 / 2, page())];
    let table = TranslationTable::scatter(&list, PageSize::base(), 0).unwrap();
    assert_eq!((table.entries(), table.len()), (2, page() * 3 / 2));
}

#[test]
fn a_bad_scatter_list_is_refused_with_its_cause() {
    let refusal = |list: &[HostRange], first_offset| {
        TranslationTable::scatter(list, PageSize::HUGE_2M, first_offset).unwrap_err()
    };
    let good = range(2 * MIB, 2 * MIB);
    assert_eq!(refusal(&[], 0), ScatterError::NoElements);
    assert_eq!(refusal(&[good, range(8 * MIB, 0)], 0), ScatterError::EmptyElement { index: 1 });
    assert!(matches!(refusal(&[good], 2 * MIB), ScatterError::FirstOffset { .. }));
    assert!(matches!(
        refusal(&[good, range(8 * MIB + 1, 1)], 0),
        ScatterError::Gap { index: 1, .. }
    ));
    assert!(matches!(refusal(&[range(0, 1), good], 0), ScatterError::Gap { index: 1, .. }));
    assert_eq!(refusal(&[range(0, 1 << 63); 2], 0), ScatterError::TooLong);
    let misaligned = refusal(&[good, range(9 * MIB, MIB)], 0).to_string();
    assert!(misaligned.contains("2 MiB boundary; use pages of 1 MiB or less"), "{misaligned}");
}

#[test]
fn page_sizes_are_powers_of_two_from_the_base_page() {
    for bytes in [0, page() / 2, 3 * page()] {
        assert_eq!(PageSize::new(bytes), None);
    }
    assert_eq!(PageSize::new(1 << 34).unwrap().to_string(), "16 GiB");
    assert_eq!(HostRange::new(HostAddr(usize::MAX), 1), None);
    assert_eq!(range(usize::MAX - 1, 1).align_outward(PageSize::base()), None);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn runs_resolve_like_a_table_with_one_entry_for_each_page(
        order in 0..20_u32,
        buffers in prop::collection::vec((0..12_usize, 1..4_usize), 1..8),
        (first_offset, offset, len) in any::<(usize, usize, usize)>(),
    ) {
        let size = page() << order;
        let list: Vec<_> = buffers.iter().map(|&(at, n)| range(at * size, n * size)).collect();
        let first_offset = first_offset % list[0].len();
        let table = TranslationTable::scatter(&list, PageSize::new(size).unwrap(), first_offset)?;
        let entries: Vec<_> = buffers.iter().flat_map(|&(at, n)| at..at + n).collect();
        let address = |at| entries[(first_offset + at) / size] * size + (first_offset + at) % size;
        prop_assert_eq!(table.entries(), entries.len() - first_offset / size);
        prop_assert_eq!(table.len(), entries.len() * size - first_offset);

        let mut at = offset % table.len();
        let len = len % (table.len() - at + 1);
        let end = at + len;
        for piece in table.resolve(at, len).unwrap() {
            prop_assert_eq!(piece.start().0, address(at));
            at += piece.len();
            prop_assert_eq!(piece.end().0 - 1, address(at - 1));
        }
        prop_assert_eq!(at, end);
    }
}
