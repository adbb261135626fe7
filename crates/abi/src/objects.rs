//! A context and all that is made from it. They point to each other, so they share one module.

use std::ffi::{c_int, c_uint, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use crate::device::*;

/// The value of [`ibv_context::abi_compat`] in a context that ends a [`verbs_context`].
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

/// The `wr` member of [`ibv_send_wr`]; the opcode tells which field counts.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub union ibv_send_target {
    pub rdma: ibv_send_rdma,
    pub atomic: ibv_send_atomic,
}

c_structs! {
    ibv_context_ops {
        _before_alloc_mw: [usize; 7],
        alloc_mw: slot!(=> *mut c_void),
        _before_poll_cq: [usize; 3],
        poll_cq: slot!(*mut ibv_cq, c_int, *mut ibv_wc => c_int),
        req_notify_cq: slot!(*mut ibv_cq, c_int => c_int),
        _before_post_srq_recv: [usize; 7],
        post_srq_recv: slot!(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        _before_post_send: [usize; 4],
        post_send: slot!(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr => c_int),
        post_recv: slot!(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        _rest: [usize; 5],
    }

    ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    verbs_context [Front] {
        query_port: slot!(*mut ibv_context, u8, *mut ibv_port_attr, usize => c_int),
        advise_mr: slot!(*mut ibv_pd, c_uint, u32, *mut ibv_sge, u32 => c_int),
        // Slots that are only ever filled with a refusal leave their arguments out.
        alloc_null_mr: slot!(=> *mut c_void),
        _before_create_counters: [usize; 2],
        create_counters: slot!(=> *mut c_void),
        _before_alloc_dm: [usize; 2],
        alloc_dm: slot!(=> *mut c_void),
        _before_modify_qp_rate_limit: [usize; 4],
        modify_qp_rate_limit: slot!(=> c_int),
        alloc_parent_domain: slot!(=> *mut c_void),
        _dealloc_td: usize,
        alloc_td: slot!(=> *mut c_void),
        modify_cq: slot!(=> c_int),
        _before_create_wq: [usize; 5],
        create_wq: slot!(=> *mut c_void),
        query_rt_values: slot!(=> c_int),
        create_cq_ex: slot!(*mut ibv_context, *mut ibv_cq_init_attr_ex => *mut ibv_cq_ex),
        _private: usize,
        query_device_ex: slot!(*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize => c_int),
        _before_create_flow: [usize; 2],
        ibv_create_flow: slot!(=> *mut c_void),
        _before_create_qp_ex: [usize; 2],
        create_qp_ex: slot!(*mut ibv_context, *mut ibv_qp_init_attr_ex => *mut ibv_qp),
        _get_srq_num: usize,
        create_srq_ex: slot!(=> *mut c_void),
        open_xrcd: slot!(=> *mut c_void),
        _close_xrcd: usize,
        _placeholder: u64,
        sz: usize,
        context: ibv_context,
    }

    ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }

    ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    ibv_cq_init_attr_ex [Back] {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    ibv_cq_ex [Back] {
        cq as "_spelled_out_in_c": ibv_cq,
        comp_mask: u32,
        status: c_uint,
        wr_id: u64,
        start_poll: slot!(*mut ibv_cq_ex, *mut u32 => c_int),
        next_poll: slot!(*mut ibv_cq_ex => c_int),
        end_poll: slot!(*mut ibv_cq_ex),
        read_opcode: slot!(*mut ibv_cq_ex => u32),
        read_vendor_err: slot!(*mut ibv_cq_ex => u32),
        read_byte_len: slot!(*mut ibv_cq_ex => u32),
        read_imm_data: slot!(*mut ibv_cq_ex => u32),
        read_qp_num: slot!(*mut ibv_cq_ex => u32),
        read_src_qp: slot!(*mut ibv_cq_ex => u32),
        read_wc_flags: slot!(*mut ibv_cq_ex => u32),
        read_slid: slot!(*mut ibv_cq_ex => u32),
        read_sl: slot!(*mut ibv_cq_ex => u8),
        read_dlid_path_bits: slot!(*mut ibv_cq_ex => u8),
        _offloads: [usize; 5],
    }

    ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    ibv_srq_init_attr {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }

    ibv_srq_init_attr_ex [Back] {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: c_uint,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        cq: *mut ibv_cq,
        tm_cap: [u32; 2],
    }

    ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: c_uint,
        qp_type: c_uint,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    ibv_qp_ex [Back] {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: c_uint,
        wr_atomic_cmp_swp: slot!(*mut ibv_qp_ex, u32, u64, u64, u64),
        wr_atomic_fetch_add: slot!(*mut ibv_qp_ex, u32, u64, u64),
        _windows: [usize; 2],
        wr_rdma_read: slot!(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write: slot!(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write_imm: slot!(*mut ibv_qp_ex, u32, u64, u32),
        wr_send: slot!(*mut ibv_qp_ex),
        wr_send_imm: slot!(*mut ibv_qp_ex, u32),
        _other_transports: [usize; 4],
        wr_set_inline_data: slot!(*mut ibv_qp_ex, *mut c_void, usize),
        wr_set_inline_data_list: slot!(*mut ibv_qp_ex, usize, *const ibv_data_buf),
        wr_set_sge: slot!(*mut ibv_qp_ex, u32, u64, u32),
        wr_set_sge_list: slot!(*mut ibv_qp_ex, usize, *const ibv_sge),
        wr_start: slot!(*mut ibv_qp_ex),
        wr_complete: slot!(*mut ibv_qp_ex => c_int),
        wr_abort: slot!(*mut ibv_qp_ex),
        _atomic_write: usize,
    }

    ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }

    ibv_qp_init_attr_ex [Back] {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        create_flags: u32,
        max_tso_header: u16,
        _hashing: [usize; 3],
        _hashed_fields: u64,
        source_qpn: u32,
        send_ops_flags: u64,
    }

    ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    ibv_send_rdma as "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    ibv_send_atomic as "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data: u32,
        wr: ibv_send_target,
        _xrc_and_windows: [usize; 4],
        _window_range: [u64; 3],
    }

    ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
}

impl ibv_qp_init_attr {
    /// The extended form, for the domain `pd`.
    pub fn extended(&self, pd: *mut ibv_pd) -> ibv_qp_init_attr_ex {
        let Self { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *self;
        ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: crate::IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        }
    }
}
