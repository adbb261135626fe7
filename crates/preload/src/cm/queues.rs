//! The queue pairs, completion queues and shared receive queues that belong to an id.

use std::ffi::c_int;
use std::ptr::null_mut;

use pageferry_abi::*;

use super::id::{Id, shared_context};
use crate::boundary::{INVALID, Out, Result, give, or_errno, or_minus_one, require, supports};
use crate::object::Owned;
use crate::verbs::{Channel, Cq, PORT, Pd, Qp, Srq};

const QP_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;

impl Id {
    /// Creates the id's queue pair, with the id's domain and queues where `init` names none.
    ///
    /// # Safety
    /// The pointers in `init` are null or live objects.
    pub(super) unsafe fn create_qp(&self, init: &mut ibv_qp_init_attr_ex) -> Result {
        let c = self.get(|c| *c);
        require(!c.verbs.is_null() && c.qp.is_null(), INVALID)?;
        if init.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || init.pd.is_null() {
            (init.pd, init.comp_mask) = (c.pd, init.comp_mask | IBV_QP_INIT_ATTR_PD);
        }
        let mut complete = *init;
        let created = self.create_missing_cqs(&mut complete).and_then(|()| {
            complete.srq = if init.srq.is_null() { c.srq } else { init.srq };
            // SAFETY: the caller's promise, and the id's own objects are alive.
            unsafe { Qp::create(&mut complete) }
        });
        let qp = created.inspect_err(|_| self.destroy_own_cqs())?;
        qp.enter(IBV_QPS_INIT);
        init.cap = complete.cap;
        self.set(|c| (c.qp, c.pd) = (qp.publish(), init.pd));
        Ok(())
    }

    fn create_missing_cqs(&self, init: &mut ibv_qp_init_attr_ex) -> Result {
        if init.send_cq.is_null() {
            let (channel, cq) = self.new_cq(init.cap.max_send_wr)?;
            self.set(|c| (c.send_cq_channel, c.send_cq) = (channel, cq));
            init.send_cq = cq;
        }
        if init.recv_cq.is_null() {
            if self.get(|c| c.recv_cq.is_null()) {
                let (channel, cq) = self.new_cq(init.cap.max_recv_wr)?;
                self.set(|c| (c.recv_cq_channel, c.recv_cq) = (channel, cq));
            }
            init.recv_cq = self.get(|c| c.recv_cq);
        }
        Ok(())
    }

    /// `rdma_verbs.h` insists that such a queue's context is the id.
    fn new_cq(&self, entries: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq)> {
        let context = shared_context()?;
        let channel = Channel::create(context)?;
        let cq = Cq::create(context, entries.max(1), self.as_c(), Some(&channel), 0)?;
        Ok((channel.publish(), cq.publish()))
    }

    /// A shared receive queue keeps the receive side's.
    fn destroy_own_cqs(&self) {
        let destroy = |channel: *mut ibv_comp_channel, cq: *mut ibv_cq| {
            // SAFETY: `new_cq` published both, and the id forgets them below.
            unsafe {
                drop((Owned::<Cq>::from_c(cq).take(), Owned::<Channel>::from_c(channel).take()))
            };
        };
        let c = self.get(|c| *c);
        destroy(c.send_cq_channel, c.send_cq);
        self.set(|c| (c.send_cq_channel, c.send_cq) = (null_mut(), null_mut()));
        if c.srq.is_null() {
            destroy(c.recv_cq_channel, c.recv_cq);
            self.set(|c| (c.recv_cq_channel, c.recv_cq) = (null_mut(), null_mut()));
        }
    }

    pub(super) fn destroy_qp(&self) {
        // SAFETY: by the C contract it is null or alive, and the id forgets it.
        let _may_be_null = Qp::destroy(unsafe { Owned::from_c(self.get(|c| c.qp)) });
        self.set(|c| c.qp = null_mut());
        self.destroy_own_cqs();
    }

    fn create_srq(&self, pd: Option<&Pd>, init: &ibv_srq_init_attr) -> Result {
        require(self.get(|c| !c.verbs.is_null() && c.srq.is_null()), INVALID)?;
        // SAFETY: by the C contract the id's domain is alive.
        let pd = pd.or(unsafe { Pd::from_c(self.get(|c| c.pd)) }).ok_or(INVALID)?;
        let srq = Srq::create(pd, init)?;
        self.set(|c| (c.srq, c.pd) = (srq.publish(), pd.as_c()));
        Ok(())
    }

    pub(super) fn destroy_srq(&self) {
        // SAFETY: by the C contract it is null or alive, and the id forgets it.
        if Srq::destroy(unsafe { Owned::from_c(self.get(|c| c.srq)) }).is_ok() {
            self.set(|c| c.srq = null_mut());
            if self.get(|c| c.qp.is_null()) {
                self.destroy_own_cqs();
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp(
    id: Option<&Id>,
    pd: *mut ibv_pd,
    init: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    or_minus_one(|| {
        let init = init.ok_or(INVALID)?;
        let mut extended = init.extended(pd);
        // SAFETY: the C contract.
        unsafe { id.ok_or(INVALID)?.create_qp(&mut extended) }?;
        init.cap = extended.cap;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: Option<&Id>, init: Option<&mut ibv_qp_init_attr_ex>) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe { id.ok_or(INVALID)?.create_qp(init.ok_or(INVALID)?) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_qp(id: Option<&Id>) {
    or_errno(|| id.map(Id::destroy_qp).ok_or(INVALID));
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(
    id: Option<&Id>,
    pd: Option<&Pd>,
    init: Option<&ibv_srq_init_attr>,
) -> c_int {
    or_minus_one(|| id.ok_or(INVALID)?.create_srq(pd, init.ok_or(INVALID)?))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(id: Option<&Id>, init: Option<&ibv_srq_init_attr_ex>) -> c_int {
    or_minus_one(|| {
        let init = init.ok_or(INVALID)?;
        let has = |field| init.comp_mask & field != 0;
        supports(
            !has(IBV_SRQ_INIT_ATTR_TYPE) || init.srq_type == IBV_SRQT_BASIC,
            "shared receive queues for XRC or tag matching",
        )?;
        // SAFETY: the C contract.
        let pd = has(IBV_SRQ_INIT_ATTR_PD).then(|| unsafe { Pd::from_c(init.pd) }).flatten();
        let basic = ibv_srq_init_attr { srq_context: init.srq_context, attr: init.attr };
        id.ok_or(INVALID)?.create_srq(pd, &basic)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_srq(id: Option<&Id>) {
    or_errno(|| id.map(Id::destroy_srq).ok_or(INVALID));
}

/// Tells a program that brings its own queue pair how to move it to `attr.qp_state`.
#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    _: Option<&Id>,
    attr: Option<&mut ibv_qp_attr>,
    mask: Out<'_, c_int>,
) -> c_int {
    or_minus_one(|| {
        let attr = attr.ok_or(INVALID)?;
        let qp_state = attr.qp_state;
        *attr = ibv_qp_attr {
            qp_state,
            qp_access_flags: QP_ACCESS,
            port_num: PORT,
            ..Default::default()
        };
        match qp_state {
            IBV_QPS_INIT | IBV_QPS_RTR => {
                give(mask, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT)
            }
            // Connecting makes that move.
            IBV_QPS_RTS => give(mask, 0),
            _ => Err(INVALID),
        }
    })
}
