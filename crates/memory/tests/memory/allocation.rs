use std::process::Command;

use pageferry_memory::{
    Allocation, FileAccess, Layout, Memory, MemoryError, PageSize, Pages, spawn_quiet,
};

use crate::host::HugePages;
use crate::kernel::ALL;
use crate::mapped::{huge_memfd, in_fork, memfd, resident_pages};
use crate::{MIB, page};

#[test]
fn the_best_pages_are_huge_only_where_little_is_wasted() {
    let Some(_pages) = HugePages::get() else { return };
    let best = |len| Allocation::new(len, Pages::Best).unwrap().pages();
    assert_eq!(best(page()), Pages::Plain);
    assert_eq!(best(4 * MIB - 1), Pages::Huge2M);
    assert!(matches!(best(2 * MIB + 1), Pages::Transparent | Pages::Plain));
    let table = Memory::allocate(8 * MIB, Pages::Best).unwrap().table().clone();
    assert_eq!((table.page_size(), table.entries()), (PageSize::HUGE_2M, 4));
}

#[test]
fn an_allocation_knows_the_layout_that_the_kernel_reports() {
    let Some(_pages) = HugePages::get() else { return };
    for (len, pages) in [(5, Pages::Plain), (2 * MIB + 1, Pages::Best), (MIB, Pages::Huge2M)] {
        let memory = Memory::allocate(len, pages).unwrap();
        assert_eq!(memory.layout(), &Layout::of(memory.range().unwrap()).unwrap());
    }
}

#[test]
fn forced_pages_that_cannot_be_had_are_an_error_with_the_cure() {
    let error = Allocation::new(16 << 40, Pages::Huge2M).unwrap_err().to_string();
    assert!(error.contains("need 8388608 huge pages of 2 MiB"), "{error}");
    assert!(error.contains("hugepages-2048kB/nr_hugepages"), "{error}");
    for pages in [Pages::Best, Pages::Huge1G, Pages::Huge2M, Pages::Transparent, Pages::Plain] {
        assert!(Allocation::new(usize::MAX, pages).is_err());
        assert!(matches!(Allocation::new(0, pages), Err(MemoryError::Empty)));
        assert_eq!(pages.to_string().parse::<Pages>().unwrap(), pages);
    }
}

#[test]
fn the_environment_forces_a_kind() {
    const NAME: &str = "allocation::the_environment_forces_a_kind";
    if std::env::var_os("PAGEFERRY_PAGES").is_some() {
        let outcome = Allocation::new(8 * MIB, Pages::Best).map_err(|error| error.to_string());
        return println!("{:?}", outcome.map(|allocation| allocation.pages()));
    }
    for (value, expected) in [(" Plain\r", "Ok(Plain)"), ("3M", "PAGEFERRY_PAGES is set")] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "--nocapture", NAME]).env("PAGEFERRY_PAGES", value);
        let output = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(output.contains(expected), "{output}");
    }
}

#[test]
fn prefaulting_backs_every_page_and_changes_no_byte() {
    for kernel in ALL {
        let mut allocation = Allocation::new(32 * MIB, Pages::Plain).unwrap();
        allocation.as_mut_slice()[MIB..][..4].copy_from_slice(b"kept");
        assert_eq!(resident_pages(allocation.range()), 1);
        kernel.run(|| allocation.prefault()).unwrap();
        assert_eq!(resident_pages(allocation.range()), 32 * MIB / page());
        assert_eq!(&allocation.as_mut_slice()[MIB..][..5], b"kept\0");
    }
}

#[test]
fn memory_stays_mapped_for_its_slices_and_no_longer() {
    assert!(in_fork(|| {
        let whole = Memory::allocate(MIB, Pages::Plain).unwrap().into();
        let slice = Memory::slice(&whole, 5, 10).unwrap();
        let range = whole.range().unwrap();
        drop(whole);
        slice.write_at(0, b"still here").unwrap();
        drop(slice);
        Layout::of(range).is_err()
    }));
}

#[test]
fn a_file_maps_from_any_offset_but_not_past_its_end() {
    let Some(_pages) = HugePages::get() else { return };
    for file in [memfd(4 * MIB), huge_memfd(4 * MIB)] {
        let map = |offset, len, access| Memory::map_file(&file, offset, len, access);
        map((3 << 20) + 1, 3, FileAccess::Shared).unwrap().write_at(0, b"abc").unwrap();
        map(3 << 20, 5, FileAccess::Private).unwrap().write_at(0, b"mine!").unwrap();
        let (reader, mut seen) = (map(3 << 20, 5, FileAccess::ReadOnly).unwrap(), [9; 5]);
        reader.read_at(0, &mut seen).unwrap();
        assert_eq!(&seen, b"\0abc\0");
        let too_long = map(1, 4 * MIB, FileAccess::Shared);
        assert!(matches!(too_long, Err(MemoryError::FileTooShort { .. })));
    }
}

#[test]
fn a_quiet_thread_blocks_signals_and_its_parent_does_not() {
    let blocks_sigterm = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        u128::from_str_radix(mask, 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
    };
    let (answer, answered) = std::sync::mpsc::channel();
    spawn_quiet("quiet", move || answer.send(blocks_sigterm()).unwrap()).unwrap();
    assert!(answered.recv().unwrap());
    assert!(!blocks_sigterm());
}
