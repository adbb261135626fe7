//! Counting: traffic, and objects against their limits.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::{Error, Result, Traffic};

#[derive(Default)]
pub(super) struct Meter([AtomicU64; 4]);

impl Meter {
    pub(super) fn add(&self, traffic: Traffic) {
        let Traffic { payload_bytes, wire_bytes, zero_bytes, compression_saved_bytes } = traffic;
        let amounts = [payload_bytes, wire_bytes, zero_bytes, compression_saved_bytes];
        for (counter, amount) in self.0.iter().zip(amounts).filter(|&(_, amount)| amount > 0) {
            counter.fetch_add(amount, Relaxed);
        }
    }

    pub(super) fn read(&self) -> Traffic {
        let [payload_bytes, wire_bytes, zero_bytes, compression_saved_bytes] =
            self.0.each_ref().map(|counter| counter.load(Relaxed));
        Traffic { payload_bytes, wire_bytes, zero_bytes, compression_saved_bytes }
    }
}

/// A limit on how many of something exist at once.
pub(super) struct Quota {
    what: &'static str,
    limit: u32,
    used: AtomicU32,
}

/// One of a quota, given back when dropped.
pub(super) struct Share(Arc<Quota>);

impl Quota {
    pub(super) fn new(what: &'static str, limit: u32) -> Arc<Self> {
        Arc::new(Self { what, limit, used: AtomicU32::new(0) })
    }

    pub(super) fn take(self: &Arc<Self>) -> Result<Share> {
        self.used
            .fetch_update(Relaxed, Relaxed, |used| (used < self.limit).then_some(used + 1))
            .map(|_| Share(self.clone()))
            .map_err(|_| Error::Exhausted { what: self.what, limit: self.limit.into() })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}
