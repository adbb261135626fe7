//! Crossing from C and back: the conventions for failure, and for arrays and results.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::panic::{self, AssertUnwindSafe};
use std::{io, ptr, slice};

/// Why a call failed, as C is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);

pub(crate) type Result<T = (), E = Errno> = std::result::Result<T, E>;

impl Errno {
    /// Stores it in `errno`, and returns it.
    pub(crate) fn raise(self) -> c_int {
        // SAFETY: libc gives every thread a valid location.
        unsafe { *libc::__errno_location() = self.0 };
        self.0
    }
}

impl From<pageferry_verbs::Error> for Errno {
    fn from(error: pageferry_verbs::Error) -> Self {
        tracing::debug!("a verb failed: {error}");
        Self(error.errno())
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// Fails with `errno` unless `condition` holds.
pub(crate) fn require(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

/// Converts between integer types; a value that does not fit is the program's mistake.
pub(crate) fn fit<T>(value: impl TryInto<T>) -> Result<T> {
    value.try_into().map_err(|_| INVALID)
}

/// Runs `body` so that no panic reaches C.
#[inline]
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        mem::forget(payload); // Dropping it could panic again.
        Err(Errno(libc::EIO))
    })
}

/// Like [`catch`], and holds back `pthread_cancel`, which must not unwind frames with destructors.
#[inline]
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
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
pub(crate) fn or_errno(body: impl FnOnce() -> Result) -> c_int {
    guard(body).map_or_else(Errno::raise, |()| 0)
}

/// For calls that return 0, or -1 and set `errno`.
pub(crate) fn or_minus_one(body: impl FnOnce() -> Result) -> c_int {
    if or_errno(body) == 0 { 0 } else { -1 }
}

/// For calls that return a pointer, or null and set `errno`.
pub(crate) fn or_null<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(body).unwrap_or_else(|errno| {
        errno.raise();
        ptr::null_mut()
    })
}

/// Where C wants a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) fn give<T>(out: Out<'_, T>, value: T) -> Result {
    out.ok_or(INVALID)?.write(value);
    Ok(())
}

/// Gives `value` to a program whose headers make the struct `size` bytes long.
///
/// # Safety
/// `out` is null or has room for `size` bytes.
pub(crate) unsafe fn give_sized<T>(out: *mut T, size: usize, value: &T) -> Result {
    require(!out.is_null(), INVALID)?;
    let out = out.cast::<u8>();
    // SAFETY: neither call passes `size` bytes of `out`, or the end of `value`.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// A C array, which may be null if it is empty.
///
/// # Safety
/// `first` is null or points to `len` elements that stay as they are for `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(first: *const T, len: impl TryInto<usize>) -> Result<&'a [T]> {
    match fit(len)? {
        0 => Ok(&[]),
        _ if first.is_null() => Err(INVALID),
        // SAFETY: the caller's promise.
        len => Ok(unsafe { slice::from_raw_parts(first, len) }),
    }
}

/// Puts a function into a slot of a C table, through which the headers' inline functions call.
/// It takes one `_` for each argument.
///
/// # Safety
/// The function differs from the slot only by taking references where the slot has pointers.
macro_rules! slot {
    ($function:path $(, $argument:tt)*) => {{
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        let erased = std::mem::transmute::<_, unsafe extern "C" fn($($argument),*) -> _>(
            $function as unsafe extern "C" fn($($argument),*) -> _,
        );
        Some(erased)
    }};
}
pub(crate) use slot;
