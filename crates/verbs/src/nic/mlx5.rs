//! Queue pairs on mlx5 that leave all stores to the device.
//!
//! By default that driver carries a small message inside its completion, and polling copies it to
//! the posted address without looking at the key. Safe code may have dropped the region by then.
#![allow(unsafe_code)]

use std::io;
use std::sync::LazyLock;

use pageferry_abi::*;

use super::ffi::created;
use super::pd::Pd;

const HAS_CREATE_FLAGS: u64 = 1;
const DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;

/// `struct mlx5dv_qp_init_attr`.
#[repr(C)]
struct Options {
    comp_mask: u64,
    create_flags: u32,
    unused: [u64; 8],
}

type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type Create =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut Options) -> *mut ibv_qp;

// SAFETY: these are their signatures in mlx5dv.h.
static DRIVER: LazyLock<Option<(IsSupported, Create)>> = LazyLock::new(|| unsafe {
    let is_supported = find_function(c"libmlx5.so.1", c"mlx5dv_is_supported").ok()?;
    Some((is_supported, find_function(c"libmlx5.so.1", c"mlx5dv_create_qp").ok()?))
});

/// `None` on any other device. The ledger learns of the queue pair at its first modification.
///
/// # Safety
/// The queues in `init` exist, on the domain's device.
pub(super) unsafe fn create_qp(
    pd: &Pd,
    init: &ibv_qp_init_attr,
) -> Option<io::Result<*mut ibv_qp>> {
    let ((is_supported, create), context) = ((*DRIVER)?, pd.context.raw.0);
    let mut init = init.extended(pd.raw.0);
    let mut options = Options {
        comp_mask: HAS_CREATE_FLAGS,
        create_flags: DISABLE_SCATTER_TO_CQE,
        unused: [0; 8],
    };
    // SAFETY: the domain keeps its context open, and the rest is the caller's promise.
    unsafe {
        is_supported((*context).device)
            .then(|| Ok(created(create(context, &mut init, &mut options))?.0))
    }
}
