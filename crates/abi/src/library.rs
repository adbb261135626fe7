//! The system's libibverbs and librdmacm, loaded at run time so that neither is needed to build
//! or to start.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::{MaybeUninit, offset_of, transmute_copy};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use libc::sockaddr;

use crate::cm::*;
use crate::device::*;
use crate::objects::*;

/// Why a library or one of its functions could not be found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; install rdma-core 28 or later")]
pub struct LoadError(String);

/// The current version of the function `name`: from the next library in the process that has it,
/// which skips the caller's own and honours `LD_PRELOAD`, or else from `soname`.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub unsafe fn find_function<F>(soname: &CStr, name: &CStr) -> Result<F, LoadError> {
    // SAFETY: all strings end in NUL, `dladdr` fills `owner` when it succeeds, and no handle is
    // ever closed. The libraries' constructors only register themselves. `F` is the caller's promise.
    unsafe {
        // Before glibc 2.36, RTLD_NEXT gives a function's oldest version, so it only names the file.
        let (next, mut owner) =
            (libc::dlsym(libc::RTLD_NEXT, name.as_ptr()), MaybeUninit::uninit());
        let found = !next.is_null() && libc::dladdr(next, owner.as_mut_ptr()) != 0;
        let file = if found { owner.assume_init().dli_fname } else { soname.as_ptr() };
        let library = libc::dlopen(file, libc::RTLD_NOW | libc::RTLD_LOCAL);
        let function =
            if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) };
        NonNull::new(function).map(|function| transmute_copy(&function)).ok_or_else(|| {
            let why = libc::dlerror();
            let why = if why.is_null() { name } else { CStr::from_ptr(why) };
            LoadError(why.to_string_lossy().into_owned())
        })
    }
}

macro_rules! library {
    ($name:ident = $soname:literal { $($function:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        /// The functions of one of rdma-core's libraries, under their C names.
        #[allow(missing_docs)]
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $name {
            /// Loads the library at the first call. It stays loaded.
            pub fn get() -> Result<&'static Self, &'static LoadError> {
                static LOADED: OnceLock<Result<$name, LoadError>> = OnceLock::new();
                let load = || Ok(Self {$(
                    $function: {
                        let name = concat!(stringify!($function), "\0").as_bytes();
                        let name = CStr::from_bytes_until_nul(name).unwrap_or_default();
                        // SAFETY: this is the function's signature in rdma-core's headers.
                        unsafe { find_function($soname, name) }?
                    },
                )*});
                LOADED.get_or_init(load).as_ref()
            }
        }
    };
}

library!(LibVerbs = c"libibverbs.so.1" {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
});

library!(LibCm = c"librdmacm.so.1" {
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
});

/// A copy of the slots of the [`verbs_context`] around `context`. Those that it lacks are empty.
///
/// # Safety
/// `context` is open.
unsafe fn extensions(context: *mut ibv_context) -> verbs_context {
    let (mut slots, end) = (verbs_context::default(), offset_of!(verbs_context, context));
    // SAFETY: an extended context ends a `verbs_context`, whose size stands just before it. Older
    // releases lack slots at the front, so no more than that size is read.
    unsafe {
        if ptr::eq((*context).abi_compat, VERBS_ABI_IS_EXTENDED) {
            let size = context.cast::<usize>().sub(1).read();
            let len = size.saturating_sub(size_of::<ibv_context>()).min(end);
            let from = context.cast::<u8>().sub(len);
            (&raw mut slots).cast::<u8>().add(end - len).copy_from(from, len);
        }
    }
    slots
}

impl LibVerbs {
    /// The function of this name. A library that lacks it marks no pages, so nothing happens.
    ///
    /// # Safety
    /// The range is that of a pinned region, whose release will not name it again.
    pub unsafe fn ibv_dofork_range(&self, start: *mut c_void, len: usize) {
        type Unmark = unsafe extern "C" fn(*mut c_void, usize) -> c_int;
        static FOUND: OnceLock<Option<Unmark>> = OnceLock::new();
        // SAFETY: that is its signature in rdma-core, where it only calls `madvise` on the range.
        unsafe {
            let load = || find_function(c"libibverbs.so.1", c"ibv_dofork_range").ok();
            if let Some(unmark) = FOUND.get_or_init(load) {
                unmark(start, len);
            }
        }
    }

    /// The header's inline function of this name.
    ///
    /// # Safety
    /// `context` is open.
    pub unsafe fn ibv_query_device_ex(
        &self,
        context: *mut ibv_context,
        attr: &mut ibv_device_attr_ex,
    ) -> c_int {
        // SAFETY: the context is open, and the provider writes no more than the size given.
        unsafe {
            let (query, size) = (extensions(context).query_device_ex, size_of_val(attr));
            match query.map(|query| query(context, ptr::null(), attr, size)) {
                None | Some(libc::EOPNOTSUPP | libc::ENOSYS) => {
                    *attr = ibv_device_attr_ex::default();
                    (self.ibv_query_device)(context, &mut attr.orig_attr)
                }
                Some(result) => result,
            }
        }
    }

    /// The header's inline function of this name, for one range.
    ///
    /// # Safety
    /// `pd` is allocated.
    pub unsafe fn ibv_advise_mr(
        &self,
        pd: *mut ibv_pd,
        advice: c_uint,
        flags: u32,
        mut range: ibv_sge,
    ) -> c_int {
        // SAFETY: a domain's context is open, and the provider reads one range.
        unsafe {
            (extensions((*pd).context).advise_mr)
                .map_or(libc::EOPNOTSUPP, |advise| advise(pd, advice, flags, &mut range, 1))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_libraries_have_every_function() {
        if let Err(error) = LibVerbs::get().and(LibCm::get()) {
            let absent = error.0.contains("cannot open") && std::env::var_os("CI").is_none();
            assert!(absent, "{error}");
            eprintln!("skipped: {error}");
        }
    }

    #[test]
    fn a_context_has_only_the_extensions_within_its_size() {
        unsafe extern "C" fn refuse() -> c_int {
            libc::EOPNOTSUPP
        }
        let has = |abi_compat, sz| {
            let context = ibv_context { abi_compat, ..Default::default() };
            let (modify_cq, query_rt_values) = (Some(refuse as _), Some(refuse as _));
            let mut all =
                verbs_context { modify_cq, query_rt_values, sz, context, ..Default::default() };
            let all = &raw mut all;
            // SAFETY: the context ends a `verbs_context` that has all the slots known here.
            let found = unsafe { extensions(&raw mut (*all).context) };
            [found.modify_cq.is_some(), found.query_rt_values.is_some()]
        };
        let size = size_of::<verbs_context>();
        let older = size - offset_of!(verbs_context, query_rt_values);
        assert_eq!(has(VERBS_ABI_IS_EXTENDED, size + 64), [true, true]);
        assert_eq!(has(VERBS_ABI_IS_EXTENDED, older), [false, true]);
        assert_eq!(has(VERBS_ABI_IS_EXTENDED, older - size_of::<usize>()), [false, false]);
        assert_eq!(has(ptr::null_mut(), size), [false, false]);
    }

    #[test]
    fn a_missing_library_is_named_with_the_cure() {
        // SAFETY: nothing is found.
        let found = unsafe { find_function::<fn()>(c"libabsent.so.9", c"absent_function") };
        let error = found.unwrap_err().to_string();
        assert!(error.contains("libabsent.so.9") && error.contains("rdma-core"), "{error}");
    }
}
