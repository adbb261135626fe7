//! The background thread that releases what nothing can reach any more, in order.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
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
    has_thread: bool,
}

// Those of the standard library, which keep no list of waiters for a forked child to trip over.
static QUEUE: Mutex<Queue> = Mutex::new(Queue { jobs: VecDeque::new(), has_thread: false });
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

thread_local! {
    /// A fork waits for the lock, so that the child does not inherit it from a thread that it lacks.
    static HELD_FOR_FORK: Cell<Option<MutexGuard<'static, Queue>>> = const { Cell::new(None) };
}

fn lock() -> MutexGuard<'static, Queue> {
    static FORK_HANDLERS: Once = Once::new();
    // SAFETY: the handlers only take and give up the lock, and cannot unwind.
    FORK_HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK
        .try_with(|held| held.set(Some(QUEUE.lock().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn in_parent() {
    let _ = HELD_FOR_FORK.try_with(Cell::take);
}

/// The child has no thread, and the jobs are its parent's.
extern "C" fn in_child() {
    if let Ok(Some(mut queue)) = HELD_FOR_FORK.try_with(Cell::take) {
        std::mem::forget(std::mem::take(&mut queue.jobs));
        queue.has_thread = false;
        DONE.store(latest().0, Ordering::Release);
    }
}

/// Whether the thread runs, or could be started.
fn start(queue: &mut Queue) -> bool {
    queue.has_thread = queue.has_thread || spawn_quiet("pf-release", serve).is_ok();
    queue.has_thread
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn a_child_forked_while_the_queue_is_locked_can_lock_it() {
        let (locked, mut status) = (Barrier::new(2), -1);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _queue = lock();
                locked.wait();
                thread::sleep(Duration::from_millis(50));
            });
            locked.wait();
            // SAFETY: the child only tries a lock, and leaves without unwinding.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit(QUEUE.try_lock().is_err().into()),
                    child => libc::waitpid(child, &mut status, 0),
                }
            }
        });
        assert_eq!(status, 0);
    }
}
