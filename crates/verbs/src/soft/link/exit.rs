//! Drains every link when the process exits, as what has completed may still be in our buffers.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Once, Weak};

use parking_lot::{Condvar, Mutex};

use super::Link;

/// By process and task, as a forked child inherits links that are not its own.
static OPEN: Mutex<BTreeMap<(u32, usize), Weak<Link>>> = Mutex::new(BTreeMap::new());
static CLOSED: Condvar = Condvar::new();

fn key(link: &Link) -> (u32, usize) {
    (std::process::id(), link.first_task().id())
}

pub(super) fn opened(link: &Arc<Link>) {
    static HOOK: Once = Once::new();
    // SAFETY: `drain` is a function without arguments that lives as long as this code is loaded.
    HOOK.call_once(|| _ = unsafe { libc::atexit(drain) });
    OPEN.lock().insert(key(link), Arc::downgrade(link));
}

pub(super) fn closed(link: &Link) {
    OPEN.lock().remove(&key(link));
    CLOSED.notify_all();
}

/// The links' own threads do the closing, in case this one exits from inside a verb.
extern "C" fn drain() {
    let ours = (std::process::id(), 0)..=(std::process::id(), usize::MAX);
    let Some(mut open) = OPEN.try_lock_for(std::time::Duration::from_secs(1)) else { return };
    let links = open.range(ours.clone()).filter_map(|(_, link)| link.upgrade());
    let patience = links.map(|link| link.leave()).max().unwrap_or_default();
    CLOSED.wait_while_for(&mut open, |open| open.range(ours.clone()).next().is_some(), patience);
}
