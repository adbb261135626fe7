//! The background thread that releases what nothing can reach any more, in order.

use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pageferry_memory::{PerProcess, spawn_quiet};

use super::spare_core::LongRelease;

/// The longest wait for releases. One takes about 7 s for each TiB of 4 KiB pages.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
/// The thread may wake on the caller's core, and would keep the caller off it for a time slice.
const HEAD_START: Duration = Duration::from_millis(1);

type Job = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// A place in the order of releases. The default is before the first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// The locks are the standard library's, which share no table of waiters with a parent process.
#[derive(Default)]
struct Releases {
    queue: Mutex<Queue>,
    added: Condvar,
    hurried: Condvar,
    finished: Condvar,
    // These two counts change only under the queue's lock.
    issued: AtomicU64,
    done: AtomicU64,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<(Job, Option<LongRelease>)>,
    /// The releases up to this one are not put off any longer.
    hurried: Ticket,
    has_thread: bool,
}

static RELEASES: PerProcess<Releases> = PerProcess::new();

pub(super) fn latest() -> Ticket {
    Ticket(RELEASES.get().issued.load(Ordering::Acquire))
}

pub(super) fn is_pending(ticket: Ticket) -> bool {
    RELEASES.get().done.load(Ordering::Acquire) < ticket.0
}

fn lock() -> MutexGuard<'static, Queue> {
    RELEASES.get().queue.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the thread runs, or could be started.
pub(super) fn start() -> bool {
    let mut queue = lock();
    queue.has_thread = queue.has_thread || spawn_quiet("pf-release", serve).is_ok();
    queue.has_thread
}

/// Queues `job`. The thread must run, as it does if any release is pending.
pub(super) fn hand_over(job: Job, long: Option<LongRelease>) -> Ticket {
    let (releases, mut queue) = (RELEASES.get(), lock());
    queue.jobs.push_back((job, long));
    releases.added.notify_all();
    Ticket(releases.issued.fetch_add(1, Ordering::Release) + 1)
}

/// Has the releases up to `ticket` start now.
pub(super) fn hurry(ticket: Ticket) {
    let mut queue = lock();
    queue.hurried = queue.hurried.max(ticket);
    RELEASES.get().hurried.notify_all();
}

pub(super) fn wait_for(ticket: Ticket) -> io::Result<()> {
    if !is_pending(ticket) {
        return Ok(());
    }
    hurry(ticket);
    let (releases, mut queue) = (RELEASES.get(), lock());
    while is_pending(ticket) {
        let waited;
        (queue, waited) = releases
            .finished
            .wait_timeout(queue, WAIT_TIMEOUT)
            .unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() && is_pending(ticket) {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
    }
    Ok(())
}

/// Sleeps before the next release. False if that is hurried.
fn pause(time: Duration) -> bool {
    let waited =
        RELEASES.get().hurried.wait_timeout_while(lock(), time, |queue| !is_pending(queue.hurried));
    waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
}

fn serve() {
    let releases = RELEASES.get();
    loop {
        let mut queue = lock();
        let Some((job, long)) = queue.jobs.pop_front() else {
            drop(releases.added.wait(queue));
            pause(HEAD_START);
            continue;
        };
        drop(queue);
        while long.as_ref().and_then(LongRelease::delay).is_some_and(pause) {}
        // A job drops the program's own owner of the memory, whose panic must not end this thread.
        if let Ok(Err(error)) = panic::catch_unwind(AssertUnwindSafe(job)) {
            tracing::warn!("the device refused a release in the background: {error}");
        }
        let _queue = lock();
        releases.done.fetch_add(1, Ordering::Release);
        releases.finished.notify_all();
    }
}
