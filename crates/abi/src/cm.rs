//! The connection manager, librdmacm.

use std::ffi::{c_int, c_uint, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use crate::device::*;
use crate::objects::*;

c_structs! {
    rdma_event_channel {
        fd: c_int,
    }

    rdma_addr {
        src_storage: sockaddr_storage,
        dst_storage: sockaddr_storage,
        sgid as "addr.ibaddr.sgid": ibv_gid,
        dgid as "addr.ibaddr.dgid": ibv_gid,
        pkey as "addr.ibaddr.pkey": u16,
    }

    rdma_route {
        addr: rdma_addr,
        path_rec: *mut c_void,
        num_paths: c_int,
    }

    rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: c_uint,
        port_num: u8,
        event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel,
        send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        pd: *mut ibv_pd,
        qp_type: c_uint,
    }

    rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    rdma_cm_event [Back] {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: c_uint,
        status: c_int,
        conn as "param.conn": rdma_conn_param,
        _datagram: [u64; 4],
    }

    rdma_addrinfo {
        ai_flags: c_int,
        ai_family: c_int,
        ai_qp_type: c_int,
        ai_port_space: c_int,
        ai_src_len: socklen_t,
        ai_dst_len: socklen_t,
        ai_src_addr: *mut sockaddr,
        ai_dst_addr: *mut sockaddr,
        _names_route_and_private_data: [usize; 6],
        ai_next: *mut rdma_addrinfo,
    }
}
