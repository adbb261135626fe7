//! A wrong "zero" corrupts a guest, so each way for an absent page to hold data is tried here.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use linux_raw_sys::general::{UFFD_API, UFFDIO_REGISTER_MODE_MISSING};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER};
use pageferry_memory::{FileAccess, HostRange, MappingUsage, Memory, Pages, Process};
use proptest::prelude::*;
use rustix::fs::{FlockOperation, fadvise, fcntl_lock};
use rustix::mm::{Advice, MapFlags};

use crate::access::contents;
use crate::host::{HugePages, Swap};
use crate::kernel::{ALL, WITH_PROC};
use crate::mapped::{
    Arena, READ_WRITE, advise, disk_file, huge_memfd, in_fork, memfd, resident_pages,
};
use crate::{MIB, need, page, seeded};

/// Large enough for absent pages to be looked into.
const SIZE: usize = 8 * MIB;

/// Where a byte is set: first, last and inner bytes of pages, on both sides of a window's edge.
fn marks() -> [usize; 5] {
    [page(), 3 * page() - 1, 2 * MIB - 1, 2 * MIB + 64, 5 * MIB + page() / 2]
}

fn mark(memory: &Memory) {
    marks().into_iter().for_each(|at| memory.write_at(at, &[1]).unwrap());
}

fn marked(file: File) -> File {
    file.set_len(SIZE as u64).unwrap();
    marks().into_iter().for_each(|at| file.write_all_at(&[1], at as u64).unwrap());
    file
}

fn zero_runs(memory: &Memory) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    memory.zero_runs(0, memory.len(), &mut runs);
    runs
}

fn assert_finds_marks(memory: &Memory) {
    let expected = [
        0..page(),
        3 * page()..2 * MIB - page(),
        2 * MIB + page()..5 * MIB,
        5 * MIB + page()..SIZE,
    ];
    assert_eq!(zero_runs(memory), expected);
}

fn assert_clears(memory: &Memory) {
    memory.clear(0, SIZE).unwrap();
    assert!(contents(memory) == vec![0; SIZE]);
}

/// Looking at pages brings them back, so each check gets fresh memory.
fn assert_handles_marks(make: impl Fn() -> Memory) {
    assert_finds_marks(&make());
    assert!(!make().is_zero(4 * MIB, 2 * MIB).unwrap());
    assert_clears(&make());
}

fn map(file: &File, access: FileAccess) -> Memory {
    Memory::map_file(file, 0, SIZE, access).unwrap()
}

fn shared_anonymous() -> Memory {
    let arena = Arena::new(SIZE);
    arena.remap(0, SIZE, READ_WRITE, MapFlags::SHARED);
    arena.memory()
}

/// The length of the run of absent pages at `offset`.
fn absent_len(memory: &Memory, offset: usize) -> usize {
    memory.absent_runs(offset..memory.len()).next().map_or(0, |run| run.len())
}

#[test]
fn filled_memory_of_every_kind_is_scanned_and_cleared() {
    let Some(_pages) = HugePages::get() else { return };
    let kinds: [fn() -> Memory; 5] = [
        || Memory::allocate(SIZE, Pages::Plain).unwrap(),
        || Memory::allocate(SIZE, Pages::Huge2M).unwrap(),
        || map(&memfd(SIZE), FileAccess::Shared),
        || map(&huge_memfd(SIZE), FileAccess::Shared),
        shared_anonymous,
    ];
    for (kernel, kind) in ALL.into_iter().flat_map(|kernel| kinds.map(|kind| (kernel, kind))) {
        kernel.run(|| {
            let memory = kind();
            mark(&memory);
            assert_finds_marks(&memory);
            assert_clears(&memory);
        });
    }
}

#[test]
fn data_that_this_mapping_never_touched_is_not_zero() {
    let Some(_pages) = HugePages::get() else { return };
    for access in [FileAccess::Shared, FileAccess::Private] {
        assert_handles_marks(|| map(&marked(memfd(0)), access));
        assert_handles_marks(|| {
            let file = huge_memfd(SIZE);
            mark(&map(&file, FileAccess::Shared));
            map(&file, access)
        });
        assert_handles_marks(|| {
            let file = marked(disk_file());
            file.sync_all().unwrap();
            fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
            map(&file, access)
        });
    }
}

#[test]
fn a_hole_that_somebody_else_fills_is_no_longer_zero() {
    let file = memfd(SIZE);
    let memory = map(&file, FileAccess::Shared);
    assert!(memory.is_zero(0, SIZE).unwrap());
    marked(file);
    assert_finds_marks(&memory);
}

#[test]
fn swapped_pages_are_not_zero() {
    let Some(_swap) = Swap::get() else { return };
    // A new page waits in a list of its processor, and only from there can it be paged out.
    let mut here = rustix::thread::CpuSet::new();
    here.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &here).unwrap();
    let swap_out = |memory: Memory| {
        mark(&memory);
        let range = memory.range().unwrap();
        let is_swapped =
            |usage: &MappingUsage| usage.mapping.range.overlaps(range) && usage.swapped_bytes > 0;
        // A page stays while another test's fork shares it, and is cached until it is written out.
        let swapped = (0..500).any(|_| {
            advise(range, Advice::LinuxPageOut);
            std::thread::sleep(std::time::Duration::from_millis(20));
            Process::Current.mappings().unwrap().iter().any(is_swapped)
        });
        need("pages to be swapped out", swapped.then_some(()).ok_or("they stayed"));
        memory
    };
    assert_handles_marks(|| swap_out(Memory::allocate(SIZE, Pages::Plain).unwrap()));
    assert_handles_marks(|| swap_out(map(&memfd(SIZE), FileAccess::Shared)));
}

/// Serves the missing pages of `range` under userfaultfd, with the marks, until all have come.
fn serve_marks(range: HostRange) -> std::io::Result<()> {
    // SAFETY: the call takes no pointer, and its result is a descriptor that nobody else owns.
    let mut faults = unsafe {
        match libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC).try_into().unwrap() {
            -1 => return Err(std::io::Error::last_os_error()),
            fd => File::from_raw_fd(fd),
        }
    };
    let fd = faults.as_raw_fd();
    // SAFETY: each request below gets as many words as it takes.
    let request = move |code: u32, words: &mut [usize]| unsafe {
        libc::ioctl(fd, code.into(), words.as_mut_ptr())
    };
    assert_eq!(request(UFFDIO_API, &mut [UFFD_API as usize, 0, 0]), 0);
    assert_eq!(
        request(
            UFFDIO_REGISTER,
            &mut [range.start().0, range.len(), UFFDIO_REGISTER_MODE_MISSING as usize, 0]
        ),
        0
    );
    std::thread::spawn(move || {
        let mut bytes = vec![0_u8; SIZE];
        marks().into_iter().for_each(|at| bytes[at] = 1);
        faults.read_exact(&mut [0; 32]).unwrap();
        request(
            UFFDIO_COPY,
            &mut [range.start().0, bytes.as_ptr().expose_provenance(), SIZE, 0, 0],
        );
    });
    Ok(())
}

#[test]
fn pages_missing_under_userfaultfd_are_not_zero() {
    let kinds: [fn() -> Memory; 2] =
        [|| Arena::new(SIZE).memory(), || map(&memfd(SIZE), FileAccess::Shared)];
    for (kind, check) in
        kinds.into_iter().flat_map(|k| [(k, assert_finds_marks as fn(&Memory)), (k, assert_clears)])
    {
        let memory = kind();
        let Some(()) = need("userfaultfd", serve_marks(memory.range().unwrap())) else { return };
        check(&memory);
        assert_eq!(resident_pages(memory.range().unwrap()), SIZE / page());
    }
}

#[test]
fn renewed_memory_notices_a_userfaultfd_that_came_after_the_first_proof() {
    let memory = Arc::new(Arena::new(SIZE).memory());
    assert_eq!(absent_len(&memory, 0), SIZE);
    let Some(()) = need("userfaultfd", serve_marks(memory.range().unwrap())) else { return };
    assert_finds_marks(&Memory::renewed(&memory));
}

#[test]
fn a_forked_child_asks_about_its_own_pages() {
    let memory = Memory::allocate(SIZE, Pages::Plain).unwrap();
    assert_eq!(absent_len(&memory, 0), SIZE);
    assert!(in_fork(|| {
        mark(&memory);
        assert_finds_marks(&memory);
        resident_pages(memory.range().unwrap()) == marks().len()
    }));
}

#[test]
fn absent_pages_that_are_known_to_be_zero_stay_absent() {
    for kernel in WITH_PROC {
        kernel.run(|| {
            let mut file = memfd(SIZE + MIB);
            let shared = Memory::map_file(&file, 1 << 20, SIZE, FileAccess::Shared).unwrap();
            advise(shared.range().unwrap(), Advice::LinuxNoHugepage);
            for memory in [Memory::allocate(SIZE, Pages::Plain).unwrap(), shared].map(Arc::new) {
                mark(&memory);
                assert_eq!(absent_len(&memory, 0), page());
                assert_finds_marks(&memory);
                assert!(Memory::slice(&memory, 3 * MIB + 1, MIB).unwrap().is_zero(0, MIB).unwrap());
                memory.clear(7, SIZE - 9).unwrap();
                assert!(memory.is_zero(0, SIZE).unwrap());
                assert_eq!(resident_pages(memory.range().unwrap()), marks().len());
            }
            assert_eq!(
                file.stream_position().unwrap(),
                0,
                "the program's descriptor is left alone"
            );
        });
    }
}

#[test]
fn clearing_does_not_write_to_pages_that_are_zero() {
    let file = disk_file();
    file.set_len(SIZE as u64).unwrap();
    map(&file, FileAccess::Shared).clear(0, SIZE).unwrap();
    file.sync_all().unwrap();
    assert!(file.metadata().unwrap().blocks() < 64);
}

#[test]
fn looking_for_holes_keeps_the_programs_locks() {
    let file = memfd(SIZE);
    fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();
    assert_eq!(absent_len(&map(&file, FileAccess::Shared), 0), SIZE);
    assert!(in_fork(|| fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_err()));
}

#[test]
fn one_set_bit_anywhere_in_a_page_is_found() {
    let memory = Memory::allocate(page(), Pages::Plain).unwrap();
    for at in 0..page() {
        memory.write_at(at, &[1 << (at % 8)]).unwrap();
        assert!(zero_runs(&memory).is_empty(), "byte {at}");
        assert!(memory.is_zero(0, at).unwrap() && !memory.is_zero(0, at + 1).unwrap());
        memory.clear(at, 1).unwrap();
    }
    assert_eq!(zero_runs(&memory).len(), 1);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn runs_are_exactly_the_zero_pages_across_mappings(
        set in prop::collection::vec((0..SIZE, 0..80_usize), 0..12),
        (one, other) in (0..=SIZE, 0..=SIZE),
    ) {
        let arena = Arena::new(SIZE);
        arena.map_file(3 * MIB, 2 * MIB, &memfd(SIZE), MIB);
        let memory = arena.memory();
        let mut zero = vec![true; SIZE / page()];
        for at in set.into_iter().flat_map(|(at, n)| (at..SIZE).step_by(page() + 1).take(n)) {
            memory.write_at(at, &[1])?;
            zero[at / page()] = false;
        }
        let (start, end) = (one.min(other), one.max(other));
        let mut runs = Vec::new();
        memory.zero_runs(start, end - start, &mut runs);
        prop_assert!(runs.windows(2).all(|pair| pair[0].end < pair[1].start));
        let found = runs.into_iter().flat_map(|run| run.step_by(page()));
        let expected = (start.div_ceil(page())..end / page()).filter(|&index| zero[index]);
        prop_assert!(found.eq(expected.map(|index| index * page())));
    }
}

#[test]
fn a_gap_is_measured_up_to_the_next_data() {
    for kernel in WITH_PROC {
        kernel.run(|| {
            let file = memfd(SIZE);
            let shared = map(&file, FileAccess::Shared);
            advise(shared.range().unwrap(), Advice::LinuxNoHugepage);
            for memory in [Memory::allocate(SIZE, Pages::Plain).unwrap(), shared] {
                memory.write_at(7 * MIB + 5, &[1]).unwrap();
                let after = 7 * MIB + page();
                let lens = [0, 1, 7 * MIB, after, SIZE, SIZE + 1].map(|at| absent_len(&memory, at));
                assert_eq!(lens, [7 * MIB, 0, 0, SIZE - after, 0, 0]);
                assert_eq!(resident_pages(memory.range().unwrap()), 1);
            }
        });
    }
}
