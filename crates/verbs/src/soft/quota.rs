//! Limits on how many of something exist at once.

use std::sync::Arc;

use crate::{Error, Result};

pub(super) struct Quota {
    what: &'static str,
    limit: u32,
    /// Its clones are the shares that are out.
    original: Share,
}

/// One of a quota, given back when dropped.
pub(super) type Share = Arc<()>;

impl Quota {
    pub(super) fn new(what: &'static str, limit: u32) -> Self {
        Self { what, limit, original: Share::default() }
    }

    pub(super) fn take(&self) -> Result<Share> {
        let share = self.original.clone();
        let fits = Arc::strong_count(&share) - 1 <= self.limit as usize;
        fits.then_some(share).ok_or(Error::Exhausted { what: self.what, limit: self.limit.into() })
    }
}
