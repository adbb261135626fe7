//! Ways in which a guest could arrive corrupt: each must end as *stayed*, or with equal memory.
#![allow(unsafe_code, reason = "madvise and userfaultfd")]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Once};
use std::thread;

use linux_raw_sys::general::{UFFD_API, UFFDIO_REGISTER_MODE_MISSING};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER};
use pageferry_migrate::vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestRegionMmap, MmapRegion,
};
use pageferry_migrate::{
    BitmapTracker, DirtyPages, DirtyTracker, GuestRange, HookResult, Pinning, Ram,
    UserfaultTracker, Vm,
};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::fixture::{
    GuestMemory, HIGH, Hosts, MIB, Mount, Puppet, REGION, assert_same, empty_memory, filled_memory,
    moved, need, shared_memory, stayed, userfault_tracker,
};

const PLUGGED: GuestAddress = GuestAddress(2 * HIGH);

fn with_one_more_region(memory: &GuestMemory) -> GuestMemory {
    memory.insert_region(GuestRegionMmap::from_range(PLUGGED, MIB, None).unwrap().into()).unwrap()
}

fn advise(memory: &GuestMemory, at: u64, len: usize, advice: i32) {
    let start = memory.get_host_address(GuestAddress(at)).unwrap();
    // SAFETY: the range is mapped, and no reference to its bytes exists.
    assert_eq!(unsafe { libc::madvise(start.cast(), len, advice) }, 0);
}

#[track_caller]
fn assert_both_say(causes: [String; 2], words: &str) {
    assert!(causes.iter().all(|cause| cause.contains(words)), "{causes:?}");
}

#[test]
fn a_tracker_of_other_memory_is_refused() {
    let from = filled_memory(1);
    let smaller = from.remove_region(GuestAddress(HIGH), REGION as u64).unwrap().0;
    for other in [empty_memory(), with_one_more_region(&from), smaller] {
        let trackers: [Box<dyn DirtyTracker>; 3] = [
            Box::new(BitmapTracker::new(&other)),
            Box::new(UserfaultTracker::new(&Ram::new(&other).unwrap())),
            Box::new((BitmapTracker::new(&from), BitmapTracker::new(&other))),
        ];
        for mut tracker in trackers {
            let (mut leaving, to) = (Puppet::new(), (&empty_memory(), &mut Puppet::new() as _));
            let causes =
                stayed(Hosts::new().migrate_with(&mut *tracker, (&from, &mut leaving), to));
            assert_both_say(causes, "the tracker's memory is not");
            assert!(leaving.calls.is_empty());
        }
    }
}

#[test]
fn a_write_outside_the_ram_keeps_the_guest_here() {
    struct Reporting(GuestRange);
    impl DirtyTracker for Reporting {
        fn start(&mut self) -> io::Result<()> {
            Ok(())
        }
        fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
            dirty.mark(self.0);
            Ok(())
        }
        fn stop(&mut self) {}
    }
    // In a region of its own, and running over into one that follows the first.
    for (start, len) in
        [(PLUGGED, 2 * MIB), (PLUGGED, 8), (GuestAddress((REGION - MIB) as u64), 2 * MIB)]
    {
        let tracker = &mut Reporting(GuestRange { start, len });
        let [from, to] = [(); 2].map(|()| empty_memory());
        let outcomes = Hosts::new().migrate_with(
            tracker,
            (&from, &mut Puppet::new()),
            (&to, &mut Puppet::new()),
        );
        assert_both_say(stayed(outcomes), &format!("at guest address {:#x}", start.0));
    }
}

/// A VMM that tells what memory its guest has.
struct Telling(Puppet, GuestMemory);

impl Vm for Telling {
    fn pause(&mut self) -> HookResult {
        self.0.pause()
    }
    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.0.save()
    }
    fn load(&mut self, state: &[u8]) -> HookResult {
        self.0.load(state)
    }
    fn resume(&mut self) -> HookResult {
        self.0.resume()
    }
    fn current_ram(&self) -> Option<Ram> {
        Ram::new(&self.1).ok()
    }
}

#[test]
fn memory_plugged_in_at_either_end_keeps_the_guest_here() {
    for plugged in [[true, false], [false, true], [false, false]] {
        let memories = [filled_memory(1), empty_memory()];
        let [mut leaving, mut arriving] = [0, 1].map(|end| {
            let memory = &memories[end];
            let now = if plugged[end] { with_one_more_region(memory) } else { memory.clone() };
            Telling(Puppet::new(), now)
        });
        let outcomes =
            Hosts::new().migrate((&memories[0], &mut leaving), (&memories[1], &mut arriving));
        if plugged.contains(&true) {
            assert_both_say(stayed(outcomes), "at guest address 0x200000000");
            assert_eq!(leaving.0.calls.last(), Some(&"resume"));
        } else {
            moved(outcomes);
        }
    }
}

/// Registers a userfaultfd that fills the first region with sevens when it is first touched.
fn serve_sevens(memory: &GuestMemory) -> io::Result<()> {
    let start = memory.get_host_address(GuestAddress(0)).unwrap().addr();
    // SAFETY: it supplies only pages to which no reference exists.
    let mut faults = File::from(unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC) }?);
    let fd = faults.as_raw_fd();
    // SAFETY: each request below gets as many words as it takes.
    let request = move |code: u32, words: &mut [usize]| unsafe {
        libc::ioctl(fd, code.into(), words.as_mut_ptr())
    };
    assert_eq!(request(UFFDIO_API, &mut [UFFD_API as usize, 0, 0]), 0);
    assert_eq!(
        request(UFFDIO_REGISTER, &mut [start, REGION, UFFDIO_REGISTER_MODE_MISSING as usize, 0]),
        0
    );
    thread::spawn(move || {
        let sevens = vec![7_u8; REGION];
        faults.read_exact(&mut [0; 32]).unwrap();
        request(UFFDIO_COPY, &mut [start, sevens.as_ptr().expose_provenance(), REGION, 0, 0]);
    });
    Ok(())
}

#[test]
fn a_userfaultfd_that_comes_between_two_migrations_is_noticed_at_either_end() {
    for end in [0, 1] {
        let (memories, hosts) = ([empty_memory(), empty_memory()], Hosts::new());
        let [from, to] = memories.each_ref().map(|memory| Ram::new(memory).unwrap());
        let migrate = || {
            thread::scope(|scope| {
                let (destination, listener) = (&hosts.destination, &hosts.listener);
                let arrival =
                    scope.spawn(|| destination.receive(listener, &to, &mut Puppet::new()));
                let tracker = &mut BitmapTracker::new(&memories[0]);
                let report = hosts.source.send(hosts.address, &from, tracker, &mut Puppet::new());
                moved((report, arrival.join().unwrap()));
            });
        };
        migrate();
        let Some(()) = need("userfaultfd", serve_sevens(&memories[end])) else { return };
        migrate();
        assert_same(&memories[0], &memories[1]);
    }
}

#[test]
fn memory_that_is_wrongly_said_to_be_zeroed_is_made_to_match() {
    let Some(huge) = Mount::huge(16) else { return };
    let mapped = |file: File, flags| {
        file.set_len(8 << 20).unwrap();
        let (file, rights) = (Some(FileOffset::new(file, 0)), libc::PROT_READ | libc::PROT_WRITE);
        let region = GuestRegionMmap::new(
            MmapRegion::build(file, 8 * MIB, rights, flags).unwrap(),
            GuestAddress(0),
        );
        GuestMemory::from_regions(vec![region.unwrap()]).unwrap()
    };
    let anonymous = |len| GuestMemory::from_ranges(&[(GuestAddress(0), len)]).unwrap();
    let kinds: [&dyn Fn() -> GuestMemory; 6] = [
        &|| anonymous(8 * MIB),
        &|| anonymous(MIB),
        &|| mapped(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap().into(), libc::MAP_SHARED),
        &|| mapped(tempfile::tempfile().unwrap(), libc::MAP_PRIVATE),
        &|| mapped(tempfile::tempfile_in(&huge.0).unwrap(), libc::MAP_SHARED),
        &|| mapped(tempfile::tempfile_in(&huge.0).unwrap(), libc::MAP_PRIVATE),
    ];
    for to in kinds.into_iter().map(|new| new()) {
        let from = anonymous(to.iter().next().unwrap().size());
        let ram = Ram::new(&to).unwrap().assume_zeroed();
        to.write_obj(1_u8, to.last_addr()).unwrap();
        let (tracker, arriving) = (&mut BitmapTracker::new(&from), &mut Puppet::new());
        moved(Hosts::new().migrate_into(tracker, (&from, &mut Puppet::new()), (&ram, arriving)));
        assert_same(&from, &to);
    }
}

/// Migrates `from`, running `meddle` once all of it has been read.
fn migrate_meddling(
    from: &GuestMemory,
    to: &GuestMemory,
    tracker: &mut dyn DirtyTracker,
    meddle: impl Fn(&GuestMemory) + Send + Sync + 'static,
) {
    // The first write makes a second round, which begins when the first has arrived.
    let (memory, once, mut hosts) = (from.clone(), Once::new(), Hosts::new());
    // Without a budget, what is pinned stays pinned.
    (hosts.source.pinning, hosts.destination.pinning) = (Pinning::Auto, Pinning::Auto);
    hosts.source.on_progress = Some(Arc::new(move |progress| match progress.round {
        1 => memory.write_obj(1_u8, GuestAddress(HIGH)).unwrap(),
        _ => once.call_once(|| meddle(&memory)),
    }));
    moved(hosts.migrate_with(tracker, (from, &mut Puppet::new()), (to, &mut Puppet::new())));
}

#[test]
fn userfaultfd_reports_discarded_pages() {
    for (from, discard) in
        [(empty_memory(), libc::MADV_DONTNEED), (shared_memory(), libc::MADV_REMOVE)]
    {
        advise(&from, 0, REGION, libc::MADV_HUGEPAGE);
        from.write_slice(&vec![1; REGION], GuestAddress(0)).unwrap();
        let (Some(mut tracker), to) = (userfault_tracker(&from), empty_memory()) else { return };
        migrate_meddling(&from, &to, &mut tracker, move |memory| {
            // Whole huge pages, however the region is aligned, and parts of others.
            advise(memory, 1 << 20, 6 * MIB, discard);
            advise(memory, 12 << 20, 64 << 10, discard);
        });
        assert_same(&from, &to);
    }
}

/// It bites only on a device that pins.
#[test]
fn a_page_that_is_discarded_and_written_again_arrives_new() {
    let (from, to) = (empty_memory(), empty_memory());
    from.write_slice(&vec![1; REGION], GuestAddress(0)).unwrap();
    migrate_meddling(&from, &to, &mut BitmapTracker::new(&from), |memory| {
        advise(memory, 0, REGION, libc::MADV_DONTNEED);
        memory.write_slice(&vec![2; REGION], GuestAddress(0)).unwrap();
    });
    assert_same(&from, &to);
}

#[test]
fn userfaultfd_tracks_untouched_and_discarded_hugetlb_pages() {
    let Some(huge) = Mount::huge(16) else { return };
    let file = Arc::new(tempfile::tempfile_in(&huge.0).unwrap());
    file.set_len(16 << 20).unwrap();
    let behind = Some(FileOffset::from_arc(file.clone(), 0));
    let from = GuestMemory::from_ranges_with_files([(GuestAddress(HIGH), REGION, behind)]).unwrap();
    let to = GuestMemory::from_ranges(&[(GuestAddress(HIGH), REGION)]).unwrap();
    let Some(mut tracker) = userfault_tracker(&from) else { return };
    migrate_meddling(&from, &to, &mut tracker, |memory| {
        memory.write_obj(3_u8, GuestAddress(HIGH + (4 << 20))).unwrap();
    });
    assert_eq!(to.read_obj::<u8>(GuestAddress(HIGH + (4 << 20))).unwrap(), 3);
    assert_eq!(file.metadata().unwrap().blocks() * 512, 4 << 20);
    migrate_meddling(&from, &to, &mut tracker, |memory| {
        advise(memory, HIGH + (4 << 20), 2 * MIB, libc::MADV_REMOVE);
    });
    assert_same(&from, &to);
}

/// Only a whole untouched GiB is sure to have no page table.
#[test]
fn userfaultfd_starts_on_hugetlb_memory_that_has_no_page_table() {
    let Some(huge) = Mount::huge(2) else { return };
    let file = tempfile::tempfile_in(&huge.0).unwrap();
    file.set_len(2 << 30).unwrap();
    let region = (GuestAddress(0), 2 << 30, Some(FileOffset::new(file, 0)));
    let memory = GuestMemory::from_ranges_with_files([region]).unwrap();
    let Some(mut tracker) = userfault_tracker(&memory) else { return };
    let mut dirty = DirtyPages::new(Ram::new(&memory).unwrap().layout());
    tracker.start().unwrap();
    memory.write_obj(1_u8, GuestAddress(1 << 30)).unwrap();
    tracker.collect(&mut dirty).unwrap();
    assert!(dirty.runs().eq([(0, 1024 * MIB..1026 * MIB)]));
}
