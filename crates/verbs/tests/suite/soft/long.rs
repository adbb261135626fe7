//! Long Sends, and long answers to Reads, on the lanes of a large host.

use std::time::Duration;

use pageferry_iwarp::lane::STRIPE;
use pageferry_verbs::{Data, Error, Operation, Request, RequestFlags, SoftConfig, Status};

use super::relay::Mode;
use super::{config, pair, relayed};
use crate::fixture::{PATIENCE, Pair, assert_holds, noise};

const LEN: usize = 7 * STRIPE + 5;

fn wide() -> SoftConfig {
    SoftConfig { lanes: Some(5), ..config() }
}

/// Noise with zero pages across a stripe's end.
fn content(seed: u64) -> Vec<u8> {
    let mut bytes = noise(seed, LEN);
    bytes[STRIPE / 2..2 * STRIPE].fill(0);
    bytes
}

#[test]
fn both_wait_for_a_late_lane_and_fill_a_scattered_buffer() {
    for is_read in [true, false] {
        let (Pair { client, server, dialled: _dialled, accepted: _accepted }, relay) =
            relayed(&wide());
        let (from, into) = if is_read { (&server, &client) } else { (&client, &server) };
        let bytes = content(1);
        let (source, sink) = (from.region(&bytes), into.region(&noise(2, LEN)));
        let cut = STRIPE + 100;
        let slices = [sink.slice(LEN - cut..LEN), sink.slice(0..LEN - cut)];
        relay.set(3, Mode::Hold);
        let (operation, data) = if is_read {
            (Operation::Read { from: source.remote(0) }, &slices[..])
        } else {
            server.queue_pair.post_receive(0, &slices).unwrap();
            (Operation::Send { immediate: Some(9) }, &[source.whole()][..])
        };
        let (data, flags) = (Data::Registered(data), RequestFlags::SIGNALLED);
        client.queue_pair.post(&Request { id: 0, operation, data, flags }).unwrap();

        let queue = if is_read { &client.sends } else { &server.receives };
        assert!(matches!(queue.wait(Duration::from_millis(100)), Err(Error::TimedOut(_))));
        relay.set_all(Mode::Pass);
        let done = queue.wait(PATIENCE).unwrap().check().unwrap();
        assert_eq!((done.len as usize, done.immediate), (LEN, (!is_read).then_some(9)));
        assert_holds(&sink, LEN - cut, &bytes[..cut]);
        assert_holds(&sink, 0, &bytes[cut..]);
    }
}

#[test]
fn both_ends_read_write_and_send_at_once() {
    let Pair { client, server, .. } = &pair(&wide(), &wide());
    let ends = [client, server];
    let sources = [0, 1].map(|side| ends[side].region(&content(side as u64)));
    let sinks = ends.map(|end| [(); 3].map(|()| end.blank(LEN)));
    std::thread::scope(|scope| {
        for (here, there) in [(0, 1), (1, 0)] {
            let (end, sources, sinks) = (ends[here], &sources, &sinks);
            scope.spawn(move || {
                let queue_pair = &end.queue_pair;
                for round in 0..20 {
                    // Short ones in between take the first stream.
                    let len = if round % 3 == 0 { 100 } else { LEN };
                    queue_pair.receive(0, sinks[here][0].whole()).unwrap();
                    queue_pair
                        .read(0, sinks[here][1].slice(0..len), sources[there].remote(0))
                        .unwrap();
                    queue_pair.send(0, sources[here].slice(0..len)).unwrap();
                    queue_pair
                        .write(0, sources[here].slice(0..len), sinks[there][2].remote(0))
                        .unwrap();
                }
                queue_pair.post_receive(0, &[]).unwrap();
                queue_pair.send(0, sources[here].slice(0..0)).unwrap();
                (0..61).for_each(|_| _ = end.sent());
                (0..21).for_each(|_| _ = end.received());
                sinks[here].iter().for_each(|sink| assert_holds(sink, 0, &content(there as u64)));
            });
        }
    });
}

#[test]
fn a_send_that_is_too_long_changes_nothing() {
    let Pair { client, server, .. } = &pair(&wide(), &wide());
    let (source, sink) = (client.region(&content(1)), server.blank(LEN));
    server.queue_pair.receive(0, sink.slice(0..LEN - 1)).unwrap();
    client.queue_pair.send(0, source.whole()).unwrap();
    assert_eq!(server.receives.wait(PATIENCE).unwrap().status, Status::LocalLength);
    assert_holds(&sink, 0, &vec![0; LEN]);
}
