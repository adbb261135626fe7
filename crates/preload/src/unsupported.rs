//! Calls that the soft device does not support. They are exported all the same, because the real
//! libraries would crash on our objects. The C calling convention lets them ignore their arguments.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::boundary::UNSUPPORTED;

macro_rules! refuse {
    ($($type:ty = $result:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            UNSUPPORTED.raise();
            $result
        }
    )*)*};
}

refuse! {
    *mut c_void = ptr::null_mut() =>
        ibv_create_ah ibv_create_ah_from_wc ibv_import_device ibv_import_dm ibv_import_mr
        ibv_import_pd ibv_reg_dmabuf_mr
        // Of releases after rdma-core 44.
        ibv_alloc_dmah ibv_reg_mr_ex ibv_reg_buf_mr;
    c_int = UNSUPPORTED.0 =>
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
