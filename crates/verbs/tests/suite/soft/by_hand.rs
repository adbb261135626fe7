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
