//! What a link's streams have seen since the watchdog last looked.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub(super) fn raise(&self) {
        // A load first keeps the cache line shared among the lanes.
        if !self.0.load(Relaxed) {
            self.0.store(true, Relaxed);
        }
    }

    pub(super) fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}

/// The fields are those of the watchdog's `Observation`.
#[derive(Default)]
pub(super) struct Activity {
    pub heard: Flag,
    pub progressed: Flag,
    pub wrote: Flag,
    pub awaits_receive: AtomicBool,
    /// How many tickets the peer had given out at its last heartbeat.
    pub peer_tickets: AtomicU64,
}
