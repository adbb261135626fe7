//! However a device spreads its work, the program sees one ordered queue.

use std::thread;

use pageferry_verbs::{Completed, Data, Operation, Request, RequestFlags};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::fixture::{End, Pair, assert_holds, device, noise};

const ROOM: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Write,
    Read,
    Send,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    kind: Kind,
    from: usize,
    to: usize,
    len: usize,
}

fn step() -> impl Strategy<Value = Step> {
    let kind = prop_oneof![8 => Just(Kind::Write), 1 => Just(Kind::Read), 1 => Just(Kind::Send)];
    let len = prop_oneof![1..200usize, 4000..40_000usize, 100_000..ROOM / 2];
    // Half of them end near one of a few stripe boundaries, where tails are overwritten.
    let end = prop_oneof![
        ROOM / 2..ROOM,
        (4..8usize, 0..160usize).prop_map(|(stripe, by)| (stripe << 18) + by - 80)
    ];
    (kind, 0..ROOM / 2, end, len).prop_map(|(kind, from, end, len)| Step {
        kind,
        from,
        to: end.saturating_sub(len),
        len,
    })
}

/// Noise with stretches of zero pages.
fn holey(seed: u64) -> Vec<u8> {
    let (mut bytes, mut random) = (noise(seed, ROOM), fastrand::Rng::with_seed(seed));
    for _ in 0..12 {
        let start = random.usize(..ROOM);
        bytes[start..ROOM.min(start + (4096 << random.u8(..7)))].fill(0);
    }
    bytes
}

proptest! {
    #![proptest_config(Config { cases: if crate::fixture::is_soft() { 64 } else { 4 }, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn overlapping_requests_equal_a_sequential_model(seed: u64, steps in prop::collection::vec(step(), 1..100)) {
        let pair = Pair::new();
        let Pair { client, server, .. } = &pair;
        let (source, mut model) = (holey(seed), noise(!seed, ROOM));
        let (near, far) = (client.region(&source), server.region(&model));
        let sends = steps.iter().filter(|step| matches!(step.kind, Kind::Send));
        for step in sends.clone() {
            server.queue_pair.receive(0, far.slice(step.to..step.to + step.len)).unwrap();
        }

        let (mut reads, siw) = (Vec::new(), crate::fixture::is_siw());
        for &Step { kind, from, to, len } in &steps {
            let (operation, slice) = match kind {
                Kind::Write => (Operation::Write { to: far.remote(to), immediate: None }, near.slice(from..from + len)),
                Kind::Send => (Operation::Send { immediate: None }, near.slice(from..from + len)),
                Kind::Read => {
                    reads.push((client.blank(len), model[to..to + len].to_vec()));
                    (Operation::Read { from: far.remote(to) }, reads[reads.len() - 1].0.whole())
                }
            };
            // On a NIC only a fence keeps a later request from changing what a Read returns.
            let mut flags = RequestFlags::SIGNALLED;
            if !matches!(kind, Kind::Read) {
                flags.set(RequestFlags::FENCE, seed % 2 == 0 || !crate::fixture::is_soft());
                model[to..to + len].copy_from_slice(&source[from..from + len]);
            }
            client.queue_pair.post(&Request { id: 0, operation, data: Data::Registered(&[slice]), flags }).unwrap();
            if matches!(kind, Kind::Read) && siw {
                while client.sent().kind != Completed::Read {}
            }
        }

        sends.for_each(|step| assert_eq!(server.received().len as usize, step.len));
        pair.settle();
        assert_holds(&far, 0, &model);
        reads.iter().for_each(|(sink, expected)| assert_holds(sink, 0, expected));
    }
}

#[test]
fn a_send_completes_before_the_reply_to_it() {
    if !crate::fixture::is_soft() {
        return println!("only the soft device promises this; rxe and siw do not keep it");
    }
    let shared_queue = || {
        End::with(&device(), |config, _| {
            config.receive_completions = config.send_completions.clone()
        })
    };
    let Pair { client, server, .. } = &Pair::of(shared_queue(), shared_queue());
    let rounds = 100_000;
    let (near, far, target) =
        (client.region(&noise(1, 100_000)), server.blank(100_000), server.blank(100_000));
    server.queue_pair.receive(0, far.whole()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..rounds {
                assert_eq!(server.sent().kind, Completed::Receive);
                server.queue_pair.receive(0, far.whole()).unwrap();
                server.queue_pair.send(0, far.slice(0..1)).unwrap();
                assert_eq!(server.sent().kind, Completed::Send);
            }
        });
        for round in 0..rounds {
            client.queue_pair.receive(0, near.slice(0..1)).unwrap();
            // Some are too long to complete at once, or stand behind a Write that is.
            let (behind_write, len) = (round % 16 == 0, if round % 16 == 8 { 100_000 } else { 8 });
            if behind_write {
                client.queue_pair.write(0, near.whole(), target.remote(0)).unwrap();
            }
            client.queue_pair.send(0, near.slice(0..len)).unwrap();
            if behind_write {
                assert_eq!(client.sent().kind, Completed::Write);
            }
            assert_eq!(
                [client.sent().kind, client.sent().kind],
                [Completed::Send, Completed::Receive]
            );
        }
    });
}
