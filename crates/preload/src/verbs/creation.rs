//! Creating and destroying queue pairs.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use pageferry_abi::*;
use pageferry_verbs::{ConnectionError, QueuePairConfig};
use parking_lot::Mutex;

use super::context::ContextArgument;
use super::queue_pair::{DIRECTORY, QpState};
use super::request::UNKNOWN_OPERATIONS;
use super::{Cq, PORT, Pd, Qp, Srq, batch};
use crate::boundary::{INVALID, Result, or_errno, or_null, require, supports};
use crate::events::Outbox;
use crate::object::{Owned, Turn};
use crate::process::Process;

/// NICs grant some inline bytes unasked, and programs such as `rdma_xclient` count on them.
const MIN_INLINE_BYTES: u32 = 64;

impl Qp {
    /// Creates it, and writes the capacities that it got back to `init`.
    ///
    /// # Safety
    /// The pointers in `init` are null or live objects.
    pub(crate) unsafe fn create(init: &mut ibv_qp_init_attr_ex) -> Result<Arc<Self>> {
        let has = |field| init.comp_mask & field != 0;
        let known =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        let extended = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        supports(init.qp_type != IBV_QPT_UD, "datagram (UD) queue pairs")?;
        supports(init.qp_type == IBV_QPT_RC, "UC, XRC and raw queue pairs")?;
        let is_plain =
            !has(!known) && (!has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || init.create_flags == 0);
        supports(is_plain, "creation flags and offloads on a queue pair")?;
        supports(!extended || init.send_ops_flags & !batch::OPERATIONS == 0, UNKNOWN_OPERATIONS)?;
        require(has(IBV_QP_INIT_ATTR_PD), INVALID)?;
        // SAFETY: the caller's promise.
        let (pd, sends, receives, srq) = unsafe {
            let cq = |pointer| Cq::from_c::<ibv_cq>(pointer).ok_or(INVALID);
            let pd = Pd::from_c(init.pd).ok_or(INVALID)?;
            (pd, cq(init.send_cq)?, cq(init.recv_cq)?, Srq::from_c(init.srq))
        };

        let mut cap = init.cap;
        cap.max_inline_data = cap.max_inline_data.max(MIN_INLINE_BYTES);
        if srq.is_some() {
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        }
        let process = Process::current()?;
        let directory = DIRECTORY.get();
        process.descriptors.admit(directory.lock().len() + 1)?;
        let (events, by_hand) = (Outbox::new(&pd.context.events), Arc::<AtomicBool>::default());
        let mut config = QueuePairConfig::new(&sends.queue);
        config.receive_completions = receives.queue.clone();
        (config.send_depth, config.receive_depth) = (cap.max_send_wr, cap.max_recv_wr);
        config.max_slices = cap.max_send_sge.max(cap.max_recv_sge).max(1);
        config.max_inline = cap.max_inline_data;
        config.shared_receives = srq.map(|srq| srq.queue.clone());
        config.on_fault =
            Some(Arc::new(on_fault(process, events.clone(), by_hand.clone(), srq.is_some())));
        let pair = pd.domain.queue_pair(config)?;

        let qp_base = ibv_qp {
            context: pd.context.head(),
            qp_context: init.qp_context,
            pd: init.pd,
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            srq: init.srq,
            handle: pair.number().0,
            qp_num: pair.number().0,
            state: IBV_QPS_RESET,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let mut c = ibv_qp_ex { qp_base, ..Default::default() };
        if extended {
            batch::fill_slots(&mut c);
        }
        let attributes =
            ibv_qp_attr { cap, port_num: PORT, path_mtu: IBV_MTU_4096, ..Default::default() };
        let state = QpState {
            pair,
            signal_all: init.sq_sig_all != 0,
            batch: Turn::default(),
            events,
            attributes: Mutex::new(attributes),
            asked_state: AtomicU32::new(IBV_QPS_INIT),
            by_hand,
            process,
            directory,
            _parents: (pd.share(), [sends.share(), receives.share()], srq.map(Srq::share)),
        };
        let qp = Self::new(c, state);
        qp.events.receipts.name(qp.as_c::<ibv_qp>());
        directory.lock().insert(qp.pair.number().0, Arc::downgrade(&qp));
        init.cap = cap;
        Ok(qp)
    }
}

fn on_fault(
    process: &'static Process,
    events: Arc<Outbox<c_uint>>,
    by_hand: Arc<AtomicBool>,
    shares_receives: bool,
) -> impl Fn(ConnectionError) {
    move |error| {
        // The connection manager reports on its own connections.
        if by_hand.load(Ordering::Relaxed) {
            process.status.failed(format_args!("a queue pair failed: {error}"));
        }
        events.post(match error {
            ConnectionError::Access(_) => IBV_EVENT_QP_ACCESS_ERR,
            ConnectionError::Protocol(_) => IBV_EVENT_QP_REQ_ERR,
            _ => IBV_EVENT_QP_FATAL,
        });
        if shares_receives {
            events.post(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: Option<&mut ibv_qp_init_attr>) -> *mut ibv_qp {
    or_null(|| {
        let init = init.ok_or(INVALID)?;
        let mut extended = init.extended(pd);
        // SAFETY: the C contract.
        let qp = unsafe { Qp::create(&mut extended) }?;
        init.cap = extended.cap;
        Ok(qp.publish())
    })
}

pub(super) extern "C" fn create_qp_ex(
    _: ContextArgument,
    init: Option<&mut ibv_qp_init_attr_ex>,
) -> *mut ibv_qp {
    // SAFETY: the C contract.
    or_null(|| Ok(unsafe { Qp::create(init.ok_or(INVALID)?) }?.publish()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Owned<Qp>) -> c_int {
    or_errno(|| Qp::destroy(qp))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Option<&Qp>) -> *mut ibv_qp_ex {
    qp.filter(|qp| qp.get(|c| c.wr_start.is_some())).map_or(ptr::null_mut(), Qp::as_c)
}

/// Promises nothing: a Write's last bytes come last, but lanes may reorder the others.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: Option<&Qp>, _opcode: c_uint, _flags: u32) -> c_int {
    0
}
