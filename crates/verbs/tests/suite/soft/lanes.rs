//! Lanes, zero runs and compression.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use pageferry_verbs::memory::{FileAccess, Memory, PageSize, Pages};
use pageferry_verbs::{Access, ConnectionError, DeviceAddr, Region, SoftConfig};
use rustix::fs::{MemfdFlags, memfd_create};

use super::relay::Mode;
use super::{carry, config, eventually, failure, pair, relayed};
use crate::fixture::{Pair, assert_holds, bytes_at, noise};

const STRIPE: usize = 256 << 10;

fn memfd(len: usize) -> File {
    let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

fn register(pair: &Pair, memory: impl Into<Arc<Memory>>, addr: u64) -> Region {
    pair.server.domain.register_at(memory, DeviceAddr(addr), Access::all_remote()).unwrap()
}

#[test]
fn zero_runs_clear_every_kind_of_filled_target() {
    let len = 10 << 20;
    let on_disk = || {
        let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::io::Write::write_all(&mut file, &noise(1, len)).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        file
    };
    let in_memory = || {
        let mut file = memfd(0);
        std::io::Write::write_all(&mut file, &noise(1, len)).unwrap();
        file
    };
    let anonymous = Memory::allocate(len, Pages::Plain).unwrap();
    anonymous.write_at(0, &noise(1, len)).unwrap();
    // The files' pages are absent from the mapping, and yet not zero.
    let mapped = [FileAccess::Shared, FileAccess::Private].into_iter().flat_map(|access| {
        [on_disk(), in_memory()].map(|file| Memory::map_file(&file, 0, len, access).unwrap())
    });
    for memory in mapped.chain([anonymous]) {
        let pair = pair(&config(), &config());
        let (near, far) = (pair.client.blank(len), register(&pair, memory, 0));
        pair.client.queue_pair.write(0, near.slice(0..len - 8192), far.remote(100)).unwrap();
        pair.settle();
        let mut expected = noise(1, len);
        expected[100..][..len - 8192].fill(0);
        assert_holds(&far, 0, &expected);
        let traffic = pair.dialled.traffic();
        // The Write is not aligned, so one page of each stripe is sent.
        assert!(
            traffic.wire_bytes < ((len / STRIPE + 4) * PageSize::base().bytes()) as u64,
            "{traffic:?}"
        );
    }
}

#[test]
fn memory_that_nobody_touched_stays_unallocated_at_both_ends() {
    let (len, pair) = (64 << 20, pair(&config(), &config()));
    let [source, target] = [memfd(len), memfd(len)];
    let map = |file| Memory::map_file(file, 0, len, FileAccess::Shared).unwrap();
    let (near, far) = (
        pair.client.domain.register(map(&source), Access::empty()).unwrap(),
        register(&pair, map(&target), 0),
    );
    near.memory().write_at(len / 2, b"x").unwrap();
    for start in (0..len).step_by(1 << 20) {
        pair.client
            .queue_pair
            .write(0, near.slice(start..start + (1 << 20)), far.remote(start))
            .unwrap();
    }
    pair.settle();
    for file in [source, target] {
        assert!(std::os::unix::fs::MetadataExt::blocks(&file.metadata().unwrap()) * 512 <= 2 << 20);
    }
    assert_holds(&far, len / 2, b"x");
}

#[test]
fn a_target_that_cannot_be_backed_is_an_error_and_no_signal() {
    for len in [8, 100_000] {
        let (pair, file) = (pair(&config(), &config()), memfd(1 << 20));
        let far =
            register(&pair, Memory::map_file(&file, 0, 1 << 20, FileAccess::Shared).unwrap(), 0);
        file.set_len(0).unwrap();
        let near = pair.client.region(&noise(1, len));
        pair.client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
        assert!(
            matches!(failure(&pair.accepted), ConnectionError::Local(why) if why.contains("cannot be backed"))
        );
    }
}

/// Holds each lane in turn while `post` runs, and calls `check` before and after letting it go.
fn with_a_late_lane(test: impl Fn(&Pair, &dyn Fn())) {
    for lane in 1..=super::LANES {
        let (pair, relay) = relayed(&config());
        relay.set(lane.into(), Mode::Hold);
        test(&pair, &|| relay.set_all(Mode::Pass));
    }
}

#[test]
fn last_bytes_and_sends_wait_for_a_late_lane() {
    with_a_late_lane(|pair @ Pair { client, server, .. }, release| {
        let near = client.region(&vec![1; 4 * STRIPE]);
        let far = register(pair, Memory::allocate(4 * STRIPE, Pages::Plain).unwrap(), 0);
        let note = server.blank(8);
        server.queue_pair.receive(0, note.whole()).unwrap();
        for (start, end) in [(0, 2 * STRIPE), (2 * STRIPE, 3 * STRIPE), (3 * STRIPE, 4 * STRIPE)] {
            client.queue_pair.write(0, near.slice(start..end), far.remote(start)).unwrap();
        }
        client.queue_pair.send(0, near.slice(0..8)).unwrap();

        // The other lane does run ahead.
        eventually(|| {
            [3, 4]
                .iter()
                .any(|stripe| bytes_at(&far, stripe * STRIPE - 100..stripe * STRIPE)[0] == 1)
        });
        std::thread::sleep(Duration::from_millis(20));
        (2..=4).for_each(|stripe| assert_holds(&far, stripe * STRIPE - 8, &[0; 8]));
        assert_eq!(server.receives.poll().unwrap(), None);
        release();
        server.received();
        assert_holds(&far, 0, &vec![1; 4 * STRIPE]);
    });
}

#[test]
fn writes_before_a_faulty_one_arrive_over_a_late_lane() {
    for fault_is_local in [true, false] {
        with_a_late_lane(|pair @ Pair { client, server, .. }, release| {
            let bytes = noise(1, STRIPE / 8);
            let near = client.region(&bytes);
            let far = register(pair, Memory::allocate(2 * STRIPE, Pages::Plain).unwrap(), 0);
            let unwritable = server.domain.allocate(STRIPE, Access::LOCAL_WRITE).unwrap();
            for stripe in 0..2 {
                client.queue_pair.write(0, near.whole(), far.remote(stripe * STRIPE)).unwrap();
                client.sent();
            }
            let from = if fault_is_local { near.slice(0..STRIPE) } else { near.whole() };
            client.queue_pair.write(0, from, unwritable.remote(0)).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            release();
            failure(&pair.accepted);
            (0..2).for_each(|stripe| assert_holds(&far, stripe * STRIPE, &bytes));
        });
    }
}

#[test]
fn writes_through_aliased_keys_keep_their_order() {
    for same_mapping in [true, false] {
        with_a_late_lane(|pair @ Pair { client, .. }, release| {
            let file = memfd(STRIPE);
            let map = || Arc::new(Memory::map_file(&file, 0, STRIPE, FileAccess::Shared).unwrap());
            let memory = if same_mapping {
                Arc::new(Memory::allocate(STRIPE, Pages::Plain).unwrap())
            } else {
                map()
            };
            // Neighbouring stripes, and so different lanes.
            let keys = [
                register(pair, memory.clone(), 0),
                register(pair, if same_mapping { memory } else { map() }, STRIPE as u64),
            ];
            let sources = [1, 2].map(|seed| client.region(&noise(seed, STRIPE)));
            for (source, key) in sources.iter().zip(&keys) {
                client.queue_pair.write(0, source.whole(), key.remote(0)).unwrap();
            }
            std::thread::sleep(Duration::from_millis(50));
            release();
            pair.settle();
            assert_holds(&keys[0], 0, &noise(2, STRIPE));
        });
    }
}

#[test]
fn a_scatter_list_is_one_region() {
    let (pair, page) = (pair(&config(), &config()), PageSize::base().bytes());
    let buffers =
        [3, 100, 1].map(|pages| Arc::new(Memory::allocate(pages * page, Pages::Plain).unwrap()));
    let list = Memory::scatter(&buffers.clone().map(Into::into), PageSize::base(), 0).unwrap();
    let (far, bytes) = (register(&pair, list, 0), noise(1, 104 * page));
    let near = pair.client.region(&bytes);
    pair.client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    pair.settle();
    let mut last = vec![0; page];
    buffers[2].read_at(0, &mut last).unwrap();
    assert!(last == bytes[103 * page..]);
    assert_holds(&far, 0, &bytes);
}

#[test]
fn any_two_wishes_for_lanes_agree() {
    for (client, server) in [(0, 4), (16, 1), (16, 16)] {
        let [client, server] =
            [client, server].map(|lanes| SoftConfig { lanes: Some(lanes), ..config() });
        carry(&pair(&client, &server), &noise(1, 5 << 20));
    }
}

#[test]
fn a_slow_link_gets_compressed_what_shrinks() {
    if !super::process::is_behind_slow_link() {
        return;
    }
    let pair = pair(&config(), &config());
    let mut bytes = noise(1, 24 << 20);
    bytes[..20 << 20].iter_mut().for_each(|byte| *byte &= 1);
    bytes[15 << 20..][..100_000].fill(0);
    carry(&pair, &bytes);
    let traffic = pair.dialled.traffic();
    assert!(traffic.compression_saved_bytes > 5 << 20, "{traffic:?}");
    let accounted = traffic.wire_bytes + traffic.zero_bytes + traffic.compression_saved_bytes;
    assert!((traffic.payload_bytes..traffic.payload_bytes + 20_000).contains(&accounted));
}
