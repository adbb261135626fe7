//! When a long release may start.
//!
//! The kernel unpins a region in one loop over its pages, and unless it is fully preemptible, no
//! other thread gets that core until the loop ends. A lower priority would not change that. So a
//! release that takes long waits until the handover is over, and then for a core that nobody wants.

use std::time::{Duration, Instant};

use pageferry_memory::{HostRange, Layout};

/// A shorter region is unpinned in less than a time slice, even on base pages.
const LONG_BYTES: usize = 64 << 20;
/// Time for QEMU to finish its teardown, and for its manager to resume the guest.
const MIN_WAIT: Duration = Duration::from_secs(2);
/// The pages must come back in the end, also on a host that stays busy.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// A release that may keep a core for long.
pub(super) struct LongRelease {
    range: HostRange,
    since: Instant,
}

impl LongRelease {
    /// The release of `range`, if it is one.
    pub(super) fn of(range: HostRange) -> Option<Self> {
        (range.len() >= LONG_BYTES).then(|| Self { range, since: Instant::now() })
    }

    /// How long to wait before asking again, or `None` if it should start now.
    pub(super) fn delay(&self) -> Option<Duration> {
        // Huge pages are unpinned quickly, and a program that has unmapped memory wants it back.
        Layout::of(self.range).ok().filter(|layout| !layout.is_hugetlb())?;
        let age = self.since.elapsed();
        // Uneven, since two processes that looked in step would always see each other running.
        let delay = Duration::from_millis((20 + age.subsec_micros() % 60).into());
        (age < MIN_WAIT || age < MAX_WAIT && has_spare_core() == Some(false)).then_some(delay)
    }
}

/// Whether a core is idle while this thread runs. Another process's release counts as running, so
/// that several cannot take every core between them.
fn has_spare_core() -> Option<bool> {
    let cores = std::thread::available_parallelism().ok()?.get();
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let running = stat.lines().find_map(|line| line.strip_prefix("procs_running "))?;
    Some(running.parse::<usize>().ok()? < cores)
}
