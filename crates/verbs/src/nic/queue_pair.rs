//! Queue pairs. They are made without a connection id, and lent to one by number.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, ptr};

use pageferry_abi::*;
use parking_lot::{Condvar, Mutex};

use super::completion::Queue;
use super::context::Context;
use super::ffi::{RETRIES, RNR_PAUSE, Raw, note_leak, refused};
use super::pd::{Pd, SharedReceiveQueue};
use super::{mlx5, query, tuned, work};
use crate::backend::{self, Handler, own};
use crate::{
    Abilities, ConnectionError, Error, Gid, LocalSlice, Operation, QueuePairNumber, QueuePairState,
    Request, Result, Transport,
};

/// About 1 s between retries, in which a peer that connects by hand can get ready.
const ACK_TIMEOUT: u8 = 18;
/// For a connection to come up, and again for it to close.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The connection that a queue pair is lent to.
pub(super) trait Connection: Send + Sync {
    /// Disconnects, because the program said so or for the reason given.
    fn close(self: Arc<Self>, why: Option<ConnectionError>);
    /// Disconnects, and leaves the queue pair alone from now on.
    fn abandon(self: Arc<Self>);
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    Connecting,
    Connected,
    Ended,
}

struct Life {
    phase: Phase,
    link: Option<Weak<dyn Connection>>,
    faulted: bool,
}

pub(super) struct QueuePair {
    raw: Raw<*mut ibv_qp>,
    pub(super) number: u32,
    /// Whether the phase is `Connected`, so that posting takes no lock.
    connected: AtomicBool,
    /// Taken after a link's lock, and never held while calling a link.
    life: Mutex<Life>,
    changed: Condvar,
    on_fault: Option<Handler<ConnectionError>>,
    pub(super) shared_receives: Option<Arc<SharedReceiveQueue>>,
    _completions: [Arc<Queue>; 2],
    pd: Arc<Pd>,
}

impl QueuePair {
    pub(super) fn new(pd: &Arc<Pd>, config: &backend::QueuePairParts) -> Result<Arc<Self>> {
        let context = &pd.context;
        let sends: Arc<Queue> = own(config.send_completions.clone())?;
        let receives: Arc<Queue> = own(config.receive_completions.clone())?;
        let shared = config.shared_receives.as_ref();
        let shared: Option<Arc<SharedReceiveQueue>> = shared.map(|q| own(q.clone())).transpose()?;
        context.check_owns(&sends.channel.context)?;
        context.check_owns(&receives.channel.context)?;
        shared.iter().try_for_each(|shared| context.check_owns(&shared.pd.context))?;
        if config.on_fault.is_some() {
            context.watch_events()?;
        }
        let mut init = ibv_qp_init_attr {
            send_cq: sends.raw.0,
            recv_cq: receives.raw.0,
            srq: shared.as_ref().map_or(ptr::null_mut(), |shared| shared.raw.0),
            cap: ibv_qp_cap {
                max_send_wr: config.send_depth,
                max_recv_wr: if shared.is_some() { 0 } else { config.receive_depth },
                max_send_sge: config.max_slices.max(1),
                max_recv_sge: config.max_slices.max(1),
                max_inline_data: config.max_inline,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the queues exist, on one device.
        let raw = unsafe {
            mlx5::create_qp(pd, &init)
                .unwrap_or_else(|| tuned::create_qp(context.lib, pd.raw.0, &mut init))
        }
        .map_err(refused("a queue pair of these depths, slices and inline size"))?;
        let queue_pair = Arc::new(Self {
            raw: Raw(raw),
            // SAFETY: it has just been created.
            number: unsafe { (*raw).qp_num },
            connected: AtomicBool::new(false),
            life: Mutex::new(Life { phase: Phase::Idle, link: None, faulted: false }),
            changed: Condvar::new(),
            on_fault: config.on_fault.clone(),
            shared_receives: shared,
            _completions: [sends, receives],
            pd: pd.clone(),
        });
        queue_pair.initialise()?;
        let weak = Arc::downgrade(&queue_pair);
        let fault = move |why| _ = weak.upgrade().map(|queue_pair| queue_pair.fault(why));
        context.on_fault.lock().insert(queue_pair.number, Arc::new(fault));
        Ok(queue_pair)
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.pd.context
    }

    pub(super) fn modify(&self, mut attr: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        // SAFETY: the queue pair exists.
        unsafe { tuned::modify_qp(self.context().lib, self.raw.0, &mut attr, mask) }
    }

    fn enter(&self, qp_state: c_uint) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
    }

    /// Lets it take receives. What a peer may do is left to each region.
    fn initialise(&self) -> Result<()> {
        let context = self.context();
        let atomics = context.attributes.abilities.contains(Abilities::ATOMICS);
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: context.description.port,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE
                | IBV_ACCESS_REMOTE_READ
                | if atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 },
            ..Default::default()
        };
        let mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        self.modify(attr, mask).map_err(refused("to initialise a queue pair"))
    }

    fn set_phase(&self, life: &mut Life, phase: Phase) {
        life.phase = phase;
        self.connected.store(phase == Phase::Connected, Ordering::Release);
        self.changed.notify_all();
    }

    /// Starts its one connection.
    pub(super) fn claim(&self, link: Option<Weak<dyn Connection>>) -> Result<()> {
        let mut life = self.life.lock();
        if life.phase != Phase::Idle {
            return Err(Error::Invalid("the queue pair has been connected before"));
        }
        life.link = link;
        self.set_phase(&mut life, Phase::Connecting);
        Ok(())
    }

    pub(super) fn mark_connected(&self) {
        let mut life = self.life.lock();
        if life.phase == Phase::Connecting {
            self.set_phase(&mut life, Phase::Connected);
        }
    }

    /// Moves to the error state, which flushes all that is posted.
    pub(super) fn flush(&self) -> io::Result<()> {
        self.mark_ended();
        self.enter(IBV_QPS_ERR).or_else(|error| if self.has_failed() { Ok(()) } else { Err(error) })
    }

    pub(super) fn mark_ended(&self) {
        self.set_phase(&mut self.life.lock(), Phase::Ended);
    }

    fn has_failed(&self) -> bool {
        // SAFETY: the queue pair exists.
        let state = unsafe { query::state(self.context().lib, self.raw) };
        matches!(state, Some(IBV_QPS_ERR | IBV_QPS_SQE))
    }

    /// The device has put it in the error state.
    fn fault(&self, why: ConnectionError) {
        if std::mem::replace(&mut self.life.lock().faulted, true) {
            return;
        }
        self.on_fault.iter().for_each(|handler| handler(why.clone()));
        self.hang_up(Some(why));
        self.mark_ended();
    }

    fn hang_up(&self, why: Option<ConnectionError>) {
        let link = self.life.lock().link.as_ref().and_then(Weak::upgrade);
        if let Some(link) = link {
            link.close(why);
        }
    }

    /// A device takes requests only once it is connected, or to flush them.
    #[cold]
    fn wait_until_postable(&self) -> Result<()> {
        let mut life = self.life.lock();
        self.changed.wait_while_for(
            &mut life,
            |life| life.phase == Phase::Connecting,
            2 * CONNECT_TIMEOUT,
        );
        let phase = life.phase;
        drop(life);
        match phase {
            Phase::Idle => Err(Error::Invalid("connect the queue pair before posting requests")),
            Phase::Connecting => Err(Error::TimedOut(2 * CONNECT_TIMEOUT)),
            Phase::Connected => Ok(()),
            Phase::Ended => self.admit_late(),
        }
    }

    /// What is posted after the end completes as flushed, except that siw would lose it.
    fn admit_late(&self) -> Result<()> {
        match self.context().attributes.transport {
            Transport::Iwarp => Err(ConnectionError::Lost { errno: libc::ENOTCONN }.into()),
            _ => Ok(()),
        }
    }

    fn route_by_hand(&self, peer: Gid, number: u32, sgid_index: u8) -> io::Result<()> {
        let Context { attributes, description, .. } = &**self.context();
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: description.port_attr.active_mtu,
            dest_qp_num: number,
            max_dest_rd_atomic: attributes.max_reads,
            max_rd_atomic: attributes.max_reads,
            min_rnr_timer: RNR_PAUSE,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            ..Default::default()
        };
        (attr.ah_attr.is_global, attr.ah_attr.port_num) = (1, description.port);
        let route = &mut attr.ah_attr.grh;
        (route.dgid.raw, route.sgid_index, route.hop_limit) = (peer.0, sgid_index, 64);
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(attr, IBV_QP_STATE | path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        attr.qp_state = IBV_QPS_RTS;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(attr, IBV_QP_STATE | retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }
}

impl backend::QueuePair for QueuePair {
    fn number(&self) -> QueuePairNumber {
        QueuePairNumber(self.number)
    }

    fn state(&self) -> QueuePairState {
        let phase = self.life.lock().phase;
        match phase {
            Phase::Idle => QueuePairState::Idle,
            Phase::Connecting | Phase::Connected if !self.has_failed() => QueuePairState::Ready,
            _ => QueuePairState::Error,
        }
    }

    fn post(&self, request: &Request<'_>) -> Result<()> {
        let context = self.context();
        if work::immediate(request.operation).is_some() {
            context.require(Abilities::IMMEDIATES, "immediate values")?;
        }
        if matches!(request.operation, Operation::FetchAdd { .. } | Operation::CompareSwap { .. }) {
            context.require(Abilities::ATOMICS, "atomics")?;
        }
        if !self.connected.load(Ordering::Acquire) {
            self.wait_until_postable()?;
        }
        // SAFETY: the queue pair exists.
        unsafe { work::post_send(context, self.raw, request) }
    }

    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        if !self.connected.load(Ordering::Acquire) && self.life.lock().phase == Phase::Ended {
            self.admit_late()?;
        }
        let context = self.context();
        // SAFETY: the queue pair exists, and that is its context's function.
        unsafe { work::post_receive(context, context.ops().post_recv, self.raw, id, buffers) }
    }

    fn connect_by_hand(&self, peer: Gid, number: QueuePairNumber) -> Result<()> {
        // The IPv4 prefix, or the kind of IPv6 address.
        let family = |gid: &Gid| (gid.0[..10] == [0; 10], gid.0[..2] == [0xfe, 0x80]);
        let own = self.context().gids()?.into_iter().find(|(_, gid)| family(gid) == family(&peer));
        let (index, _) =
            own.ok_or(Error::Invalid("the device has no address of the peer's kind"))?;
        self.claim(None)?;
        let routed = self.route_by_hand(peer, number.0, index);
        routed.inspect_err(|_| _ = self.flush()).map_err(refused("a route to that peer"))?;
        self.mark_connected();
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        self.hang_up(None);
        Ok(self.flush()?)
    }

    fn reset(&self) -> Result<()> {
        self.context().require(Abilities::RESET, "resetting a queue pair")?;
        let link = self.life.lock().link.take().and_then(|link| link.upgrade());
        link.into_iter().for_each(Connection::abandon);
        self.enter(IBV_QPS_RESET).map_err(refused("to reset a queue pair"))?;
        self.initialise()?;
        let mut life = self.life.lock();
        life.faulted = false;
        self.set_phase(&mut life, Phase::Idle);
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.hang_up(None);
        self.context().on_fault.lock().remove(&self.number);
        // SAFETY: the queue pair exists, and this is its last use.
        note_leak("a queue pair", unsafe { tuned::destroy_qp(self.context().lib, self.raw.0) });
    }
}
