//! The one policy for `fork`: a child starts afresh, and never touches its parent's state.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

/// Higher in a forked child than in its parent.
static GENERATION: AtomicU64 = AtomicU64::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A static that is made at first use, and again in a forked child, which inherits neither the
/// threads that serve the parent's value nor those that hold its locks. No value is ever freed.
pub struct PerProcess<T: 'static>(AtomicPtr<(u64, T)>);

impl<T: Send + Sync> PerProcess<T> {
    /// One that has not been made yet.
    #[allow(clippy::new_without_default, reason = "it is only of use as a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value, which starts as the default.
    pub fn get(&self) -> &'static T
    where
        T: Default,
    {
        let Ok(value) = self.get_or_try_init(|| Ok::<_, Infallible>(T::default()));
        value
    }

    /// This process's value. Threads that race may each call `make`; one result is kept.
    pub fn get_or_try_init<E>(&self, make: impl Fn() -> Result<T, E>) -> Result<&'static T, E> {
        loop {
            let (seen, now) = (self.0.load(Ordering::Acquire), GENERATION.load(Ordering::Relaxed));
            // SAFETY: it is null, or a box that was leaked below.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(made, _)| *made == now) {
                return Ok(value);
            }
            let fresh = Box::into_raw(Box::new((now, make()?)));
            // SAFETY: the handler only adds to an atomic, so running it several times is harmless.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread was first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
