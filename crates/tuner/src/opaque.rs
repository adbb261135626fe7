//! Queue pairs whose state the tuner cannot follow.

use std::ffi::c_void;
use std::io;
use std::mem::transmute;
use std::ptr::NonNull;

use pageferry_abi::boundary::or_null;
use pageferry_abi::{find_function, ibv_context};
use pageferry_verbs::tuned;

type Create =
    unsafe extern "C" fn(*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> *mut c_void;

/// mlx5's raw firmware commands, with which programs such as UCX make their own queue pairs.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_devx_obj_create(
    context: *mut ibv_context,
    input: *const c_void,
    input_len: usize,
    output: *mut c_void,
    output_len: usize,
) -> *mut c_void {
    or_null(|| {
        tuned::stop_deferring()?;
        let real = find_function(c"libmlx5.so.1", c"mlx5dv_devx_obj_create");
        let real = real.map_err(|error| crate::missing(&error))?;
        // SAFETY: that is its signature in mlx5dv.h, and the rest is the C contract.
        let object = unsafe {
            transmute::<NonNull<c_void>, Create>(real)(
                context, input, input_len, output, output_len,
            )
        };
        if object.is_null() { Err(io::Error::last_os_error().into()) } else { Ok(object) }
    })
}
