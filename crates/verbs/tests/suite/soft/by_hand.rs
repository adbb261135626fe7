//! Queue pairs connected from GIDs and numbers.

use std::time::Duration;

use pageferry_verbs::{Gid, QueuePairNumber, SoftConfig, Status};

use super::{config, end};
use crate::fixture::{End, PATIENCE, assert_holds, noise};

fn gid(end: &End) -> Gid {
    end.domain.device().gids().unwrap()[0]
}

/// `first` is told, and posts, well before `second` is told.
fn exchange(first: &End, second: &End) {
    let bytes = noise(1, 1 << 20);
    let (near, far) = (first.region(&bytes), second.blank(bytes.len()));
    second.queue_pair.receive(0, far.slice(0..1)).unwrap();
    first.queue_pair.connect_by_hand(gid(second), second.queue_pair.number()).unwrap();
    first.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    first.queue_pair.send(0, near.slice(0..1)).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    second.queue_pair.connect_by_hand(gid(first), first.queue_pair.number()).unwrap();
    second.received();
    assert_holds(&far, 0, &bytes);
}

#[test]
fn either_end_may_be_told_first_and_again_after_a_reset() {
    let one = end(&config());
    for other in [end(&config()), End::new(one.domain.device())] {
        for (first, second) in [(&one, &other), (&other, &one)] {
            exchange(first, second);
            [first, second].iter().for_each(|end| end.queue_pair.reset().unwrap());
        }
    }
}

#[test]
fn a_queue_pair_may_be_its_own_peer() {
    let only = end(&config());
    let bytes = noise(1, 8 << 20);
    let [near, far, back] = [only.region(&bytes), only.blank(bytes.len()), only.blank(bytes.len())];
    only.queue_pair.connect_by_hand(gid(&only), only.queue_pair.number()).unwrap();
    only.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    only.queue_pair.read(1, back.whole(), far.remote(0)).unwrap();
    only.queue_pair.send(2, near.slice(0..9)).unwrap();
    assert_eq!([only.sent().id, only.sent().id], [0, 1]);
    assert_holds(&back, 0, &bytes);
    only.queue_pair.receive(3, back.slice(1..10)).unwrap();
    only.received();
    assert_holds(&back, 1, &bytes[..9]);
}

#[test]
fn a_peer_that_expects_someone_else_fails_a_request_in_time() {
    let config = SoftConfig { stall_timeout: Duration::from_millis(200), ..config() };
    let ends = [end(&config), end(&config)];
    ends[0].queue_pair.connect_by_hand(gid(&ends[1]), ends[1].queue_pair.number()).unwrap();
    ends[1].queue_pair.connect_by_hand(gid(&ends[0]), QueuePairNumber(77)).unwrap();
    for end in &ends {
        let region = end.blank(8);
        end.queue_pair.send(0, region.whole()).unwrap();
        assert_eq!(end.sends.wait(PATIENCE).unwrap().status, Status::RetriesExceeded);
    }
}

#[test]
fn a_foreign_gid_is_refused() {
    let refused = end(&config()).queue_pair.connect_by_hand(Gid([0; 16]), QueuePairNumber(2));
    assert_eq!(refused.unwrap_err().errno(), libc::EINVAL);
}
