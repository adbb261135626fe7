//! Threads that never take one of the program's signals.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::panic::resume_unwind;
use std::thread::{Builder, JoinHandle};

use crate::headroom::spare_threads;

/// Starts a named thread with all signals blocked, from its first instruction. It fails rather
/// than take one of the program's last threads: see [`spare_threads`].
pub fn spawn_quiet<T: Send + 'static>(
    name: impl Into<String>,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    spare_threads()?;
    let builder = Builder::new().name(name.into());
    let _inherited = SignalsBlocked::new();
    builder.spawn(body)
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
    std::thread::scope(|scope| {
        let inherited = SignalsBlocked::new();
        let start = |_| Builder::new().name(name.into()).spawn_scoped(scope, &work);
        let helpers: Vec<_> =
            (0..wanted.min(spare_threads().unwrap_or(0))).flat_map(start).collect();
        drop(inherited);
        let own = own();
        let results = helpers.into_iter().map(|helper| helper.join());
        (own, results.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect())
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
