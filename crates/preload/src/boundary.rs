//! Crossing from C and back: the conventions for arrays and results.

use std::mem::MaybeUninit;
use std::{ptr, slice};

pub(crate) use pageferry_abi::boundary::{
    Errno, Result, catch, complain_once, guard, or_errno, or_minus_one, or_null,
};

pub(crate) const INVALID: Errno = Errno(libc::EINVAL);

/// Names `what` on standard error, the first time.
#[cold]
pub(crate) fn unsupported(what: &'static str) -> Errno {
    complain_once(what, format_args!("the soft device does not support {what}"));
    Errno(libc::EOPNOTSUPP)
}

/// Fails as [`unsupported`] unless `condition` holds.
pub(crate) fn supports(condition: bool, otherwise: &'static str) -> Result {
    if condition { Ok(()) } else { Err(unsupported(otherwise)) }
}

/// Fails with `errno` unless `condition` holds.
pub(crate) fn require(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

/// Converts between integer types; a value that does not fit is the program's mistake.
pub(crate) fn fit<T>(value: impl TryInto<T>) -> Result<T> {
    value.try_into().map_err(|_| INVALID)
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
