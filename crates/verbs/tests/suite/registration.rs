//! Every way of registering carries data, and a release ends all access.

use std::sync::mpsc;
use std::thread;

use pageferry_verbs::memory::{Intent, Memory, PageSize, Pages, Part};
use pageferry_verbs::{Abilities, Access, Completion, Error, Policy, Region, Strategy, tuned};

use crate::fixture::{PATIENCE, Pair, assert_holds, device, is_siw, is_soft, noise};

const LEN: usize = 4 << 20;

#[track_caller]
fn assert_carries_data(pair: &Pair, far: &Region) {
    let bytes = noise(far.remote_key().0.into(), far.memory().len());
    let near = pair.client.region(&bytes);
    pair.client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    pair.settle();
    assert_holds(far, 0, &bytes);
}

#[test]
fn every_policy_carries_data_on_every_kind_of_page() {
    let pair = Pair::new();
    for pages in [Pages::Plain, Pages::Transparent, Pages::Huge2M] {
        for policy in [Policy::Auto, Policy::Pinned, Policy::OnDemand] {
            let far = match pair.server.domain.clone().with_policy(policy).allocate_on(
                LEN,
                pages,
                Access::all_remote(),
            ) {
                // Other tests draw on the pool too. The stand-in's tests cover hugetlb without one.
                Err(Error::Memory(error)) if pages != Pages::Plain => {
                    println!("no {pages} pages: {error}");
                    continue;
                }
                outcome => outcome.unwrap(),
            };
            let report = far.report();
            println!("{pages} pages, policy {policy}: {report}");
            assert_eq!(report.entries * report.page_size.bytes(), LEN);
            assert!(pages == Pages::Huge2M || !report.access.contains(Access::HUGETLB));
            assert_carries_data(&pair, &far);
        }
    }
}

#[test]
fn only_pinning_and_prefetching_fault_memory_in() {
    let domain = device().domain().unwrap();
    let region = domain.allocate_on(LEN, Pages::Plain, Access::all_remote()).unwrap();
    assert_eq!(region.registration().strategy == Strategy::Unpinned, is_soft());
    assert_eq!(region.memory().layout().looks_cold(), is_soft());
    if is_soft() {
        domain.prefetch(region.whole(), Intent::Write).unwrap();
        assert!(!region.memory().layout().looks_cold());
        let beyond = domain.prefetch(region.slice(1..LEN + 1), Intent::Read);
        assert_eq!(beyond.unwrap_err().errno(), libc::EFAULT);
    }
    let lazy = domain.with_policy(Policy::OnDemand);
    let region = lazy.allocate_on(LEN, Pages::Plain, Access::all_remote()).unwrap();
    assert!(!region.memory().layout().looks_cold());
}

#[test]
fn a_scatter_list_is_one_region_or_is_refused() {
    let (pair, page) = (Pair::new(), PageSize::base());
    let memory = pair.server.blank(LEN).memory().clone();
    let parts = [LEN / 2, 0].map(|offset| Part { memory: memory.clone(), offset, len: LEN / 4 });
    let list = Memory::scatter(&parts, page, 100).unwrap();
    let outcome = pair.server.domain.register(list, Access::all_remote());
    if device().attributes().abilities.contains(Abilities::SCATTER_LISTS) {
        let far = outcome.unwrap();
        assert_eq!(far.report().entries, LEN / 2 / page.bytes());
        assert_carries_data(&pair, &far);
    } else {
        assert_eq!(outcome.err().unwrap().errno(), libc::EOPNOTSUPP);
    }
}

/// The case in which a NIC unpins in the background: the peer has had no time to notice.
#[test]
fn memory_stands_still_once_it_is_released_after_a_disconnect() {
    // siw does not flush a request that was posted just as its connection broke.
    let patience = if is_siw() { PATIENCE / 100 } else { PATIENCE };
    for _ in 0..10 {
        let Pair { client, server, accepted, .. } = &Pair::new();
        let (len, depth) = (256 << 10, 8);
        let sources = [1, 2, 3].map(|seed| client.region(&noise(seed, len)));
        let far = server.blank(len);
        let (memory, place) = (far.memory().clone(), far.remote(0));
        let (writing, is_writing) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                for (count, source) in sources.iter().cycle().enumerate() {
                    if client.queue_pair.write(0, source.whole(), place).is_err()
                        || count >= depth
                            && client.sends.wait(patience).and_then(Completion::check).is_err()
                    {
                        break;
                    }
                    let _ = writing.send(count);
                }
            });
            while is_writing.recv_timeout(PATIENCE).unwrap() < 2 * depth {}
            accepted.disconnect();
            drop(far);
            // Unlike a snapshot, this shows even a write that repeats what was there.
            memory.write_at(0, &vec![0; len]).unwrap();
        });
        tuned::wait_for_releases().unwrap();
        let mut bytes = vec![1; len];
        memory.read_at(0, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 0), "the peer wrote after the release");
    }
}
