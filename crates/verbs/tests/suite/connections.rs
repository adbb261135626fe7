//! Connecting, refusing and disconnecting.

use pageferry_verbs::{ConnectionError, Error, QueuePairState, Status};

use crate::fixture::{End, PATIENCE, Pair, address, assert_holds, device, noise};

#[test]
fn private_data_goes_both_ways() {
    let device = device();
    let (client, server) = (End::new(&device), End::new(&device));
    let listener = device.listen(address()).unwrap();
    let dialled = device.connect(&client.queue_pair, listener.local_addr(), b"question").unwrap();
    let request = listener.next(PATIENCE).unwrap();
    // InfiniBand pads it with zeros.
    assert!(request.greeting.private_data.starts_with(b"question"));
    let _accepted = request.accept(&server.queue_pair, b"answer").unwrap();
    assert!(dialled.wait_established().unwrap().private_data.starts_with(b"answer"));
}

#[test]
fn a_rejection_carries_private_data() {
    let device = device();
    let (client, listener) = (End::new(&device), device.listen(address()).unwrap());
    let dialled = device.connect(&client.queue_pair, listener.local_addr(), b"").unwrap();
    listener.next(PATIENCE).unwrap().reject(b"not today").unwrap();
    let Err(Error::Connection(ConnectionError::Rejected { private_data })) =
        dialled.wait_established()
    else {
        panic!("not rejected");
    };
    assert!(private_data.starts_with(b"not today"));
}

#[test]
fn a_request_that_is_dropped_is_rejected() {
    let device = device();
    let (client, listener) = (End::new(&device), device.listen(address()).unwrap());
    let dialled = device.connect(&client.queue_pair, listener.local_addr(), b"").unwrap();
    drop(listener.next(PATIENCE).unwrap());
    let error = dialled.wait_established().unwrap_err();
    assert!(matches!(error, Error::Connection(ConnectionError::Rejected { .. })), "{error}");
}

#[test]
fn a_closed_listener_refuses_and_frees_its_port() {
    // A child that another test starts would hold the socket until its `exec`.
    if !crate::alone::runs_alone() {
        return;
    }
    let device = device();
    // An address of its own, or another test's listener could get the port meanwhile.
    let own = if crate::fixture::is_soft() { "127.0.0.77:0".parse().unwrap() } else { address() };
    let addr = device.listen(own).unwrap().local_addr();
    let client = End::new(&device);
    let refused = device
        .connect(&client.queue_pair, addr, b"")
        .and_then(|dialled| dialled.wait_established());
    assert_eq!(refused.unwrap_err().errno(), libc::ECONNREFUSED);
    device.listen(addr).unwrap();
}

#[test]
fn an_idle_queue_pair_takes_receives_but_no_requests() {
    let end = End::new(&device());
    let region = end.blank(8);
    end.queue_pair.receive(7, region.whole()).unwrap();
    assert_eq!(end.queue_pair.send(0, region.whole()).unwrap_err().errno(), libc::EINVAL);
    end.queue_pair.fail().unwrap();
    let flushed = end.receives.wait(PATIENCE).unwrap();
    assert_eq!((flushed.id, flushed.status), (7, Status::Flushed));
}

#[test]
fn a_disconnect_flushes_both_ends_in_order() {
    let Pair { client, server, dialled, accepted } = &Pair::new();
    let regions = [client, server].map(|end| end.blank(8));
    for (end, region) in [client, server].into_iter().zip(&regions) {
        (0..3).for_each(|id| end.queue_pair.receive(id, region.whole()).unwrap());
    }
    dialled.disconnect();
    accepted.wait_ended(PATIENCE).unwrap();
    accepted.disconnect();
    dialled.wait_ended(PATIENCE).unwrap();
    for end in [client, server] {
        for id in 0..3 {
            let flushed = end.receives.wait(PATIENCE).unwrap();
            assert_eq!((flushed.id, flushed.status), (id, Status::Flushed));
        }
        assert_eq!(end.queue_pair.state(), QueuePairState::Error);
    }
}

#[test]
fn what_has_completed_survives_an_immediate_disconnect() {
    for round in 0..if crate::fixture::is_soft() { 40 } else { 4 } {
        let Pair { client, server, dialled, accepted } = Pair::new();
        let (piece, pieces) = ([100, 4096, 70_000, 300_000][round % 4], 40);
        let bytes = noise(round as u64, piece * pieces);
        let (near, far, note) = (client.region(&bytes), server.blank(bytes.len()), server.blank(8));
        server.queue_pair.receive(0, note.whole()).unwrap();
        for start in (0..bytes.len()).step_by(piece) {
            client
                .queue_pair
                .write(0, near.slice(start..start + piece), far.remote(start))
                .unwrap();
        }
        client.queue_pair.send(0, near.slice(0..8)).unwrap();
        (0..=pieces).for_each(|_| _ = client.sent());
        drop((dialled, client, near));

        assert_eq!(server.received().len, 8);
        accepted.wait_ended(PATIENCE).unwrap();
        assert_holds(&far, 0, &bytes);
    }
}
