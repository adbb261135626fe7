//! An answer that may take too long to wait for.

use std::sync::{Arc, Once, OnceLock, mpsc};
use std::time::Duration;

use crate::spawn_quiet;

/// Found once, on a thread of its own. Callers make do without it until it is there.
#[derive(Debug)]
pub(crate) struct Lookup<T> {
    started: Once,
    answer: Arc<OnceLock<T>>,
}

impl<T: Send + Sync + 'static> Lookup<T> {
    pub(crate) fn new() -> Self {
        Self { started: Once::new(), answer: Arc::default() }
    }

    /// The first call starts `find`. Nobody waits beyond `patience` from then.
    pub(crate) fn get(
        &self,
        patience: Duration,
        find: impl FnOnce() -> T + Send + 'static,
    ) -> Option<&T> {
        self.started.call_once(|| {
            let (answer, (done, finished)) = (self.answer.clone(), mpsc::channel());
            let finder = spawn_quiet("pf-lookup", move || {
                answer.get_or_init(find);
                done.send(())
            });
            if let (Ok(finder), Ok(())) = (finder, finished.recv_timeout(patience)) {
                let _ = finder.join();
            }
        });
        self.answer.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quick_answer_is_waited_for() {
        assert_eq!(Lookup::new().get(Duration::from_secs(60), || 7), Some(&7));
    }

    #[test]
    fn a_slow_answer_holds_nobody_up_and_is_used_later() {
        let (lookup, (release, held)) = (Lookup::new(), mpsc::channel());
        assert_eq!(lookup.get(Duration::from_millis(1), move || held.recv().unwrap()), None);
        assert_eq!(lookup.get(Duration::MAX, || 0), None);
        release.send(7).unwrap();
        lookup.answer.wait();
        assert_eq!(lookup.get(Duration::MAX, || 0), Some(&7));
    }
}
