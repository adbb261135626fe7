use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use pageferry_memory::{
    Backing, FileId, HostAddr, HostRange, Layout, Memlock, Memory, MemoryError, PageSize, Pages,
    Process, TranslationTable, find_unmapped, parse_smaps,
};
use proptest::prelude::*;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::host::HugePages;
use crate::kernel::{ALL, Kernel, WITH_PROC};
use crate::mapped::{
    Arena, HUGE, READ_WRITE, advise, collapse, huge_memfd, in_fork, memfd, pointer,
};
use crate::{MIB, need, page, seeded};

#[test]
fn every_way_of_asking_describes_mixed_memory_alike() {
    let Some(_pages) = HugePages::get() else { return };
    let (arena, file) = (Arena::new(10 * MIB), memfd(4 * MIB));
    arena.remap(2 * MIB, 2 * MIB, READ_WRITE, MapFlags::PRIVATE | HUGE);
    arena.map_file(4 * MIB, 2 * MIB, &huge_memfd(2 * MIB), 0);
    arena.remap(6 * MIB, 2 * MIB, ProtFlags::READ, MapFlags::PRIVATE);
    arena.map_file(8 * MIB, 2 * MIB, &file, 2 * MIB);
    let range = arena.part(5, 10 * MIB - 12);

    let layout = Layout::of(range).unwrap();
    let facts: Vec<_> = (layout.mappings().iter())
        .map(|m| (m.range.len(), m.page_size, m.hugetlb, m.writable, m.shared))
        .collect();
    let (base, huge) = (PageSize::base(), PageSize::HUGE_2M);
    let expected = [
        (2 * MIB - 5, base, false, true, false),
        (2 * MIB, huge, true, true, false),
        (2 * MIB, huge, true, true, true),
        (2 * MIB, base, false, false, false),
        (2 * MIB - 7, base, false, true, true),
    ];
    assert_eq!(facts, expected);
    assert_eq!(layout.mappings()[0].backing, Backing::Anonymous);
    let status = file.metadata().unwrap();
    let id = FileId { device: status.dev(), inode: status.ino() };
    assert_eq!(layout.mappings()[4].file(), Some((id, 2 << 20)));
    assert_eq!(layout.page_size(), PageSize::base());

    for kernel in WITH_PROC {
        assert_eq!(kernel.run(|| Layout::of(range)).unwrap(), layout);
    }
}

#[test]
fn a_chunk_in_the_middle_of_a_huge_page_keeps_its_bounds_and_takes_one_entry() {
    let Some(_pages) = HugePages::get() else { return };
    let memory = Memory::allocate(4 * MIB, Pages::Huge2M).unwrap();
    let chunk = HostRange::new(HostAddr(memory.start().0 + MIB / 2), MIB).unwrap();
    for kernel in WITH_PROC {
        let layout = kernel.run(|| Layout::of(chunk)).unwrap();
        assert!(layout.is_hugetlb());
        assert_eq!(layout.mappings()[0].range, chunk);
        assert_eq!(layout.mappings()[0].file().unwrap().1, 512 << 10);
        assert_eq!(TranslationTable::contiguous(chunk, layout.page_size()).entries(), 1);
    }
}

#[test]
fn a_hole_is_an_error_that_names_it() {
    for kernel in ALL {
        // In a child, no other thread can map something into the hole.
        let is_named = || {
            let arena = Arena::new(8 * page());
            // The first call maps a page for itself, which must not be the hole either.
            Layout::of(arena.range).unwrap();
            let gap = arena.part(3 * page(), page());
            // SAFETY: the page is ours and unused.
            unsafe { mm::munmap(pointer(gap), gap.len()) }.unwrap();
            let error = Layout::of(arena.part(9, 7 * page())).unwrap_err();
            let beyond = HostRange::between(HostAddr(usize::MAX - 9), HostAddr(usize::MAX));
            matches!(error, MemoryError::NotMapped { hole, .. } if hole == gap.start())
                && Layout::of(beyond).is_err()
                && Layout::of(HostRange::between(HostAddr(0), HostAddr(usize::MAX))).is_err()
        };
        assert!(kernel.run(|| in_fork(is_named)), "{kernel:?}");
    }
}

#[test]
fn a_layout_is_never_stale_not_even_after_a_fork() {
    for kernel in WITH_PROC {
        kernel.run(|| {
            let arena = Arena::new(page());
            let is_writable = || Layout::of(arena.range).unwrap().is_writable();
            let turns_read_only = || {
                arena.remap(0, page(), ProtFlags::READ, MapFlags::PRIVATE);
                !is_writable()
            };
            assert!(is_writable());
            assert!(in_fork(turns_read_only));
            assert!(is_writable());
            assert!(turns_read_only());
        });
    }
}

#[test]
fn without_proc_the_kernel_refuses_what_the_layout_cannot() {
    let arena = Arena::new(3 * page());
    arena.remap(page(), page(), ProtFlags::READ, MapFlags::PRIVATE);
    arena.remap(2 * page(), page(), ProtFlags::empty(), MapFlags::PRIVATE);
    let memory = Kernel::NoProc.run(|| arena.memory());
    assert!(!memory.layout().is_known());
    memory.write_at(0, b"fine").unwrap();
    assert!(memory.write_at(page(), b"no").is_err());
    assert!(memory.publish_after_receive(page() + 1, b"no").is_err());
    assert!(memory.read_at(2 * page(), &mut [0]).is_err());
}

#[test]
fn transparent_huge_pages_are_found_where_they_are() {
    let size = pageferry_memory::transparent_page_size().ok_or("the kernel has none");
    let Some(huge) = need("transparent huge pages", size).map(PageSize::bytes) else { return };
    let memory = Memory::allocate(4 * huge, Pages::Transparent);
    let Some(memory) = need("transparent huge pages", memory) else { return };
    let range = memory.range().unwrap();
    let size =
        |kernel: Kernel, range| kernel.run(|| Layout::of(range).unwrap().page_size_now().bytes());
    assert_eq!(size(Kernel::Running, range), page());
    // While memory is fragmented the kernel gives base pages, and compacts in the background.
    let all_huge = (0..100).any(|attempt| {
        std::thread::sleep(Duration::from_millis(attempt * 4));
        advise(range, Advice::LinuxDontNeed);
        memory.prefault().unwrap();
        collapse(range);
        size(Kernel::Running, range) == huge
    });
    let all_huge = all_huge.then_some(()).ok_or("none are free");
    let Some(()) = need("transparent huge pages", all_huge) else { return };
    assert_eq!(size(Kernel::Linux6_1, range), huge);

    let at = |page| HostAddr(range.start().0 + page * huge);
    advise(HostRange::between(at(1), at(2)), Advice::LinuxDontNeed);
    for kernel in WITH_PROC {
        assert_eq!(size(kernel, range), page());
        assert_eq!(size(kernel, HostRange::between(at(0), HostAddr(at(1).0 + 1))), page());
    }
    let Some(()) = need("Linux 6.7", find_unmapped(range, |_, _| ())) else { return };
    for left in [HostRange::between(HostAddr(at(0).0 + 5), at(1)), HostRange::between(at(2), at(4))]
    {
        assert_eq!((size(Kernel::Running, left), size(Kernel::Linux6_1, left)), (huge, page()));
    }
}

#[test]
fn a_process_that_is_gone_is_named() {
    let error = Process::Id(u32::MAX).mappings().unwrap_err().to_string();
    assert!(error.starts_with("cannot read /proc/4294967295/smaps"), "{error}");
}

#[test]
fn the_memlock_limit_is_the_kernels() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    assert_eq!(Process::Current.memlock().unwrap().limit_bytes, limit);

    let limits = "Max locked memory         65536                unlimited            bytes\n";
    let available = |status| Memlock::parse(limits, status).unwrap().available_bytes();
    assert_eq!(available("VmPin:\t      16 kB\nCapEff:\t0000000000000000\n"), Some(48 << 10));
    assert_eq!(available("VmPin:\t      16 kB\nCapEff:\t0000000000004000\n"), None);
}

const SMAPS: &[u8] = b"\
40000000-80000000 rw-s 20000000 00:2f 77                         /a b\xff: c (deleted)
KernelPageSize:   524288 kB
Rss:                   0 kB
Shared_Hugetlb:   524288 kB
VmFlags: rd wr sh ht um
80000000-80200000 rw-s 00000000 00:05 9                          /dev/dax0.0
KernelPageSize:     2048 kB
VmFlags: rd wr sh
";

#[test]
fn smaps_may_have_any_page_size_and_any_name() {
    let [pool, dax] = &parse_smaps(SMAPS)[..] else { panic!("two mappings") };
    assert_eq!(pool.mapping.page_size.to_string(), "512 MiB");
    assert_eq!(pool.name.as_os_str().as_encoded_bytes(), b"/a b\xff: c (deleted)");
    assert_eq!(pool.resident_bytes, 512 * MIB);
    assert!(pool.mapping.hugetlb && pool.flags == ["rd", "wr", "sh", "ht", "um"]);
    assert!(!dax.mapping.hugetlb);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn damaged_smaps_yields_no_more_mappings_than_it_had(
        damage in prop::collection::vec((0..SMAPS.len(), any::<u8>()), 1..8),
    ) {
        let mut text = SMAPS.to_vec();
        damage.into_iter().for_each(|(at, byte)| text[at] = byte);
        prop_assert!(parse_smaps(&text).len() <= 2);
    }
}

#[test]
fn memory_looks_cold_until_it_is_faulted_in() {
    let memory = Memory::allocate(4 * MIB, Pages::Plain).unwrap();
    memory.write_at(0, &[1; MIB]).unwrap();
    assert!(memory.layout().looks_cold());
    memory.prefault().unwrap();
    assert!(!memory.layout().looks_cold());
}

#[test]
fn other_cores_fault_memory_in_while_the_caller_is_busy() {
    let second_core = std::thread::available_parallelism().unwrap().get().checked_sub(2);
    let Some(_) = need("two cores", second_core.ok_or("there is one")) else { return };
    let memory = Memory::allocate(8192 * page(), Pages::Plain).unwrap();
    let nap = |_: &u32| std::thread::sleep(Duration::from_millis(10));
    let warmed = || (0..1000).inspect(nap).any(|_| !memory.layout().looks_cold());
    assert!(pageferry_memory::prefault_during(
        memory.layout(),
        pageferry_memory::Intent::Write,
        warmed
    ));
}
