//! Wraps registration, and the lifetimes of domains and queue pairs, in the real libibverbs.
//! `pageferry run --device nic` preloads this library.
//!
//! Each function hands one C call to [`pageferry_verbs::tuned`]. "The C contract" means that the
//! program passes live objects and valid pointers, as the real libraries demand too.

#![allow(unsafe_code, reason = "C entry points are this crate's only job")]

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::mem::transmute;
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};

use pageferry_abi::boundary::{Errno, Result, complain, or_errno, or_minus_one, or_null};
use pageferry_abi::*;
use pageferry_verbs::{Error, Policy, tuned};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    Policy::from_environment().unwrap_or_else(|error| {
        complain(format_args!("ignoring {}: {error}", Policy::VARIABLE));
        Policy::default()
    })
});

fn missing(error: &LoadError) -> Errno {
    complain(error);
    Errno(libc::ENOSYS)
}

fn real() -> Result<&'static LibVerbs> {
    LibVerbs::get().map_err(missing)
}

/// Says what `errno` cannot, but not again and again to a program that retries.
fn explain(error: Error) -> Errno {
    static LAST: AtomicI32 = AtomicI32::new(0);
    if LAST.swap(error.errno(), Ordering::Relaxed) != error.errno() {
        complain(&error);
    }
    Errno(error.errno())
}

/// All three exports come here, and none calls the real `ibv_reg_mr`, which would call back.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // Programs ask for on-demand paging to find out whether there is any.
    let report = if access & IBV_ACCESS_ON_DEMAND == 0 { explain } else { Errno::from };
    let range = (addr, length);
    // SAFETY: the program passes an allocated domain, and a range that the device may use.
    or_null(|| unsafe { tuned::reg_mr(real()?, pd, range, iova, access, *POLICY) }.map_err(report))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the program passes an allocated domain, and a range that the device may use.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the program passes an allocated domain, and a range that the device may use.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| Ok(unsafe { tuned::dereg_mr(real()?, mr) }?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    or_errno(|| Ok(tuned::fork_init(real()?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the C contract.
    or_null(|| Ok(unsafe { tuned::alloc_pd(real()?, context) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| Ok(unsafe { tuned::dealloc_pd(real()?, pd) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| Ok(unsafe { tuned::close_device(real()?, context) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the C contract.
    or_null(|| Ok(unsafe { tuned::create_qp(real()?, pd, init) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe {
        let mut attr = tuned::attributes_for_paging(*attr, *POLICY);
        Ok(tuned::modify_qp(real()?, qp, &mut attr, mask)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| Ok(unsafe { tuned::destroy_qp(real()?, qp) }?))
}

type Connect = unsafe extern "C" fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
type Cancellable = unsafe extern "C-unwind" fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;

unsafe fn connect(
    id: *mut rdma_cm_id,
    terms: *mut rdma_conn_param,
    function: fn(&LibCm) -> Connect,
) -> c_int {
    // SAFETY: the C contract.
    let (own_qp, mut terms) = unsafe { ((*id).qp.as_ref(), terms.as_ref().copied()) };
    let mut real = None;
    or_errno(|| {
        // SAFETY: by the C contract, private data is null or as long as the terms say.
        let private_data = terms.filter(|t| !t.private_data.is_null()).map(|t| unsafe {
            slice::from_raw_parts(t.private_data.cast(), t.private_data_len.into())
        });
        // The id's own queue pair takes precedence, as in librdmacm.
        if let Some(number) = own_qp.map(|qp| qp.qp_num).or(terms.map(|t| t.qp_num)) {
            tuned::before_connecting(number, private_data.unwrap_or_default())?;
        }
        // Without terms, librdmacm allows any number of retries itself.
        terms = terms.map(|terms| tuned::terms_for_paging(terms, *POLICY));
        real = Some(function(LibCm::get().map_err(missing)?));
        Ok(())
    });
    let terms = terms.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the C contract. It may block, and `pthread_cancel` then unwinds these frames, which
    // hold no destructor. The two types differ only in allowing that.
    real.map_or(-1, |real| unsafe { transmute::<Connect, Cancellable>(real)(id, terms) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    terms: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { connect(id, terms, |cm| cm.rdma_connect) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: *mut rdma_cm_id, terms: *mut rdma_conn_param) -> c_int {
    // SAFETY: the C contract.
    unsafe { connect(id, terms, |cm| cm.rdma_accept) }
}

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
        // SAFETY: that is its signature in mlx5dv.h.
        let real = unsafe { find_function::<Create>(c"libmlx5.so.1", c"mlx5dv_devx_obj_create") };
        let real = real.map_err(|error| missing(&error))?;
        // SAFETY: the C contract.
        let object = unsafe { real(context, input, input_len, output, output_len) };
        if object.is_null() { Err(io::Error::last_os_error().into()) } else { Ok(object) }
    })
}
