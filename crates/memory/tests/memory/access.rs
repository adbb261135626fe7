use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use pageferry_memory::{
    FileAccess, IOV_MAX, Memory, PageSize, Pages, Part, Source, Target, receive, send,
};
use proptest::prelude::*;
use rustix::mm::{MapFlags, ProtFlags};

use crate::host::{HugePages, file_with_little_room};
use crate::kernel::ALL;
use crate::mapped::{Arena, disk_file, huge_memfd, memfd};
use crate::{MIB, page, seeded};

pub(crate) fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = Vec::new();
    memory.append_to(0, memory.len(), &mut bytes).unwrap();
    bytes
}

/// Pages 6 and 7, 0 to 2, and 4 of memory whose pages 2 and 3 are a memfd, less 8 bytes in front.
fn scattered() -> (Arc<Memory>, Memory) {
    let arena = Arena::new(8 * page());
    arena.map_file(2 * page(), 2 * page(), &memfd(2 * page()), 0);
    let whole = Arc::new(arena.memory());
    let part = |(at, n)| Part { memory: Arc::clone(&whole), offset: at * page(), len: n * page() };
    let joined = Memory::scatter(&[(6, 2), (0, 3), (4, 1)].map(part), PageSize::base(), 8).unwrap();
    (whole, joined)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn scattered_memory_behaves_like_a_vector(
        steps in prop::collection::vec((0..5_u8, any::<usize>(), any::<usize>(), any::<u8>()), 1..12),
    ) {
        let (whole, memory) = scattered();
        let memory = Arc::new(memory);
        let mut model = vec![0; memory.len()];
        for (kind, offset, len, seed) in steps {
            let offset = offset % model.len();
            let len = (len % (model.len() - offset + 1)) >> (seed % 4 * 4);
            let bytes: Vec<u8> = (0..=250).cycle().skip(seed.into()).take(len).collect();
            let was_zero = model[offset..][..len].iter().all(|&byte| byte == 0);
            prop_assert_eq!(memory.is_zero(offset, len)?, was_zero);
            model[offset..][..len].copy_from_slice(&bytes);
            match kind {
                0 => memory.write_at(offset, &bytes)?,
                1 => memory.publish(offset, &bytes)?,
                2 => memory.publish_after_receive(offset, &bytes)?,
                3 => Memory::slice(&memory, offset, len)?.write_at(0, &bytes)?,
                _ => {
                    memory.clear(offset, len)?;
                    model[offset..][..len].fill(0);
                }
            }
            let mut seen = vec![1; len];
            memory.read_at(offset, &mut seen)?;
            prop_assert!(seen == model[offset..][..len]);
        }
        let whole = contents(&whole);
        let pages: Vec<_> = whole.chunks(page()).collect();
        prop_assert!([6, 7, 0, 1, 2, 4].map(|index| pages[index]).concat()[8..] == model);
        prop_assert!([pages[3], pages[5]].concat().iter().all(|&byte| byte == 0));
    }
}

#[test]
fn nothing_reaches_out_of_bounds() {
    let whole = Arc::new(Memory::allocate(page(), Pages::Plain).unwrap());
    let memory = Arc::new(Memory::slice(&whole, 64, 64).unwrap());
    for offset in [57, 64, usize::MAX - 7, usize::MAX] {
        let mut runs = Vec::new();
        memory.zero_runs(offset, 8, &mut runs);
        assert!(runs.is_empty());
        let outcomes = [
            memory.read_at(offset, &mut [0; 8]),
            memory.append_to(offset, 8, &mut Vec::new()),
            memory.write_at(offset, &[1; 8]),
            memory.publish(offset, &[1; 8]),
            memory.publish_after_receive(offset, &[1; 8]),
            memory.fetch_add(offset, 1).map(drop),
            memory.compare_swap(offset, 0, 1).map(drop),
            memory.clear(offset, 8),
            memory.is_zero(offset, 8).map(drop),
        ];
        assert_eq!(outcomes.map(|o| o.unwrap_err().kind()), [ErrorKind::InvalidInput; 9]);
        assert!(memory.sources(offset, 8).is_none() && memory.targets(offset, 8).is_none());
        assert!(Memory::slice(&memory, offset, 8).is_err());
        let part = Part { memory: Arc::clone(&memory), offset, len: 8 };
        assert!(Memory::scatter(&[part], PageSize::base(), 0).is_err());
    }
    assert!(memory.targets(0, 4).unwrap().next().unwrap().fill_from(&[1; 5]).is_err());
    assert!(whole.is_zero(0, page()).unwrap());
}

#[test]
fn protected_memory_is_refused_not_touched() {
    for rights in [ProtFlags::READ, ProtFlags::empty()] {
        let arena = Arena::new(8 * MIB);
        arena.remap(0, 8 * MIB, rights, MapFlags::PRIVATE);
        let memory = arena.memory();
        assert!(!memory.is_writable() && memory.targets(0, 1).is_none());
        assert_eq!(memory.write_at(0, &[1]).unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert!(memory.publish_after_receive(1, &[1]).is_err());
        assert!(memory.clear(0, 1).is_err() && memory.fetch_add(0, 1).is_err());
        let readable = !rights.is_empty();
        assert_eq!(memory.read_at(0, &mut [0]).is_ok(), readable);
        assert_eq!(memory.is_zero(0, MIB).is_ok(), readable);
        assert_eq!(memory.sources(0, 1).is_some(), readable);
    }
}

#[test]
fn pages_that_cannot_be_backed_give_errors_not_sigbus() {
    let Some(_pages) = HugePages::get() else { return };
    for kernel in ALL {
        for file in [memfd(0), huge_memfd(0), disk_file()] {
            file.set_len(8 << 20).unwrap();
            kernel.run(|| {
                let memory = Memory::map_file(&file, 0, 8 * MIB, FileAccess::Shared).unwrap();
                let lost = 2 * MIB;
                memory.prefault().unwrap();
                file.set_len(lost as u64).unwrap();
                let error = memory.write_at(lost - 4, &[1; 8]).unwrap_err().to_string();
                assert!(error.contains("cut short"), "{error}");
                assert!(memory.is_zero(0, lost).unwrap(), "a failed write changes nothing");
                assert!(memory.publish_after_receive(lost, &[1]).is_err());
                assert!(memory.publish_after_receive(lost - 1, &[1; 2]).is_err());
                assert!(memory.fetch_add(lost, 1).is_err());
                assert!(memory.read_at(lost, &mut [0]).is_err());
                assert!(memory.clear(lost, MIB).is_err() && memory.is_zero(lost, MIB).is_err());
                assert!(memory.prefault().is_err());
                let source = memory.sources(lost, 1).unwrap().next().unwrap();
                assert!(source.append_to(&mut Vec::new()).is_err());
                assert!(memory.targets(lost, 1).unwrap().next().unwrap().fill_from(&[1]).is_err());
                let mut runs = Vec::new();
                memory.zero_runs(0, 8 * MIB, &mut runs);
                assert!(runs.iter().all(|run| run.end <= lost));
            });
        }
    }
}

#[test]
fn a_file_system_that_runs_out_of_pages_gives_errors_not_sigbus() {
    let Some(_pages) = HugePages::get() else { return };
    for (kind, options) in [(c"tmpfs", c"size=2M"), (c"hugetlbfs", c"size=2M,pagesize=2M")] {
        let Some(file) = file_with_little_room(kind, options) else { return };
        file.set_len(4 << 20).unwrap();
        let arena = Arena::new(4 * MIB);
        arena.map_file(0, 4 * MIB, &file, 0);
        for kernel in ALL {
            kernel.run(|| {
                let memory = arena.memory();
                memory.write_at(0, &vec![1; 2 * MIB]).unwrap();
                assert!(memory.write_at(2 * MIB, &vec![1; MIB]).is_err());
                assert!(memory.publish_after_receive(2 * MIB, &[1]).is_err());
                assert!(memory.clear(2 * MIB, MIB).is_err());
            });
        }
    }
}

#[test]
fn atomics_are_atomic_and_need_alignment() {
    let memory = Memory::allocate(page(), Pages::Plain).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..50_000).for_each(|_| _ = memory.fetch_add(8, 3).unwrap()));
        }
    });
    assert_eq!(memory.compare_swap(8, 1, 2).unwrap(), 300_000);
    assert_eq!(memory.compare_swap(8, 300_000, 2).unwrap(), 300_000);
    assert_eq!(memory.fetch_add(8, 0).unwrap(), 2);
    assert_eq!(memory.fetch_add(4, 1).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_reader_that_polls_the_last_byte_sees_the_rest() {
    let memory = Memory::allocate(MIB, Pages::Plain).unwrap();
    for (offset, len) in [(0, 8), (3, 7), (1, 1025), (5, 300_001)] {
        memory.clear(0, MIB).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (1..=255).for_each(|n| memory.publish(offset, &vec![n; len]).unwrap()));
            let (mut last, mut all) = ([0], vec![0; len]);
            while last != [255] {
                memory.read_at(offset + len - 1, &mut last).unwrap();
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                memory.read_at(offset, &mut all).unwrap();
                assert!(all.iter().all(|&byte| byte >= last[0]));
            }
        });
    }
}

#[test]
fn racing_copies_leave_only_bytes_that_were_written() {
    let (memory, len) = (&Memory::allocate(MIB, Pages::Plain).unwrap(), 70_001);
    std::thread::scope(|scope| {
        for byte in [0x0f, 0xf0] {
            scope.spawn(move || {
                for _ in 0..200 {
                    memory.write_at(3, &vec![byte; len]).unwrap();
                    let mut seen = Vec::new();
                    memory.append_to(3, len, &mut seen).unwrap();
                    assert!(seen.iter().all(|byte| [0x0f, 0xf0].contains(byte)));
                }
            });
        }
    });
}

#[test]
fn bytes_cross_a_socket_between_scattered_memories() {
    let ((_, from), (_, to)) = (scattered(), scattered());
    let bytes: Vec<u8> = (0..=250).cycle().take(from.len()).collect();
    from.write_at(0, &bytes).unwrap();
    let (near, far) = UnixStream::pair().unwrap();
    let mut sources = vec![Source::from(&b"..head"[..]).skip(2)];
    sources.extend(from.sources(0, from.len()).unwrap());
    let mut head = [0; 5];
    let mut targets = vec![Target::from(&mut head[..]).skip(1)];
    targets.extend(to.targets(0, to.len()).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(send(near.as_fd(), &sources).unwrap(), 4 + bytes.len()));
        while !targets.is_empty() {
            let mut came = receive(far.as_fd(), &mut targets).unwrap();
            let rest = targets.drain(..).map(|target| {
                let filled = came.min(target.len());
                came -= filled;
                target.skip(filled)
            });
            targets = rest.filter(|target| !target.is_empty()).collect();
        }
    });
    assert_eq!(&head, b"\0head");
    assert!(contents(&to) == bytes);
}

#[test]
fn sending_stops_at_the_most_pieces_and_reports_a_closed_peer() {
    let (near, mut far) = UnixStream::pair().unwrap();
    let sources = vec![Source::from(&b"x"[..]); IOV_MAX + 5];
    assert_eq!(send(near.as_fd(), &sources).unwrap(), IOV_MAX);
    far.read_exact(&mut [0; IOV_MAX]).unwrap();
    far.shutdown(std::net::Shutdown::Both).unwrap();
    assert_eq!(send(near.as_fd(), &sources).unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn two_mappings_of_one_file_have_one_place_in_it() {
    let file = memfd(MIB);
    let place = |memory: &Memory| memory.layout().mappings()[0].file().unwrap();
    let first = Arc::new(Memory::map_file(&file, 0, MIB, FileAccess::Shared).unwrap());
    let second = Memory::map_file(&file, 70_000, 10, FileAccess::Shared).unwrap();
    assert_eq!(place(&Memory::slice(&first, 70_000, 10).unwrap()), place(&second));
}
