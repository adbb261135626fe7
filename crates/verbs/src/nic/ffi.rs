//! The conventions of C calls, in Rust's terms.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::io;

use crate::Error;

/// A peer with no receive posted asks for a pause of 0.64 ms, in the code of `ibv_modify_qp`.
pub(super) const RNR_PAUSE: u8 = 12;
/// The most retries after silence. After a pause, it means for ever.
pub(super) const RETRIES: u8 = 7;

/// A pointer to an object of rdma-core, which any thread may use. Compared by address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Raw<Pointer>(pub(super) Pointer);

// SAFETY: rdma-core's objects are thread-safe, and following the pointer is unsafe anyway.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<*mut T> {}

impl<T> Raw<*mut T> {
    /// The pointer, for closures, which would capture only the field if they named it.
    pub(super) fn get(self) -> *mut T {
        self.0
    }
}

/// For a call that fails with null and `errno`.
pub(super) fn created<T>(object: *mut T) -> io::Result<Raw<*mut T>> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(Raw(object)) }
}

/// For a call that fails with -1 and `errno`, or with the number itself, of either sign.
pub(super) fn succeeded(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
    }
}

pub(super) fn refused(what: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Device { what, cause }
}

/// Reports a failure in a destructor, which can only leak the object.
pub(super) fn note_leak(what: &str, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("the device would not destroy {what}: {error}");
    }
}

pub(super) fn text(field: &[c_char]) -> String {
    let bytes = field.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}
