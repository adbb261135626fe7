//! A queue pair's states and attributes, and connecting one by hand.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering;

use pageferry_abi::*;
use pageferry_verbs::{Access, Gid, QueuePairNumber, QueuePairState};

use super::{PORT, Qp};
use crate::boundary::{INVALID, Out, Result, give, or_errno, require, supports, unsupported};

impl Qp {
    /// Records a state that the program, or the connection manager for it, has asked for.
    pub(crate) fn enter(&self, state: c_uint) {
        self.asked_state.store(state, Ordering::Relaxed);
        self.set(|c| c.qp_base.state = state);
    }

    fn state(&self) -> c_uint {
        match self.pair.state() {
            QueuePairState::Error => IBV_QPS_ERR,
            QueuePairState::Ready if !self.by_hand.load(Ordering::Relaxed) => IBV_QPS_RTS,
            _ => self.asked_state.load(Ordering::Relaxed),
        }
    }

    fn modify(&self, new: &ibv_qp_attr, mask: c_int) -> Result {
        let has = |field| mask & field != 0;
        let max_reads = self.process.device.attributes().max_reads;
        supports(!has(IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT), "alternate paths and rate limits")?;
        let valid = !has(IBV_QP_CAP | IBV_QP_QKEY)
            && (!has(IBV_QP_PORT) || new.port_num == PORT)
            && (!has(IBV_QP_PKEY_INDEX) || new.pkey_index == 0)
            && (!has(IBV_QP_CUR_STATE) || new.cur_qp_state == self.state())
            && (!has(IBV_QP_MAX_QP_RD_ATOMIC) || new.max_rd_atomic <= max_reads)
            && (!has(IBV_QP_MAX_DEST_RD_ATOMIC) || new.max_dest_rd_atomic <= max_reads);
        require(valid, INVALID)?;

        let mut kept = self.attributes.lock();
        if has(IBV_QP_STATE) {
            self.change_state(new, mask)?;
        }
        if has(IBV_QP_ACCESS_FLAGS) {
            self.pair.allow(Access::from_bits_truncate(new.qp_access_flags))?;
        }
        macro_rules! keep {
            ($($bit:ident => $field:ident,)*) => {$(
                if has($bit) {
                    kept.$field = new.$field;
                }
            )*};
        }
        keep! {
            IBV_QP_ACCESS_FLAGS => qp_access_flags,
            IBV_QP_AV => ah_attr,
            IBV_QP_PATH_MTU => path_mtu,
            IBV_QP_TIMEOUT => timeout,
            IBV_QP_RETRY_CNT => retry_cnt,
            IBV_QP_RNR_RETRY => rnr_retry,
            IBV_QP_RQ_PSN => rq_psn,
            IBV_QP_SQ_PSN => sq_psn,
            IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic,
            IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
            IBV_QP_MIN_RNR_TIMER => min_rnr_timer,
            IBV_QP_DEST_QPN => dest_qp_num,
        }
        Ok(())
    }

    fn change_state(&self, new: &ibv_qp_attr, mask: c_int) -> Result {
        // A program that brings its own queue pair to the connection manager walks through the
        // states even after it is connected, so what counts is the state that it asked for.
        match (self.asked_state.load(Ordering::Relaxed), new.qp_state) {
            (_, IBV_QPS_RESET) => {
                self.pair.reset()?;
                self.by_hand.store(false, Ordering::Relaxed);
            }
            (asked, IBV_QPS_ERR) => {
                self.pair.fail()?;
                if asked != IBV_QPS_ERR && self.pair.config().shared_receives.is_some() {
                    self.events.post(IBV_EVENT_QP_LAST_WQE_REACHED);
                }
            }
            (IBV_QPS_INIT, IBV_QPS_RTR) if mask & IBV_QP_AV != 0 => {
                require(mask & IBV_QP_DEST_QPN != 0, INVALID)?;
                self.connect_by_hand(&new.ah_attr, new.dest_qp_num)?;
            }
            (IBV_QPS_RESET | IBV_QPS_INIT, IBV_QPS_INIT)
            | (IBV_QPS_INIT, IBV_QPS_RTR)
            | (IBV_QPS_RTR | IBV_QPS_RTS, IBV_QPS_RTS) => {}
            (_, IBV_QPS_RTS) if self.state() == IBV_QPS_RTS => {}
            (IBV_QPS_RTS, IBV_QPS_SQD) => return Err(unsupported("the SQD state")),
            _ => return Err(INVALID),
        }
        self.enter(new.qp_state);
        Ok(())
    }

    fn connect_by_hand(&self, path: &ibv_ah_attr, peer: u32) -> Result {
        let status = &self.process.status;
        if path.is_global == 0 {
            status.failed("the soft device has no LIDs: give the program a GID index, such as 0");
            return Err(INVALID);
        }
        self.by_hand.store(true, Ordering::Relaxed);
        self.pair.connect_by_hand(Gid(path.grh.dgid.raw), QueuePairNumber(peer)).map_err(|error| {
            self.by_hand.store(false, Ordering::Relaxed);
            status.refused(error)
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Option<&Qp>, new: Option<&ibv_qp_attr>, mask: c_int) -> c_int {
    or_errno(|| qp.ok_or(INVALID)?.modify(new.ok_or(INVALID)?, mask))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Option<&Qp>,
    attr: Out<'_, ibv_qp_attr>,
    _mask: c_int,
    init: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    or_errno(|| {
        let qp = qp.ok_or(INVALID)?;
        let (kept, state) = (qp.attributes.lock(), qp.state());
        qp.set(|c| c.qp_base.state = state);
        give(attr, ibv_qp_attr { qp_state: state, cur_qp_state: state, ..*kept })?;
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = qp.get(|c| c.qp_base);
        let (cap, sq_sig_all) = (kept.cap, qp.signal_all.into());
        give(init, ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all })
    })
}
