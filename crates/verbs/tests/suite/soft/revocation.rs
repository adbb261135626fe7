//! A model check of the device's own revocation code, under every schedule of its threads.

#[path = "../../../src/soft/revocable.rs"]
mod revocable;

use std::sync::Arc;

use shuttle::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use shuttle::sync::{RwLock, RwLockReadGuard};
use shuttle::thread;

use self::revocable::Revocable;

#[test]
fn no_placement_is_under_way_or_starts_once_a_key_is_revoked() {
    shuttle::check_dfs(
        || {
            let memory = Arc::new(AtomicUsize::new(0));
            let key = Arc::new(Revocable::new(memory.clone()));
            let lanes = [(); 2].map(|()| {
                let key = key.clone();
                // A placement is two stores, so that it can be caught half done.
                thread::spawn(move || {
                    _ = key
                        .lease()
                        .map(|target| (0..2).for_each(|_| _ = target.fetch_add(1, SeqCst)))
                })
            });
            assert!(key.revoke().is_some());
            let at_return = memory.load(SeqCst);
            lanes.into_iter().for_each(|lane| lane.join().unwrap());
            assert!(at_return.is_multiple_of(2) && memory.load(SeqCst) == at_return);
        },
        None,
    );
}
