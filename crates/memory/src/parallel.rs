//! Spreading a walk over memory across threads, since one reads it more slowly than a link carries it.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::thread::with_helpers;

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
    let helpers = threads.min(items.len()).saturating_sub(1);
    let (mut results, helped) = with_helpers("pf-walk", helpers, share, share);
    results.extend(helped.into_iter().flatten());
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
