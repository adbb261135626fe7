//! A value that many threads borrow briefly, until one takes it away for good.

use std::ops::Deref;
use std::sync::PoisonError;

// The parent picks the lock, so that the model checker can run this very file.
use super::{RwLock, RwLockReadGuard};

pub(super) struct Revocable<T>(RwLock<Option<T>>);

pub(super) struct Lease<'a, T>(RwLockReadGuard<'a, Option<T>>);

impl<T> Revocable<T> {
    pub(super) fn new(value: T) -> Self {
        Self(RwLock::new(Some(value)))
    }

    /// Never blocks, so a thread may hold any number of leases. The only writer is `revoke`, so
    /// failing to lock means revoked.
    pub(super) fn lease(&self) -> Option<Lease<'_, T>> {
        self.0.try_read().ok().filter(|value| value.is_some()).map(Lease)
    }

    /// Waits for the leases under way. There are none afterwards.
    pub(super) fn revoke(&self) -> Option<T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl<T> Deref for Lease<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("checked when the lease was given")
    }
}
