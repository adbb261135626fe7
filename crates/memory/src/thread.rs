//! Threads that never take one of the program's signals, and begin with its hook.

use std::io;
use std::panic::resume_unwind;
use std::sync::{OnceLock, mpsc};
use std::thread::Builder;

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::headroom::spare_threads;

type Hook = Box<dyn Fn() -> io::Result<()> + Send + Sync>;

/// Settled by the first thread at the latest, so that all of them have the same.
static HOOK: OnceLock<Option<Hook>> = OnceLock::new();

/// Has `hook` run first on every thread that pageferry starts in this process, to apply a seccomp
/// filter, say. A thread whose hook fails ends, and does no work.
///
/// It fails if there is a hook already, or if a thread has started without one.
pub fn set_thread_hook(
    hook: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    let late = "set the thread hook once, and before any other use of pageferry";
    HOOK.set(Some(Box::new(hook))).map_err(|_| io::Error::other(late))
}

fn hook() -> Option<&'static Hook> {
    HOOK.get_or_init(|| None).as_ref()
}

/// Starts a named thread with all signals blocked, from its first instruction. It fails rather
/// than take one of the program's last threads: see [`spare_threads`].
pub fn spawn_quiet(
    name: impl Into<String>,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    spare_threads()?;
    let builder = Builder::new().name(name.into());
    let Some(hook) = hook() else { return with_signals_blocked(|| builder.spawn(body).map(drop)) };
    let (report, verdict) = mpsc::channel();
    let hooked = move || {
        let verdict = hook();
        let may_run = verdict.is_ok();
        if report.send(verdict).is_ok() && may_run {
            body();
        }
    };
    with_signals_blocked(|| builder.spawn(hooked))?;
    (verdict.recv().unwrap_or_else(|_| Err(io::Error::other("it panicked"))))
        .map_err(|error| io::Error::other(format!("the thread hook failed: {error}")))
}

/// Runs `work` on up to `wanted` such threads while the caller runs `own`, and returns all their
/// results. Fewer start, or none, if the process is short of threads.
pub(crate) fn with_helpers<T: Send, R>(
    name: &str,
    wanted: usize,
    work: impl Fn() -> T + Sync,
    own: impl FnOnce() -> R,
) -> (R, Vec<T>) {
    if wanted == 0 {
        return (own(), Vec::new());
    }
    let (hook, count) = (hook(), wanted.min(spare_threads().unwrap_or(0)));
    let work = || hook.is_none_or(|hook| hook().is_ok()).then(&work);
    std::thread::scope(|scope| {
        let start = |_| Builder::new().name(name.into()).spawn_scoped(scope, work);
        let helpers: Vec<_> = with_signals_blocked(|| (0..count).flat_map(start).collect());
        let own = own();
        let results = helpers.into_iter().map(|helper| helper.join());
        let results = results.flat_map(|done| done.unwrap_or_else(|panic| resume_unwind(panic)));
        (own, results.collect())
    })
}

/// Runs `start` with the caller's signals blocked, which the threads that it starts inherit.
fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let started = start();
    let _cannot_fail = before.and_then(|before| before.thread_set_mask());
    started
}
