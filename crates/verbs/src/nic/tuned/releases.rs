//! The background thread that releases what nothing can reach any more, in order.

use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pageferry_memory::spawn_quiet;

/// One release takes about 7 s for each TiB of 4 KiB pages.
const PATIENCE: Duration = Duration::from_secs(120);
/// The thread may wake on the caller's core, and would keep the caller off it for a time slice.
const HEAD_START: Duration = Duration::from_millis(1);

type Job = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// A place in the order of releases. The default is before the first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

struct Queue {
    jobs: VecDeque<Job>,
    /// The process in which the thread runs.
    owner: Option<u32>,
}

// Those of the standard library, which keep no list of waiters for a forked child to trip over.
static QUEUE: Mutex<Queue> = Mutex::new(Queue { jobs: VecDeque::new(), owner: None });
static ADDED: Condvar = Condvar::new();
static AWAITED: Condvar = Condvar::new();
static FINISHED: Condvar = Condvar::new();
// Both change only under the queue's lock.
static ISSUED: AtomicU64 = AtomicU64::new(0);
static DONE: AtomicU64 = AtomicU64::new(0);

pub(super) fn latest() -> Ticket {
    Ticket(ISSUED.load(Ordering::Acquire))
}

pub(super) fn is_pending(ticket: Ticket) -> bool {
    DONE.load(Ordering::Acquire) < ticket.0
}

/// The queue of this process. A forked child has no thread, and the jobs are its parent's.
fn lock() -> MutexGuard<'static, Queue> {
    let mut queue = QUEUE.lock().unwrap_or_else(PoisonError::into_inner);
    if queue.owner.take_if(|owner| *owner != std::process::id()).is_some() {
        std::mem::forget(std::mem::take(&mut queue.jobs));
        DONE.store(latest().0, Ordering::Release);
    }
    queue
}

/// Whether the thread runs, or could be started.
fn start(queue: &mut Queue) -> bool {
    if queue.owner.is_none() && spawn_quiet("pf-release", serve).is_ok() {
        queue.owner = Some(std::process::id());
    }
    queue.owner.is_some()
}

/// Starts the thread ahead of the first release, which a paused guest may be waiting for.
pub(super) fn prepare() {
    start(&mut lock());
}

/// Queues `job`, or gives it back if no thread can be started.
pub(super) fn hand_over<F>(job: F) -> Result<Ticket, F>
where
    F: FnOnce() -> io::Result<()> + Send + 'static,
{
    let mut queue = lock();
    if !start(&mut queue) {
        return Err(job);
    }
    queue.jobs.push_back(Box::new(job));
    ADDED.notify_all();
    Ok(Ticket(ISSUED.fetch_add(1, Ordering::Release) + 1))
}

pub(super) fn hand_over_or_run(
    job: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    hand_over(job).map_or_else(|job| job(), |_| Ok(()))
}

pub(super) fn wait_for(ticket: Ticket) -> io::Result<()> {
    if !is_pending(ticket) {
        return Ok(());
    }
    let mut queue = lock();
    AWAITED.notify_all();
    while is_pending(ticket) {
        let waited;
        (queue, waited) =
            FINISHED.wait_timeout(queue, PATIENCE).unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() && is_pending(ticket) {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
    }
    Ok(())
}

fn serve() {
    let mut queue = lock();
    loop {
        let Some(job) = queue.jobs.pop_front() else {
            queue = ADDED.wait(queue).unwrap_or_else(PoisonError::into_inner);
            queue =
                AWAITED.wait_timeout(queue, HEAD_START).unwrap_or_else(PoisonError::into_inner).0;
            continue;
        };
        drop(queue);
        // A job drops the program's own owner of the memory, whose panic must not end this thread.
        if let Ok(Err(error)) = panic::catch_unwind(AssertUnwindSafe(job)) {
            tracing::warn!("the device refused a release in the background: {error}");
        }
        queue = lock();
        DONE.fetch_add(1, Ordering::Release);
        FINISHED.notify_all();
    }
}
