//! Sends, Writes and Reads move the right bytes, and complete as the verbs say.

use pageferry_verbs::{Completed, Data, Error, Operation, Request, RequestFlags, Wake};

use crate::fixture::{End, PATIENCE, Pair, assert_holds, device, is_siw, noise};

/// Around every size at which a device changes its ways: a tail, an MTU, a page, a frame, a stripe.
const SIZES: [usize; 10] = [1, 64, 1024, 4096, 8192, 32 << 10, 64704, 65536, 256 << 10, 3 << 20];

#[test]
fn every_size_is_written_read_and_sent_intact() {
    let pair = Pair::new();
    let Pair { client, server, .. } = &pair;
    let room = 2 + SIZES[SIZES.len() - 1] + 2;
    let (near, echo, far) = (client.blank(room), client.blank(room), server.blank(room));
    for len in SIZES.into_iter().flat_map(|size| [size - 1, size, size + 1]) {
        let fresh = |seed| {
            let bytes = noise(len as u64 + seed, len);
            near.memory().write_at(0, &bytes).unwrap();
            far.memory().write_at(0, &vec![0xee; len + 2]).unwrap();
            [&[0xee], &bytes[..], &[0xee]].concat()
        };

        let expected = fresh(0);
        client.queue_pair.write(1, near.slice(0..len), far.remote(1)).unwrap();
        client.queue_pair.read(2, echo.slice(0..len), far.remote(1)).unwrap();
        assert_eq!([client.sent().kind, client.sent().kind], [Completed::Write, Completed::Read]);
        assert_holds(&far, 0, &expected);
        assert_holds(&echo, 0, &expected[1..=len]);

        let expected = fresh(1 << 32);
        server.queue_pair.receive(3, far.slice(1..len + 2)).unwrap();
        client.queue_pair.send(4, near.slice(0..len)).unwrap();
        let received = server.received();
        assert_eq!((received.id, received.len as usize, client.sent().id), (3, len, 4));
        assert_holds(&far, 0, &expected);
    }
}

#[test]
fn slices_are_gathered_and_scattered_in_order() {
    let pair = Pair::new();
    let Pair { client, server, .. } = &pair;
    for unit in [5, 300_000] {
        let bytes = noise(1, 4 * unit);
        let (near, far) = (client.region(&bytes), server.blank(8 * unit));
        let from = [near.slice(3 * unit..4 * unit), near.slice(0..2 * unit)];
        let expected = [&bytes[3 * unit..], &bytes[..2 * unit]].concat();
        let post = |operation| {
            let (data, flags) = (Data::Registered(&from), RequestFlags::SIGNALLED);
            client.queue_pair.post(&Request { id: 0, operation, data, flags }).unwrap();
        };

        server
            .queue_pair
            .post_receive(0, &[far.slice(3 * unit..4 * unit + 1), far.slice(0..2 * unit)])
            .unwrap();
        post(Operation::Write { to: far.remote(5 * unit), immediate: None });
        post(Operation::Send { immediate: None });
        assert_eq!(server.received().len as usize, 3 * unit);
        assert_holds(&far, 5 * unit, &expected);
        assert_holds(&far, 3 * unit, &expected[..=unit]);
        assert_holds(&far, 0, &expected[unit + 1..]);
        client.sent();
        client.sent();
    }
}

#[test]
fn inline_data_is_copied_while_posting() {
    let Pair { client, server, .. } = &Pair::new();
    let far = server.blank(64);
    server.queue_pair.receive(0, far.whole()).unwrap();
    let mut bytes = *b"inline";
    let (operation, flags) = (Operation::Send { immediate: None }, RequestFlags::SIGNALLED);
    client
        .queue_pair
        .post(&Request { id: 0, operation, data: Data::Inline(&bytes), flags })
        .unwrap();
    bytes.fill(0);
    assert_eq!(server.received().len, 6);
    assert_holds(&far, 0, b"inline");
}

#[test]
fn a_full_queue_takes_the_request_after_one_poll() {
    let client = End::with(&device(), |config, _| config.send_depth = 8);
    let Pair { client, server, .. } = &Pair::of(client, End::new(&device()));
    let (near, far) = (client.blank(8), server.blank(8));
    let write = |id| client.queue_pair.write(id, near.whole(), far.remote(0));
    let taken = (0..1000).take_while(|&id| write(id).is_ok()).count();
    if !crate::fixture::is_soft() {
        // rxe and siw free a place when its request is done, whether it has been polled or not.
        assert!(taken >= 8);
        (0..taken).for_each(|_| _ = client.sent());
        return write(0).unwrap();
    }
    assert!((8..1000).contains(&taken));
    assert!(matches!(write(0), Err(Error::QueueFull)));
    assert_eq!(client.sent().id, 0);
    write(0).unwrap();
}

#[test]
fn only_signalled_requests_complete() {
    let Pair { client, server, .. } = &Pair::new();
    let (near, far) = (client.blank(8), server.blank(8));
    // Many times the queue's depth, so each completion must free the places before it.
    for id in 0..1000 {
        let signalled = id % 100 == 99;
        let flags = if signalled { RequestFlags::SIGNALLED } else { RequestFlags::empty() };
        let operation = Operation::Write { to: far.remote(0), immediate: None };
        client
            .queue_pair
            .post(&Request { id, operation, data: Data::Registered(&[near.whole()]), flags })
            .unwrap();
        if signalled {
            assert_eq!(client.sent().id, id);
        }
    }
    assert_eq!(client.sends.poll().unwrap(), None);
}

#[test]
fn an_armed_queue_announces_one_later_completion() {
    if is_siw() {
        return println!("siw never announces a receive as solicited");
    }
    let Pair { client, server, .. } = &Pair::new();
    let (near, far) = (client.blank(8), server.blank(8));
    let channel = server.receives.channel();
    let exchange = |flags| {
        server.queue_pair.receive(0, far.whole()).unwrap();
        let slices = [near.whole()];
        let (operation, data) = (Operation::Send { immediate: None }, Data::Registered(&slices));
        client.queue_pair.post(&Request { id: 0, operation, data, flags }).unwrap();
        while server.receives.poll().unwrap().is_none() {
            std::thread::yield_now();
        }
    };

    server.receives.arm(Wake::Solicited).unwrap();
    exchange(RequestFlags::empty());
    assert_eq!(channel.try_next().unwrap(), None);
    exchange(RequestFlags::SOLICITED);
    assert_eq!(channel.next(PATIENCE).unwrap(), 0);
    exchange(RequestFlags::SOLICITED);
    assert_eq!(channel.try_next().unwrap(), None);
    server.receives.arm(Wake::Any).unwrap();
    exchange(RequestFlags::empty());
    assert_eq!(channel.next(PATIENCE).unwrap(), 0);
}

#[test]
fn a_shared_receive_queue_names_the_queue_pair_that_used_it() {
    let mut shared = None;
    let server = End::with(&device(), |config, domain| {
        config.shared_receives = Some(domain.shared_receive_queue(16, 1).unwrap());
        shared = config.shared_receives.clone();
    });
    let Pair { client, server, .. } = &Pair::of(End::new(&device()), server);
    let (near, far) = (client.region(b"abcdefgh"), server.blank(8));
    for id in 0..8 {
        shared.as_ref().unwrap().post_receive(id as u64, &[far.slice(id..id + 1)]).unwrap();
    }
    for id in 0..8 {
        client.queue_pair.send(0, near.slice(id..id + 1)).unwrap();
        let received = server.received();
        assert_eq!((received.id, received.queue_pair), (id as u64, server.queue_pair.number()));
    }
    assert_holds(&far, 0, b"abcdefgh");
}
