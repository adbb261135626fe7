//! Faulting memory in on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::fault::populate;
use crate::thread::with_helpers;
use crate::{Intent, Layout, Mapping, MemoryError, PageSize};

/// Faults in all of `layout` on several threads, so that pinning it has nothing left to allocate.
///
/// Mappings that do not allow `intent` are left alone.
pub fn prefault(layout: &Layout, intent: Intent) -> Result<(), MemoryError> {
    let (own, helpers) = share_out(layout, intent, false, |work| work());
    own.and(helpers)
}

/// Runs `walk`, which faults `layout` in from its start, as pinning does. Meanwhile the other
/// cores fault it in from its end. They stop when `walk` returns, and leave errors to it.
pub fn prefault_during<T>(layout: &Layout, intent: Intent, walk: impl FnOnce() -> T) -> T {
    share_out(layout, intent, true, |_| walk()).0
}

/// Has helper threads fault `layout` in for as long as `own_part` runs, which may join their work.
fn share_out<T>(
    layout: &Layout,
    intent: Intent,
    backwards: bool,
    own_part: impl FnOnce(&dyn Fn() -> Result<(), MemoryError>) -> T,
) -> (T, Result<(), MemoryError>) {
    /// Enough work to repay starting a thread: 8 MiB of 4 KiB pages.
    const SHARE_ORDER: u32 = 11;
    /// Beyond this the kernel's page allocator is the limit.
    const MOST_THREADS: usize = 16;

    let share = PageSize::of_order(SHARE_ORDER);
    let allowed = |m: &&Mapping| if intent == Intent::Write { m.writable } else { m.readable };
    let mut shares: Vec<_> = (layout.mappings().iter().filter(allowed))
        .flat_map(|m| m.range.split(share.max(m.page_size)).map(move |range| (m, range)))
        .collect();
    if backwards {
        shares.reverse();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(&(mapping, range)) = shares.get(next.fetch_add(1, Ordering::Relaxed)) {
            populate(mapping, range, intent).map_err(|cause| {
                next.store(shares.len(), Ordering::Relaxed);
                MemoryError::Prefault { range, cause }
            })?;
        }
        Ok(())
    };
    let bytes: usize = shares.iter().map(|(_, range)| range.len()).sum();
    let useful = shares.len().min(bytes / share.bytes()).min(MOST_THREADS);
    let cores = || thread::available_parallelism().map_or(1, usize::from);
    let helpers = if useful < 2 { 0 } else { useful.min(cores()) - 1 };
    let (own, helped) = with_helpers("pf-prefault", helpers, work, || {
        let own = own_part(&work);
        next.store(shares.len(), Ordering::Relaxed);
        own
    });
    (own, helped.into_iter().collect())
}
