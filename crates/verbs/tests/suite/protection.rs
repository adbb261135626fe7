//! A wrong key, domain, right or range ends the connection, and touches no memory.

use pageferry_verbs::{Access, Error, QueuePairState, Region, RemoteAddr, RemoteKey, Status};

use crate::fixture::{PATIENCE, Pair, assert_holds, is_siw, noise};

/// Returns a place that is wrong for an access of the given length, and the region behind it.
type Trap = fn(&Pair, usize) -> (RemoteAddr, Region);

const TRAPS: [(&str, Trap); 6] = [
    ("unknown key", |pair, len| {
        let region = pair.server.blank(len);
        (RemoteAddr { key: RemoteKey(region.remote_key().0 ^ 0x5500), ..region.remote(0) }, region)
    }),
    ("key of another domain", |pair, len| {
        let region = pair
            .server
            .domain
            .device()
            .domain()
            .unwrap()
            .allocate(len, Access::all_remote())
            .unwrap();
        (region.remote(0), region)
    }),
    ("no remote access", |pair, len| {
        let region = pair.server.domain.allocate(len, Access::LOCAL_WRITE).unwrap();
        (region.remote(0), region)
    }),
    ("past the end", |pair, len| {
        let region = pair.server.blank(len);
        (region.remote(len), region)
    }),
    ("address that wraps", |pair, len| {
        let region = pair.server.blank(len);
        (RemoteAddr { addr: pageferry_verbs::DeviceAddr(u64::MAX - 3), ..region.remote(0) }, region)
    }),
    ("deregistered", |pair, len| {
        let gone = pair.server.blank(len);
        (
            gone.remote(0),
            pair.server.domain.register(gone.memory().clone(), Access::LOCAL_WRITE).unwrap(),
        )
    }),
];

#[test]
fn a_refused_write_changes_nothing() {
    for (name, trap) in TRAPS {
        for (len, zeros) in [(16, false), (300_000, false), (300_000, true)] {
            let pair = Pair::new();
            let ((place, region), before) = (trap(&pair, len), noise(1, len));
            region.memory().write_at(0, &before).unwrap();
            let (near, spare) = (
                pair.client.region(&if zeros { vec![0; len] } else { noise(2, len) }),
                pair.client.blank(1),
            );
            pair.client.queue_pair.receive(0, spare.whole()).unwrap();
            pair.client.queue_pair.write(0, near.whole(), place).unwrap();
            assert_eq!(
                pair.client.receives.wait(PATIENCE).unwrap().status,
                Status::Flushed,
                "{name}"
            );
            assert_holds(&region, 0, &before);
        }
    }
}

#[test]
fn a_refused_read_returns_nothing() {
    for (name, trap) in TRAPS {
        if name == "no remote access" && is_siw() {
            continue;
        }
        let pair = Pair::new();
        let (place, region) = trap(&pair, 100);
        region.memory().write_at(0, &noise(1, 100)).unwrap();
        let sink = pair.client.blank(100);
        pair.client.queue_pair.read(0, sink.whole(), place).unwrap();
        assert_ne!(pair.client.sends.wait(PATIENCE).unwrap().status, Status::Success, "{name}");
        assert_holds(&sink, 0, &[0; 100]);
    }
}

#[test]
fn a_write_over_the_edge_stops_at_the_region() {
    for len in [16, 100_000] {
        let pair = Pair::new();
        let whole = pair.server.blank(3 * len);
        let middle = pageferry_verbs::memory::Memory::slice(whole.memory(), len, len).unwrap();
        let middle = pair.server.domain.register(middle, Access::all_remote()).unwrap();
        let near = pair.client.region(&noise(1, len));
        pair.client.queue_pair.receive(0, near.whole()).unwrap();
        pair.client.queue_pair.write(0, near.whole(), middle.remote(1)).unwrap();
        assert_eq!(pair.client.receives.wait(PATIENCE).unwrap().status, Status::Flushed);
        assert_holds(&whole, 2 * len, &vec![0; len]);
    }
}

#[test]
fn a_bad_local_slice_fails_its_request_and_flushes_the_next() {
    let Pair { client, server, .. } = &Pair::new();
    let (near, far) = (client.blank(8), server.blank(16));
    client.queue_pair.write(1, near.slice(0..9), far.remote(0)).unwrap();
    assert_ne!(client.sends.wait(PATIENCE).unwrap().status, Status::Success);
    let posted = client.queue_pair.write(2, near.whole(), far.remote(0));
    if client.domain.device().attributes().transport == pageferry_verbs::Transport::Iwarp {
        return assert_eq!(posted.unwrap_err().errno(), libc::ENOTCONN);
    }
    posted.unwrap();
    let next = client.sends.wait(PATIENCE).unwrap();
    assert_eq!(
        (next.id, next.status, client.queue_pair.state()),
        (2, Status::Flushed, QueuePairState::Error)
    );
}

#[test]
fn a_send_longer_than_its_receive_fails_it() {
    let Pair { client, server, .. } = &Pair::new();
    let (near, far) = (client.region(&noise(1, 9)), server.blank(16));
    server.queue_pair.receive(0, far.slice(0..8)).unwrap();
    client.queue_pair.send(0, near.whole()).unwrap();
    assert_ne!(server.receives.wait(PATIENCE).unwrap().status, Status::Success);
    assert_holds(&far, 8, &[0; 8]);
}

#[test]
fn remote_write_access_needs_local_write_access() {
    let refused = crate::fixture::device().domain().unwrap().allocate(8, Access::REMOTE_WRITE);
    assert!(matches!(refused, Err(Error::Invalid(_))));
}

#[test]
fn memory_stands_still_once_its_region_is_dropped() {
    if is_siw() {
        return println!("on a live connection, siw finishes the frame that it is placing");
    }
    for round in 0..20 {
        let Pair { client, server, .. } = &Pair::new();
        let len = 1 << 20;
        let (sources, far) =
            ([1, 2].map(|seed| client.region(&noise(seed, len))), server.blank(len));
        let (memory, place) = (far.memory().clone(), far.remote(0));
        let snapshot = || {
            let mut bytes = vec![0; len];
            memory.read_at(0, &mut bytes).unwrap();
            bytes
        };
        let at_release = std::thread::scope(|scope| {
            scope.spawn(|| {
                for source in sources.iter().cycle() {
                    client.queue_pair.write(0, source.whole(), place).unwrap();
                    if client.sends.wait(PATIENCE).unwrap().status != Status::Success {
                        break;
                    }
                }
            });
            std::thread::sleep(std::time::Duration::from_micros(round * 150));
            drop(far);
            snapshot()
        });
        assert!(at_release == snapshot());
    }
}
