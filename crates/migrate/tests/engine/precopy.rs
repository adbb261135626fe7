//! Memory arrives byte for byte, however it is written, tracked and registered.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pageferry_migrate::verbs::memory::{Memory, PageSize, Pages, TransparentMode};
use pageferry_migrate::vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, MmapRegion,
};
use pageferry_migrate::{
    BitmapTracker, DirtyPages, DirtyTracker, GuestRange, Pinning, Ram, UserfaultTracker,
};

use crate::fixture::{
    GuestMemory, HIGH, Hosts, MIB, Mount, Puppet, REGION, advised_shared_memory, assert_same,
    empty_memory, filled_memory, moved, need, shared_memory, site, userfault_tracker,
};

/// Pages that are in memory or mapped, as the zero page is once it has been read.
#[allow(unsafe_code)]
fn touched_bytes(memory: &GuestMemory) -> usize {
    let page = PageSize::base().bytes();
    let count = |region: &MmapRegion<_>| {
        let mut pages = vec![0_u8; region.size().div_ceil(page)];
        // SAFETY: the region is mapped, and there is a byte for each of its pages.
        let status =
            unsafe { libc::mincore(region.as_ptr().cast(), region.size(), pages.as_mut_ptr()) };
        assert_eq!(status, 0);
        pages.iter().filter(|&&state| state & 1 == 1).count()
    };
    memory.iter().map(|region| count(region) * page).sum()
}

#[test]
fn device_writes_arrive_under_every_way_of_pinning_whatever_the_destination_held() {
    let quarter = 2 * REGION as u64 / 4;
    for pinning in [Pinning::Auto, Pinning::All, Pinning::OnFirstUse, Pinning::Within(quarter)] {
        let mut hosts = Hosts::new();
        (hosts.source.pinning, hosts.destination.pinning) = (Pinning::Auto, pinning);
        let (from, to) = (filled_memory(1), filled_memory(2));
        let mut guest = Puppet::writing(&from, 8);
        let done = moved(hosts.migrate((&from, &mut guest), (&to, &mut Puppet::new()))).transfer;
        assert_same(&from, &to);
        let is_bounded = done.peak_registered_bytes <= quarter && done.evictions > 0;
        assert_eq!(is_bounded, pinning == Pinning::Within(quarter), "{done:?}");
    }
}

#[test]
fn a_guest_that_outruns_the_link_is_throttled_until_it_fits() {
    let (from, to, mut guest, mut hosts) =
        (filled_memory(2), empty_memory(), Puppet::new(), Hosts::new());
    let (memory, throttle, began, setup) =
        (from.clone(), guest.throttle.clone(), Instant::now(), OnceLock::new());
    hosts.source.max_downtime = Duration::from_millis(1);
    hosts.source.on_progress = Some(Arc::new(move |progress| {
        if progress.sent_bytes == 0 && throttle.load(Ordering::Relaxed) < 75 {
            memory.write_obj(progress.round, GuestAddress(0)).unwrap();
            // Longer than the downtime and the round trip that was measured, on a host of any speed.
            std::thread::sleep(*setup.get_or_init(|| began.elapsed() + Duration::from_millis(2)));
        }
    }));
    let report = moved(hosts.migrate((&from, &mut guest), (&to, &mut Puppet::new())));
    assert_eq!((report.throttle_percent, guest.throttle.load(Ordering::Relaxed)), (75, 0));
    assert_same(&from, &to);
}

#[test]
fn regions_that_end_in_clean_pages_are_placed_by_address() {
    let (from, to) = (filled_memory(3), empty_memory());
    let (memory, mut hosts) = (from.clone(), Hosts::new());
    let rounds = Arc::new(Mutex::new(Vec::new()));
    let seen = rounds.clone();
    hosts.source.on_progress = Some(Arc::new(move |progress| {
        seen.lock().unwrap().push((progress.round, progress.round_bytes));
        if progress.round == 1 && progress.sent_bytes == progress.round_bytes {
            [0, HIGH].into_iter().for_each(|at| memory.write_obj(!at, GuestAddress(at)).unwrap());
        }
    }));
    moved(hosts.migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())));
    assert_eq!(rounds.lock().unwrap().last(), Some(&(2, 2 * PageSize::base().bytes() as u64)));
    assert_same(&from, &to);
}

#[test]
fn what_is_written_while_saving_arrives_with_no_registration() {
    let (from, to, mut hosts) = (empty_memory(), empty_memory(), Hosts::new());
    hosts.source.pinning = Pinning::Within(8 << 20);
    let memory = from.clone();
    let mut guest = Puppet::scripted(move |hook| match hook {
        "save" => Ok(memory.write_slice(&vec![7; 3 * MIB], GuestAddress(HIGH))?),
        _ => Ok(()),
    });
    let report = moved(hosts.migrate((&from, &mut guest), (&to, &mut Puppet::new())));
    assert_eq!((report.transfer.registrations, report.blackout_bytes), (0, 3 << 20));
    assert_same(&from, &to);
}

#[test]
fn userfaultfd_sees_writes_to_private_and_shared_memory() {
    for from in [filled_memory(4), shared_memory()] {
        let Some(mut tracker) = userfault_tracker(&from) else { return };
        let (to, mut guest) = (filled_memory(5), Puppet::writing(&from, 8));
        let memory = from.clone();
        let mut hosts = Hosts::new();
        hosts.source.on_progress =
            Some(Arc::new(move |_| memory.write_obj(fastrand::u64(..), GuestAddress(8)).unwrap()));
        moved(hosts.migrate_with(&mut tracker, (&from, &mut guest), (&to, &mut Puppet::new())));
        assert_same(&from, &to);
    }
}

#[test]
fn userfaultfd_tracks_base_pages_under_a_huge_one() {
    let memory = empty_memory();
    let start = memory.get_host_address(GuestAddress(0)).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: the region is mapped, and the advice changes no byte.
    let _ = unsafe { libc::madvise(start.cast(), REGION, libc::MADV_HUGEPAGE) };
    memory.write_slice(&vec![1; REGION], GuestAddress(0)).unwrap();
    let Some(mut tracker) = userfault_tracker(&memory) else { return };
    let mut dirty = DirtyPages::new(Ram::new(&memory).unwrap().layout());
    tracker.start().unwrap();
    memory.write_obj(2_u8, GuestAddress(5 << 20)).unwrap();
    tracker.collect(&mut dirty).unwrap();
    let runs: Vec<_> = dirty.runs().collect();
    assert_eq!(runs, [(0, 5 * MIB..5 * MIB + PageSize::base().bytes())]);
}

#[test]
fn userfaultfd_reports_more_runs_than_one_scan_holds() {
    let (memory, page) = (empty_memory(), PageSize::base().bytes());
    memory.write_slice(&vec![1; REGION], GuestAddress(0)).unwrap();
    let Some(mut tracker) = userfault_tracker(&memory) else { return };
    let mut dirty = DirtyPages::new(Ram::new(&memory).unwrap().layout());
    tracker.start().unwrap();
    let written = || (0..REGION).step_by(2 * page);
    written().for_each(|at| memory.write_obj(2_u8, GuestAddress(at as u64)).unwrap());
    tracker.collect(&mut dirty).unwrap();
    assert!(dirty.runs().eq(written().map(|at| (0, at..at + page))));
}

/// As when one mapping on huge pages is split at the hole below 4 GiB.
#[test]
fn userfaultfd_sees_writes_to_a_page_that_two_regions_share() {
    let page = PageSize::base().bytes();
    let whole = Arc::new(Memory::allocate(4 * page, Pages::Plain).unwrap());
    whole.write_at(0, &vec![1; 4 * page]).unwrap();
    let cut = page + page / 2;
    let ram =
        Ram::from_regions([(0, 0, cut), (HIGH, cut, 4 * page - cut)].map(|(at, from, len)| {
            (GuestAddress(at), Arc::new(Memory::slice(&whole, from, len).unwrap()))
        }));
    let mut tracker = UserfaultTracker::new(&ram);
    let Some(()) = need("asynchronous userfaultfd", tracker.start()) else { return };
    let mut dirtied_by = |offset| {
        let mut dirty = DirtyPages::new(ram.layout());
        whole.write_at(offset, &[2]).unwrap();
        tracker.collect(&mut dirty).unwrap();
        dirty.runs().collect::<Vec<_>>()
    };
    assert_eq!(dirtied_by(cut), [(0, page..cut), (1, 0..page)]);
    assert_eq!(dirtied_by(2 * page), [(1, 0..2 * page)]);
}

/// The writes come while the kernel is making page tables for a gap that it has reported already.
#[test]
fn a_page_first_written_while_userfaultfd_starts_is_not_lost() {
    let len = 2 << 30;
    for delay in (0..20).map(|step| Duration::from_micros(150 * step)) {
        let memory = Arc::new(Memory::allocate(len, Pages::Plain).unwrap());
        let ram = Ram::from_regions([(GuestAddress(0), memory.clone())]);
        let mut tracker = UserfaultTracker::new(&ram);
        let offsets: Vec<_> = (0..len).step_by(64 * MIB).rev().collect();
        let started = std::thread::scope(|scope| {
            let starting = scope.spawn(|| tracker.start());
            std::thread::sleep(delay);
            offsets.iter().for_each(|&offset| memory.write_at(offset, &[1]).unwrap());
            starting.join().unwrap()
        });
        let Some(()) = need("asynchronous userfaultfd", started) else { return };
        let (untouched, mut dirty) = (tracker.take_untouched(), DirtyPages::new(ram.layout()));
        tracker.collect(&mut dirty).unwrap();
        let dirty: Vec<_> = dirty.runs().collect();
        let lost = offsets.iter().filter(|&offset| {
            let holds =
                |run: &GuestRange| (*offset as u64).wrapping_sub(run.start.0) < run.len as u64;
            untouched.iter().any(holds) && !dirty.iter().any(|(_, run)| run.contains(offset))
        });
        assert_eq!(lost.count(), 0);
    }
}

#[test]
fn memory_never_touched_is_touched_on_neither_host() {
    for new_memory in [empty_memory, shared_memory] {
        for by_userfault in [false, true] {
            let (from, to) = (new_memory(), new_memory());
            from.write_slice(&vec![9; MIB], GuestAddress(HIGH + (4 << 20))).unwrap();
            let Some(userfault) = userfault_tracker(&from) else { return };
            let mut tracker: Box<dyn DirtyTracker> = if by_userfault {
                Box::new(userfault)
            } else {
                Box::new(BitmapTracker::new(&from))
            };
            let (leaving, arriving) = (&mut Puppet::new(), &mut Puppet::new());
            moved(Hosts::new().migrate_with(&mut *tracker, (&from, leaving), (&to, arriving)));
            // The host may use a huge page, and a NIC pins whole chunks.
            let most = if site().0.attributes().pins() { 4 * MIB } else { 2 * MIB };
            let touched = [&from, &to].map(touched_bytes);
            assert!(touched.iter().all(|&bytes| bytes <= most), "{touched:?}, {by_userfault}");
            assert_same(&from, &to);
        }
    }
}

#[test]
fn the_holes_of_hugetlbfs_memory_stay_holes() {
    let Some(huge) = Mount::huge(20) else { return };
    let [here, there] = [(); 2].map(|()| Arc::new(tempfile::tempfile_in(&huge.0).unwrap()));
    let [from, to] = [&here, &there].map(|file| {
        file.set_len(10 << 20).unwrap();
        let behind = FileOffset::from_arc(file.clone(), 2 << 20);
        GuestMemory::from_ranges_with_files([(GuestAddress(HIGH), 8 * MIB, Some(behind))]).unwrap()
    });
    // As a vhost-user back end would: this page is in the file, but not in the guest's page table.
    let other = FileOffset::from_arc(here.clone(), 0);
    let other = GuestMemory::from_ranges_with_files([(GuestAddress(0), 6 * MIB, Some(other))]);
    other.unwrap().write_obj(7_u8, GuestAddress((6 << 20) - 1)).unwrap();

    let (tracker, ram) = (&mut BitmapTracker::new(&from), Ram::new(&to).unwrap());
    moved(Hosts::new().migrate_into(
        tracker,
        (&from, &mut Puppet::new()),
        (&ram, &mut Puppet::new()),
    ));
    let mut byte = [0];
    there.read_exact_at(&mut byte, (6 << 20) - 1).unwrap();
    assert_eq!(byte, [7]);
    assert_eq!([here, there].map(|file| file.metadata().unwrap().blocks() * 512), [2 << 20; 2]);
}

#[test]
fn a_large_sparse_guest_is_not_read() {
    const SIZE: u64 = 64 << 30;
    let new_memory = || GuestMemory::from_ranges(&[(GuestAddress(0), 64 << 30)]);
    let (Some(from), Some(to)) = (need("overcommit", new_memory()), new_memory().ok()) else {
        return;
    };
    let marks = [0, SIZE / 3, SIZE - 8].map(GuestAddress);
    marks.into_iter().for_each(|at| from.write_obj(!at.0, at).unwrap());
    let report =
        moved(Hosts::new().migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())));
    assert!(report.transfer.zeroed_bytes > SIZE - (16 << 20), "{report:?}");
    assert!(marks.iter().all(|&at| to.read_obj::<u64>(at).unwrap() == !at.0));
}

#[test]
fn many_small_regions_of_odd_lengths_arrive() {
    let regions: Vec<_> = (0..300).map(|n| (GuestAddress(n << 24), 4096 * 3 + 1)).collect();
    let [from, to] = [0, 1].map(|_| GuestMemory::from_ranges(&regions).unwrap());
    for (start, len) in regions {
        from.write_slice(&vec![start.0.to_le_bytes()[3] | 1; len], start).unwrap();
    }
    moved(Hosts::new().migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())));
    assert_same(&from, &to);
}

#[test]
fn a_zeroed_destination_is_spared_zeros_only_where_it_still_has_them() {
    for pinning in [Pinning::All, Pinning::Within(8 << 20)] {
        let (to, mut hosts) = (empty_memory(), Hosts::new());
        (hosts.source.pinning, hosts.destination.pinning) = (pinning, pinning);
        let ram = Ram::new(&to).unwrap().assume_zeroed();
        // The second guest finds the first one's bytes there.
        for from in [filled_memory(6), filled_memory(7)] {
            from.write_slice(&vec![1; 4 * MIB], GuestAddress(0)).unwrap();
            from.write_slice(&vec![0; 4 * MIB], GuestAddress(HIGH)).unwrap();
            let memory = from.clone();
            let mut guest =
                Puppet::scripted(move |_| Ok(memory.write_slice(&vec![0; MIB], GuestAddress(9))?));
            let (tracker, arriving) = (&mut BitmapTracker::new(&from), &mut Puppet::new());
            moved(hosts.migrate_into(tracker, (&from, &mut guest), (&ram, arriving)));
            assert_same(&from, &to);
        }
    }
}

#[test]
fn memory_that_a_guest_has_left_no_longer_counts_as_zeroed() {
    let (home, away, hosts) = (empty_memory(), empty_memory(), Hosts::new());
    let ram = Ram::new(&home).unwrap().assume_zeroed();
    home.write_slice(&vec![1; MIB], GuestAddress(0)).unwrap();
    std::thread::scope(|scope| {
        let (listener, destination, there) = (&hosts.listener, &hosts.destination, Ram::new(&away));
        scope.spawn(move || {
            destination.receive(listener, &there.unwrap(), &mut Puppet::new()).unwrap()
        });
        let tracker = &mut BitmapTracker::new(&home);
        hosts.source.send(hosts.address, &ram, tracker, &mut Puppet::new()).unwrap();
    });
    away.write_slice(&vec![0; MIB], GuestAddress(0)).unwrap();
    let tracker = &mut BitmapTracker::new(&away);
    moved(hosts.migrate_into(tracker, (&away, &mut Puppet::new()), (&ram, &mut Puppet::new())));
    assert_same(&away, &home);
}

#[test]
fn new_shared_memory_gets_huge_pages_where_it_is_filled_and_nowhere_else() {
    let (from, hosts) = (shared_memory(), Hosts::new());
    // Before Linux 6.7, which this tracker needs too, there are none.
    let Some(mut tracker) = userfault_tracker(&from) else { return };
    from.write_slice(&vec![1; MIB], GuestAddress(MIB as u64 / 2)).unwrap();
    from.write_obj(1_u8, GuestAddress(HIGH)).unwrap();
    // On a busy host, the kernel now and then declines to make a huge page.
    let touched = [(); 8].map(|()| {
        let to = advised_shared_memory();
        let ram = Ram::new(&to).unwrap().assume_zeroed();
        moved(hosts.migrate_into(
            &mut tracker,
            (&from, &mut Puppet::new()),
            (&ram, &mut Puppet::new()),
        ));
        let touched = touched_bytes(&to);
        assert_same(&from, &to);
        touched
    });
    if !site().0.attributes().pins() && TransparentMode::shared() == TransparentMode::Never {
        assert_eq!(touched.into_iter().max(), Some(2 * MIB + PageSize::base().bytes()));
    }

    let (to, mut guest) = (advised_shared_memory(), Puppet::writing(&from, 64));
    from.write_slice(&vec![2; REGION], GuestAddress(0)).unwrap();
    let ram = Ram::new(&to).unwrap().assume_zeroed();
    moved(hosts.migrate_into(&mut tracker, (&from, &mut guest), (&ram, &mut Puppet::new())));
    assert_same(&from, &to);
}
