//! Threads that never take one of the program's signals, and begin with its hook.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::panic::resume_unwind;
use std::sync::{OnceLock, mpsc};
use std::thread::Builder;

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
    let _inherited = SignalsBlocked::new();
    let Some(hook) = hook() else { return builder.spawn(body).map(drop) };
    let (report, verdict) = mpsc::channel();
    builder.spawn(move || {
        let verdict = hook();
        let may_run = verdict.is_ok();
        if report.send(verdict).is_ok() && may_run {
            body();
        }
    })?;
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
    let hook = hook();
    let work = || hook.is_none_or(|hook| hook().is_ok()).then(&work);
    std::thread::scope(|scope| {
        let inherited = SignalsBlocked::new();
        let start = |_| Builder::new().name(name.into()).spawn_scoped(scope, work);
        let helpers: Vec<_> =
            (0..wanted.min(spare_threads().unwrap_or(0))).flat_map(start).collect();
        drop(inherited);
        let own = own();
        let results = helpers.into_iter().map(|helper| helper.join());
        let results = results.flat_map(|done| done.unwrap_or_else(|panic| resume_unwind(panic)));
        (own, results.collect())
    })
}

/// Blocks the calling thread's signals while it lives.
struct SignalsBlocked {
    before: libc::sigset_t,
}

impl SignalsBlocked {
    fn new() -> Self {
        let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both pointers are to signal sets, for which zeros are a valid value.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            Self { before: before.assume_init() }
        }
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: the set is initialised, and the old one need not be asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, std::ptr::null_mut()) };
    }
}
