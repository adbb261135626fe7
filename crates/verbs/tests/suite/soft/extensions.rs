//! Credits, immediate data and atomics; and plain iWARP without them.

use std::time::Duration;

use pageferry_verbs::{
    Access, Completed, Data, Error, LocalSlice, Operation, QueuePair, Request, RequestFlags,
    SoftConfig, Status,
};

use super::{carry, config, end, pair};
use crate::fixture::{PATIENCE, Pair, assert_holds, noise};

fn plain() -> SoftConfig {
    SoftConfig { extensions: false, ..config() }
}

fn post(queue_pair: &QueuePair, operation: Operation, slice: LocalSlice) -> Result<(), Error> {
    queue_pair.post(&Request {
        id: 0,
        operation,
        data: Data::Registered(&[slice]),
        flags: RequestFlags::SIGNALLED,
    })
}

#[test]
fn every_mix_of_extensions_and_crc_carries_data() {
    let with_crc = |config| SoftConfig { crc: true, ..config };
    for (client, server) in
        [(plain(), config()), (config(), with_crc(plain())), (with_crc(config()), config())]
    {
        let pair = pair(&client, &server);
        carry(&pair, &noise(1, 1 << 20));
        carry(&pair, &vec![0; 1 << 20]);
        assert_eq!(pair.dialled.traffic().zero_bytes, 0);
    }
}

#[test]
fn ipv6_works() {
    let pair =
        Pair::through(end(&config()), end(&config()), "[::1]:0".parse().unwrap(), |addr| addr);
    carry(&pair, &noise(1, 1 << 20));
    assert!(pair.accepted.peer_addr().is_ipv6());
}

#[test]
fn an_early_send_waits_for_its_receive_however_long() {
    for config in [config(), plain()] {
        let config = SoftConfig { stall_timeout: Duration::from_millis(800), ..config };
        let Pair { client, server, .. } = &pair(&config, &config);
        // The responder speaks first, as QEMU's destination does.
        let (from, into) = (server.region(b"early"), client.blank(8));
        server.queue_pair.send(0, from.whole()).unwrap();
        std::thread::sleep(Duration::from_secs(1));
        client.queue_pair.receive(0, into.whole()).unwrap();
        assert_eq!(client.received().len, 5);
        assert_holds(&into, 0, b"early");
        server.sent();
    }
}

#[test]
fn a_waiting_send_holds_up_no_read_response() {
    let Pair { client, server, .. } = &pair(&config(), &config());
    let (data, sink) = (server.region(b"abc"), client.blank(3));
    server.queue_pair.send(0, data.whole()).unwrap();
    client.queue_pair.read(0, sink.whole(), data.remote(0)).unwrap();
    client.sent();
    assert_holds(&sink, 0, b"abc");
    assert_eq!(server.sends.poll().unwrap(), None);
}

#[test]
fn immediate_values_arrive_behind_their_data() {
    let Pair { client, server, .. } = &pair(&config(), &config());
    for len in [0, 10, 16 << 10, 256 << 10, (256 << 10) + 1, 1 << 20] {
        let bytes = noise(len as u64, len);
        let (near, far) = (client.region(&[&bytes[..], &[0]].concat()), server.blank(2 * len + 1));
        server.queue_pair.post_receive(1, &[]).unwrap();
        server.queue_pair.receive(2, far.slice(len..2 * len)).unwrap();
        post(
            &client.queue_pair,
            Operation::Write { to: far.remote(0), immediate: Some(7) },
            near.slice(0..len),
        )
        .unwrap();
        post(&client.queue_pair, Operation::Send { immediate: Some(8) }, near.slice(0..len))
            .unwrap();
        for (kind, immediate, offset) in
            [(Completed::ReceiveWrite, 7, 0), (Completed::Receive, 8, len)]
        {
            let got = server.received();
            assert_eq!((got.kind, got.immediate, got.len as usize), (kind, Some(immediate), len));
            assert_holds(&far, offset, &bytes);
            client.sent();
        }
    }
}

#[test]
fn atomics_return_the_old_value_and_follow_earlier_writes() {
    let Pair { client, server, .. } = &pair(&config(), &config());
    let far =
        server.domain.allocate(1 << 20, Access::all_remote() | Access::REMOTE_ATOMIC).unwrap();
    let (fives, old, at) =
        (client.region(&5u64.to_ne_bytes().repeat(1 << 17)), client.blank(8), far.remote(1 << 19));
    client.queue_pair.write(0, fives.whole(), far.remote(0)).unwrap();
    client.sent();
    for (operation, expected) in [
        (Operation::FetchAdd { at, add: 2 }, 5u64),
        (Operation::CompareSwap { at, expected: 5, new: 1 }, 7),
        (Operation::CompareSwap { at, expected: 7, new: 9 }, 7),
        (Operation::FetchAdd { at, add: 0 }, 9),
    ] {
        post(&client.queue_pair, operation, old.whole()).unwrap();
        client.sent();
        assert_holds(&old, 0, &expected.to_ne_bytes());
    }
}

#[test]
fn a_refused_atomic_says_why() {
    let atomic = Access::LOCAL_WRITE | Access::REMOTE_ATOMIC;
    for (region, allowed, offset, status) in [
        (atomic, atomic, 4, Status::RemoteInvalidRequest),
        (Access::all_remote(), atomic, 0, Status::RemoteAccess),
        (atomic, Access::all_remote(), 0, Status::RemoteAccess),
    ] {
        let Pair { client, server, .. } = &pair(&config(), &config());
        let (far, old) = (server.domain.allocate(16, region).unwrap(), client.blank(8));
        server.queue_pair.allow(allowed).unwrap();
        post(
            &client.queue_pair,
            Operation::FetchAdd { at: far.remote(offset), add: 1 },
            old.whole(),
        )
        .unwrap();
        assert_eq!(client.sends.wait(PATIENCE).unwrap().status, status);
        assert_holds(&far, 0, &[0; 16]);
    }
}

#[test]
fn a_plain_peer_is_sent_nothing_that_it_lacks() {
    let pair = pair(&config(), &plain());
    let near = pair.client.blank(8);
    let refused =
        post(&pair.client.queue_pair, Operation::Send { immediate: Some(1) }, near.whole());
    assert!(matches!(refused, Err(Error::Unsupported(_))));
}
