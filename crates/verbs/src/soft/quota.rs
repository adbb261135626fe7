//! Limits on how many of something exist at once.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Error, Result};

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
