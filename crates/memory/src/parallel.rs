//! Spreading a walk over memory across threads, since one reads it more slowly than a link carries it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::headroom::spare_threads;
use crate::thread::SignalsBlocked;

/// The results of `work` on each of `items`, in order, from the caller and up to `threads - 1`
/// helpers. A helper that cannot start leaves its share to the others.
pub fn map_in_parallel<I: Sync, T: Send>(
    items: &[I],
    threads: usize,
    work: impl Fn(&I) -> T + Sync,
) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let take = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        Some((index, work(items.get(index)?)))
    };
    let share = || std::iter::from_fn(take).collect::<Vec<_>>();
    let mut results = thread::scope(|scope| {
        let start = |_| {
            let _inherited = SignalsBlocked::new();
            thread::Builder::new().name("pf-walk".into()).spawn_scoped(scope, share)
        };
        let wanted = threads.min(items.len()).saturating_sub(1);
        let spare = if wanted > 0 { spare_threads().unwrap_or(0) } else { 0 };
        let helpers: Vec<_> = (0..wanted.min(spare)).flat_map(start).collect();
        let mut results = share();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
