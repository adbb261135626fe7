//! A program that spins on its queues reads the socket itself, and may stop at any moment.

use std::time::Instant;

use pageferry_verbs::{Completion, CompletionQueue, ConnectionError, Region, Status};

use super::{config, eventually, failure, pair};
use crate::fixture::{End, PATIENCE, Pair, bytes_at};

/// Far more than it takes for the polls to take over.
const ROUNDS: u32 = 300;

fn spin(queue: &CompletionQueue) -> Completion {
    let began = Instant::now();
    loop {
        if let Some(completion) = queue.poll().unwrap() {
            return completion;
        }
        assert!(began.elapsed() < PATIENCE, "no completion comes");
    }
}

/// A pair whose server has been spinning for Sends, and the two regions of those.
fn in_dialogue() -> (Pair, Region, Region) {
    let pair = pair(&config(), &config());
    let (near, far) = (pair.client.blank(8), pair.server.blank(8));
    for round in 0..ROUNDS {
        near.memory().write_at(0, &round.to_ne_bytes()).unwrap();
        pair.server.queue_pair.receive(round.into(), far.slice(0..4)).unwrap();
        pair.client.queue_pair.send(0, near.slice(0..4)).unwrap();
        assert_eq!(spin(&pair.server.receives).check().unwrap().id, round.into());
        assert_eq!(bytes_at(&far, 0..4), round.to_ne_bytes());
        pair.client.sent();
    }
    (pair, near, far)
}

fn send(from: &End, to: &End, near: &Region, far: &Region, room: usize) {
    to.queue_pair.receive(1, far.slice(0..room)).unwrap();
    from.queue_pair.send(0, near.whole()).unwrap();
}

#[test]
fn a_write_arrives_after_the_polls_have_stopped() {
    let (pair, near, far) = in_dialogue();
    near.memory().write_at(0, &[9; 8]).unwrap();
    pair.client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    eventually(|| bytes_at(&far, 0..8) == [9; 8]);
}

#[test]
fn a_program_that_goes_to_sleep_is_woken() {
    let (pair, near, far) = in_dialogue();
    send(&pair.client, &pair.server, &near, &far, 8);
    assert_eq!(pair.server.received().len, 8);
}

#[test]
fn a_fault_that_a_poll_meets_ends_the_connection() {
    let (pair, near, far) = in_dialogue();
    send(&pair.client, &pair.server, &near, &far, 4);
    assert_eq!(spin(&pair.server.receives).status, Status::LocalLength);
    assert!(matches!(failure(&pair.dialled), ConnectionError::Terminated(_)));
}

#[test]
fn a_disconnect_reaches_a_program_that_spins() {
    let (pair, _near, far) = in_dialogue();
    pair.server.queue_pair.receive(1, far.whole()).unwrap();
    pair.dialled.disconnect();
    assert_eq!(spin(&pair.server.receives).status, Status::Flushed);
    pair.accepted.wait_ended(PATIENCE).unwrap();
}

#[test]
fn writes_that_are_traded_arrive_and_so_do_those_that_nobody_waits_for() {
    let pair = pair(&config(), &config());
    let ends = [&pair.client, &pair.server];
    let [outgoing, incoming] = [(); 2].map(|()| ends.map(|end| end.blank(4)));
    let write = |from: usize, value: u32| {
        outgoing[from].memory().write_at(0, &value.to_ne_bytes()).unwrap();
        let to = incoming[1 - from].remote(0);
        ends[from].queue_pair.write(0, outgoing[from].whole(), to).unwrap();
        spin(&ends[from].sends).check().unwrap();
    };
    let watch = |end: usize, value: u32| {
        let began = Instant::now();
        while bytes_at(&incoming[end], 0..4) != value.to_ne_bytes() {
            assert!(began.elapsed() < PATIENCE, "Write {value} does not show");
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| (1..=ROUNDS).for_each(|round| _ = (watch(1, round), write(1, round))));
        (1..=ROUNDS).for_each(|round| _ = (write(0, round), watch(0, round)));
    });
    for from in [0, 0, 1, 1] {
        let value = ROUNDS + fastrand::u32(1..1 << 30);
        write(from, value);
        watch(1 - from, value);
    }
}
