//! Drains every link when the process exits, as what has completed may still be in our buffers.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Once, Weak};

use pageferry_memory::PerProcess;
use parking_lot::{Condvar, Mutex};

use super::streams::Link;
use crate::soft::core::FIRST_STREAM;

/// The open links by their first task, and the signal that one has closed.
static OPEN: PerProcess<(Mutex<Links>, Condvar)> = PerProcess::new();
type Links = BTreeMap<usize, Weak<Link>>;

pub(super) fn opened(link: &Arc<Link>) {
    static HOOK: Once = Once::new();
    // SAFETY: `drain` is a function without arguments that lives as long as this code is loaded.
    HOOK.call_once(|| _ = unsafe { libc::atexit(drain) });
    OPEN.get()
        .0
        .lock()
        .insert(link.context.dispatcher.task(FIRST_STREAM).id(), Arc::downgrade(link));
}

pub(super) fn closed(link: &Link) {
    let (open, closed) = OPEN.get();
    open.lock().remove(&link.context.dispatcher.task(FIRST_STREAM).id());
    closed.notify_all();
}

/// The links' own threads do the closing, in case this one exits from inside a verb.
extern "C" fn drain() {
    let (open, closed) = OPEN.get();
    let Some(mut open) = open.try_lock_for(std::time::Duration::from_secs(1)) else { return };
    let links = open.values().filter_map(Weak::upgrade);
    let patience = links.map(|link| link.leave()).max().unwrap_or_default();
    closed.wait_while_for(&mut open, |open| !open.is_empty(), patience);
}
