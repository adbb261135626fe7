//! Huge pages for a memfd that is being filled.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use pageferry_memory::Memory;
use rustix::mm::Advice;

use crate::mapped::{Arena, advise, memfd};
use crate::{MIB, need, page};

const SIZE: usize = 16 * MIB;

/// A memfd whose addresses are no multiple of a huge page, and whose mapping starts inside one.
fn filling(advice: Option<Advice>) -> Option<(File, Arc<Memory>)> {
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    let is_default = setting.is_ok_and(|setting| setting.contains("[never]"));
    need("the default `shmem_enabled`", is_default.then_some(()).ok_or("it is not `never`"))?;
    let (file, arena) = (memfd(SIZE + MIB), Arena::new(SIZE + 2 * MIB));
    arena.map_file(page(), SIZE, &file, MIB);
    advice.into_iter().for_each(|advice| advise(arena.part(page(), SIZE), advice));
    let whole = Arc::new(Memory::for_filling(&Arc::new(arena.memory())));
    Some((file, Arc::new(Memory::slice(&whole, page(), SIZE).unwrap())))
}

fn allocated(file: &File) -> u64 {
    file.metadata().unwrap().blocks() * 512
}

#[test]
fn only_a_long_write_gets_a_huge_page_and_no_byte_changes() {
    let Some((file, memory)) = filling(Some(Advice::LinuxHugepage)) else { return };
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = kernel.split('.').take(2).flat_map(str::parse).collect();
    let Some(()) = need("Linux 6.7", (version >= vec![6, 7]).then_some(()).ok_or(kernel)) else {
        return;
    };
    // Short, in the part of a huge page with which the mapping starts, and out of bounds.
    for (offset, len) in [(3 * MIB, MIB / 8), (0, MIB), (SIZE - MIB, MIB), (SIZE, MIB)] {
        memory.expect_write(offset, len);
    }
    assert_eq!(allocated(&file), 0);

    memory.write_at(MIB + 5, &[7]).unwrap();
    memory.expect_write(2 * MIB, MIB / 4);
    assert_eq!(allocated(&file), 2 << 20);
    memory.write_at(2 * MIB, &[8]).unwrap();
    let (mut expected, mut found) = (vec![0; 2 * MIB], vec![1; 2 * MIB]);
    (expected[5], expected[MIB]) = (7, 8);
    file.read_exact_at(&mut found, 2 << 20).unwrap();
    assert!(found == expected);

    memory.end_filling();
    memory.expect_write(7 * MIB, 2 * MIB);
    assert_eq!(allocated(&file), 2 << 20);
}

#[test]
fn a_program_that_has_not_asked_for_huge_pages_gets_none() {
    for advice in [None, Some(Advice::LinuxNoHugepage)] {
        let Some((file, memory)) = filling(advice) else { return };
        memory.expect_write(0, SIZE);
        assert_eq!(allocated(&file), 0);
    }
}
