//! Shared receive queues.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pageferry_abi::*;
use pageferry_verbs::SharedReceiveQueue;

use super::Pd;
use crate::boundary::{INVALID, Out, Result, give, or_errno, or_null, require};
use crate::events::Outbox;
use crate::object::{Object, Owned};

pub(crate) type Srq = Object<ibv_srq, SrqState>;

pub(crate) struct SrqState {
    pub(super) queue: SharedReceiveQueue,
    pub(super) events: Arc<Outbox<c_uint>>,
    shape: ibv_srq_attr,
    /// 0 once the event has fired.
    limit: Arc<AtomicU32>,
    _pd: Arc<Pd>,
}

impl Srq {
    pub(crate) fn create(pd: &Pd, init: &ibv_srq_init_attr) -> Result<Arc<Self>> {
        require(init.attr.max_wr > 0, INVALID)?;
        let shape = ibv_srq_attr { max_sge: init.attr.max_sge.max(1), ..init.attr };
        let queue = pd.domain.shared_receive_queue(shape.max_wr, shape.max_sge)?;
        let (context, srq_context) = (pd.context.head(), init.srq_context);
        let c = ibv_srq { context, srq_context, pd: pd.as_c(), ..Default::default() };
        let (events, limit) = (Outbox::new(&pd.context.events), Arc::default());
        let srq = Self::new(c, SrqState { queue, events, shape, limit, _pd: pd.share() });
        srq.events.receipts.name(srq.as_c::<ibv_srq>());
        Ok(srq)
    }

    pub(crate) fn destroy(srq: Owned<Self>) -> Result {
        srq.take_if_unused()?.events.close();
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: Option<&Pd>, init: Option<&ibv_srq_init_attr>) -> *mut ibv_srq {
    or_null(|| Ok(Srq::create(pd.ok_or(INVALID)?, init.ok_or(INVALID)?)?.publish()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Owned<Srq>) -> c_int {
    or_errno(|| Srq::destroy(srq))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Option<&Srq>, out: Out<'_, ibv_srq_attr>) -> c_int {
    or_errno(|| {
        let srq = srq.ok_or(INVALID)?;
        give(out, ibv_srq_attr { srq_limit: srq.limit.load(Ordering::Relaxed), ..srq.shape })
    })
}

/// Sets the limit. The device does not claim that it can resize the queue.
#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Option<&Srq>, attr: Option<&ibv_srq_attr>, mask: c_int) -> c_int {
    or_errno(|| {
        let (srq, wanted) = (srq.ok_or(INVALID)?, attr.ok_or(INVALID)?.srq_limit);
        if mask == 0 {
            return Ok(());
        }
        require(mask == IBV_SRQ_LIMIT && wanted <= srq.shape.max_wr, INVALID)?;
        let (events, limit) = (srq.events.clone(), srq.limit.clone());
        limit.store(wanted, Ordering::Relaxed);
        Ok(srq.queue.watch(wanted, move || {
            limit.store(0, Ordering::Relaxed);
            events.post(IBV_EVENT_SRQ_LIMIT_REACHED);
        })?)
    })
}
