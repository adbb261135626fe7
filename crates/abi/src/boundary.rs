//! How a C entry point fails: by the conventions of rdma-core, and never by a panic.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::{io, mem, ptr};

/// Why a call failed, as C is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

/// The outcome of a call from C.
pub type Result<T = (), E = Errno> = std::result::Result<T, E>;

impl Errno {
    /// Stores it in `errno`, and returns it.
    pub fn raise(self) -> c_int {
        // SAFETY: libc gives every thread a valid location.
        unsafe { *libc::__errno_location() = self.0 };
        self.0
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// Runs `body` so that no panic reaches C.
#[inline]
pub fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        mem::forget(payload); // Dropping it could panic again.
        Err(Errno(libc::EIO))
    })
}

/// Like [`catch`], and holds back `pthread_cancel`, which must not unwind frames with destructors.
#[inline]
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
    }
    let mut previous = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous);
    let result = catch(body);
    pthread_setcancelstate(previous, &mut 0);
    result
}

/// For calls that return 0 or a positive `errno`.
#[inline]
pub fn or_errno(body: impl FnOnce() -> Result) -> c_int {
    guard(body).map_or_else(Errno::raise, |()| 0)
}

/// For calls that return 0, or -1 and set `errno`.
pub fn or_minus_one(body: impl FnOnce() -> Result) -> c_int {
    if or_errno(body) == 0 { 0 } else { -1 }
}

/// For calls that return a pointer, or null and set `errno`.
pub fn or_null<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(body).unwrap_or_else(|errno| {
        errno.raise();
        ptr::null_mut()
    })
}

/// Prints one line, with one write so that it stays whole.
pub fn complain(message: impl Display) {
    let _ = io::Write::write_all(&mut io::stderr(), format!("pageferry: {message}\n").as_bytes());
}

/// Like [`complain`], but only the first time for each `topic`, as programs probe and retry.
#[cold]
pub fn complain_once(topic: &'static str, message: impl Display) {
    static TOPICS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    // A forked child may have inherited the lock, and a line too many is better than a hang.
    if TOPICS.try_lock().map_or(true, |mut topics| topics.insert(topic)) {
        complain(message);
    }
}
