//! What not every device can do works where its attributes say so, and is refused elsewhere.

use pageferry_verbs::{
    Abilities, Access, Completed, Data, Error, Operation, QueuePairState, Request, RequestFlags,
    Status,
};

use crate::fixture::{End, PATIENCE, Pair, assert_holds, bytes_at, device, noise};

fn has(ability: Abilities) -> bool {
    device().attributes().abilities.contains(ability)
}

/// Whether the test goes on. Without `ability`, `outcome` has to be a refusal.
#[track_caller]
fn is_able<T>(ability: Abilities, outcome: &Result<T, Error>) -> bool {
    match outcome {
        Ok(_) => assert!(has(ability)),
        Err(error) => assert!(!has(ability) && matches!(error, Error::Unsupported(_)), "{error}"),
    }
    outcome.is_ok()
}

#[test]
fn immediate_values_arrive_as_they_were_sent() {
    let Pair { client, server, .. } = &Pair::new();
    let (far, immediate) = (server.blank(8), Some(0x0102_0304));
    server.queue_pair.post_receive(0, &[]).unwrap();
    let operation = Operation::Write { to: far.remote(0), immediate };
    let request =
        Request { id: 0, operation, data: Data::Inline(b"data"), flags: RequestFlags::empty() };
    if is_able(Abilities::IMMEDIATES, &client.queue_pair.post(&request)) {
        let received = server.received();
        assert_eq!((received.kind, received.immediate), (Completed::ReceiveWrite, immediate));
        assert_holds(&far, 0, b"data");
    }
}

#[test]
fn atomics_return_the_old_value() {
    let Pair { client, server, .. } = &Pair::new();
    let far = server.domain.allocate(8, Access::LOCAL_WRITE | Access::REMOTE_ATOMIC).unwrap();
    let (old, at) = (client.blank(8), far.remote(0));
    let swap = Operation::CompareSwap { at, expected: 5, new: 9 };
    for (operation, before, after) in
        [(Operation::FetchAdd { at, add: 5 }, 0_u64, 5_u64), (swap, 5, 9)]
    {
        let slices = [old.whole()];
        let (data, flags) = (Data::Registered(&slices), RequestFlags::SIGNALLED);
        if is_able(
            Abilities::ATOMICS,
            &client.queue_pair.post(&Request { id: 0, operation, data, flags }),
        ) {
            client.sent();
            assert_holds(&old, 0, &before.to_ne_bytes());
            assert_holds(&far, 0, &after.to_ne_bytes());
        }
    }
}

#[test]
fn an_early_send_waits_for_its_receive_or_ends_the_connection() {
    let Pair { client, server, accepted, .. } = &Pair::new();
    let (near, far) = (client.region(b"early"), server.blank(8));
    client.queue_pair.send(0, near.whole()).unwrap();
    if !has(Abilities::EARLY_SENDS) {
        return assert!(!matches!(
            accepted.wait_ended(crate::fixture::PATIENCE),
            Err(Error::TimedOut(_))
        ));
    }
    std::thread::sleep(std::time::Duration::from_millis(100));
    server.queue_pair.receive(0, far.whole()).unwrap();
    assert_eq!(server.received().len, 5);
}

#[test]
fn a_queue_pair_connects_again_after_a_reset() {
    let Pair { client, server, .. } = Pair::new();
    if [&client, &server].iter().all(|end| is_able(Abilities::RESET, &end.queue_pair.reset())) {
        assert_eq!(client.queue_pair.state(), QueuePairState::Idle);
        Pair::of(client, server).settle();
    }
}

#[test]
fn queue_pairs_connect_by_hand() {
    let (client, server) = (End::new(&device()), End::new(&device()));
    for (end, peer) in [(&client, &server), (&server, &client)] {
        let gids = peer.domain.device().gids();
        if !is_able(Abilities::CONNECT_BY_HAND, &gids) {
            return;
        }
        end.queue_pair.connect_by_hand(gids.unwrap()[0], peer.queue_pair.number()).unwrap();
    }
    let (near, far) = (client.region(b"by hand"), server.blank(7));
    server.queue_pair.receive(0, far.whole()).unwrap();
    client.queue_pair.send(0, near.whole()).unwrap();
    server.received();
    assert_holds(&far, 0, b"by hand");
    client.sent();

    // As on InfiniBand, Writes that have completed are in place, and a refused one says so.
    let mut model = vec![0; 3 << 20];
    let (near, far) = (client.region(&noise(1, model.len())), server.blank(model.len()));
    for round in 0..10 {
        let lengths = [1 << 20, 100, 70_000, 5000, 300_000, 8];
        for (index, len) in lengths.into_iter().enumerate() {
            let (from, to) = (round * 1009 + index * 77, round * 50_000 + index * 3);
            client.queue_pair.write(0, near.slice(from..from + len), far.remote(to)).unwrap();
            model[to..to + len].copy_from_slice(&bytes_at(&near, from..from + len));
        }
        for _ in lengths {
            client.sent();
        }
        assert_holds(&far, 0, &model);
    }
    client.queue_pair.write(0, near.slice(0..8), far.remote(model.len())).unwrap();
    assert_eq!(client.sends.wait(PATIENCE).unwrap().status, Status::RemoteAccess);
}
