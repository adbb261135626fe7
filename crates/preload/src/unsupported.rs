//! Calls that the soft device does not support. They are exported all the same, because the real
//! libraries would crash on our objects. The C calling convention lets them ignore their arguments.

use std::ffi::{c_int, c_void};
use std::ptr;

use pageferry_abi::verbs_context;

use crate::boundary::{or_errno, unsupported};

/// A function that names `$what` as unsupported, sets `errno` and returns `$result`.
macro_rules! refusal {
    ($(#[$export:meta])? $name:ident, $what:expr, $type:ty, $result:expr) => {
        $(#[$export])?
        extern "C" fn $name() -> $type {
            or_errno(|| Err(unsupported($what)));
            $result
        }
    };
}

macro_rules! export {
    ($($type:ty = $result:expr => $($name:ident)*;)*) => {$($(
        refusal!(#[unsafe(no_mangle)] $name, stringify!($name), $type, $result);
    )*)*};
}

export! {
    *mut c_void = ptr::null_mut() =>
        ibv_create_ah ibv_create_ah_from_wc ibv_import_device ibv_import_dm ibv_import_mr
        ibv_import_pd ibv_reg_dmabuf_mr
        // Of releases after rdma-core 44.
        ibv_alloc_dmah ibv_reg_mr_ex ibv_reg_buf_mr;
    c_int = libc::EOPNOTSUPP =>
        ibv_attach_mcast ibv_destroy_ah ibv_detach_mcast ibv_query_ece
        ibv_resolve_eth_l2_from_gid ibv_set_ece
        ibv_dealloc_dmah ibv_query_port_speed;
    c_int = -1 =>
        ibv_init_ah_from_wc rdma_get_remote_ece rdma_join_multicast rdma_join_multicast_ex
        rdma_leave_multicast rdma_reject_ece rdma_set_local_ece rsocket
        rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event;
    c_int = pageferry_abi::IBV_REREG_MR_ERR_INPUT => ibv_rereg_mr;
    () = () => ibv_unimport_dm ibv_unimport_mr ibv_unimport_pd;
}

/// Fills the slots for what the device lacks. The headers' inline functions would refuse an empty
/// one without a word.
pub(crate) fn fill_slots(c: &mut verbs_context) {
    macro_rules! fill {
        ($($type:ty = $result:expr => $($slot:expr, $what:literal),*;)*) => {$($({
            refusal!(refuse, $what, $type, $result);
            $slot = Some(refuse);
        })*)*};
    }
    fill! {
        *mut c_void = ptr::null_mut() =>
            c.context.ops.alloc_mw, "memory windows",
            c.alloc_null_mr, "null regions",
            c.create_counters, "flow counters",
            c.alloc_dm, "device memory",
            c.alloc_parent_domain, "parent domains",
            c.alloc_td, "thread domains",
            c.create_wq, "work queues",
            c.ibv_create_flow, "flow steering",
            c.create_srq_ex, "shared receive queues for XRC or tag matching",
            c.open_xrcd, "XRC";
        c_int = libc::EOPNOTSUPP =>
            c.modify_qp_rate_limit, "rate limits",
            c.modify_cq, "moderating a completion queue",
            c.query_rt_values, "a device clock";
    }
}
