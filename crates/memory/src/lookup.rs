//! An answer that may take too long to wait for.

use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::thread::spawn_quiet;

/// Found once, on a thread of its own. Callers make do without it until it is there.
#[derive(Debug, Default)]
pub(crate) struct Lookup<T> {
    /// When the thread started; `None` inside if it could not.
    started: OnceLock<Option<Instant>>,
    shared: Arc<(OnceLock<T>, Mutex<()>, Condvar)>,
}

impl<T: Send + Sync + 'static> Lookup<T> {
    /// The first call starts `find`. Each call waits until `patience` after that start at most.
    pub(crate) fn get(
        &self,
        patience: Duration,
        find: impl FnOnce() -> T + Send + 'static,
    ) -> Option<&T> {
        let started = self.started.get_or_init(|| {
            let shared = self.shared.clone();
            let finder = spawn_quiet("pf-lookup", move || {
                let (answer, lock, found) = &*shared;
                answer.get_or_init(find);
                drop(lock.lock());
                found.notify_all();
            });
            finder.ok().map(|()| Instant::now())
        });
        let (answer, lock, found) = &*self.shared;
        if answer.get().is_none()
            && let Some(left) = patience.checked_sub((*started)?.elapsed())
        {
            let guard = lock.lock().unwrap_or_else(PoisonError::into_inner);
            drop(found.wait_timeout_while(guard, left, |()| answer.get().is_none()));
        }
        answer.get()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn a_caller_that_waits_long_holds_up_none_that_may_not() {
        let (lookup, (release, held)) = (Lookup::default(), mpsc::channel());
        let (begins, has_begun) = mpsc::channel();
        std::thread::scope(|scope| {
            let find = move || begins.send(()).map(|()| held.recv().unwrap()).unwrap();
            let patient = scope.spawn(|| lookup.get(LONG, find).copied());
            has_begun.recv().unwrap();
            assert_eq!(lookup.get(Duration::from_millis(1), || 0), None);
            release.send(7).unwrap();
            assert_eq!(patient.join().unwrap(), Some(7));
        });
        assert_eq!(lookup.get(Duration::ZERO, || 0), Some(&7));
    }
}
