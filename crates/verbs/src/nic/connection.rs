//! One connection, driven by the events of librdmacm.
//!
//! ```text
//! dial:    address -> route -> connect -> response (InfiniBand, RoCE) or established (iWARP)
//! answer:  accept -> established
//! then:    disconnect, by either end -> disconnected
//! ```

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use pageferry_abi::*;
use parking_lot::Mutex;

use super::cm::{Event, Id};
use super::context::Context;
use super::events::{self, Watch};
use super::ffi::{RETRIES, RNR_PAUSE};
use super::queue_pair::{self, CONNECT_TIMEOUT, QueuePair};
use crate::backend::{self, Handler, LocalEnd, own};
use crate::{ConnectionError, ConnectionEvent, Greeting, Result, Transport};

/// InfiniBand's reason for a rejection when nobody listens.
const INVALID_SERVICE_ID: i32 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Opening,
    Up,
    Closing,
    Over,
}

/// Its id's subscription keeps it alive until it is over, whoever else lets go.
pub(super) struct Link {
    state: Mutex<State>,
    handler: Handler<ConnectionEvent>,
    ours: Greeting,
    dialled: bool,
    context: Arc<Context>,
}

struct State {
    stage: Stage,
    /// Present from the start until it is over.
    id: Option<Id>,
    queue_pair: Weak<QueuePair>,
    local_addr: SocketAddr,
    fault: Option<ConnectionError>,
    deadline: Option<Watch>,
}

/// One step's view of a link, under its lock.
struct Step<'a> {
    link: &'a Arc<Link>,
    state: &'a mut State,
    id: &'a Id,
    queue_pair: Option<&'a QueuePair>,
}

type Outcome = Result<(), ConnectionError>;

fn lost(error: io::Error) -> ConnectionError {
    match error.raw_os_error().unwrap_or(libc::EIO) {
        libc::ECONNREFUSED => ConnectionError::NobodyListens,
        libc::ETIMEDOUT => ConnectionError::Stalled(CONNECT_TIMEOUT),
        errno => ConnectionError::Lost { errno },
    }
}

impl Link {
    /// Dials `peer`, or without one accepts the caller that `id` came with.
    pub(super) fn open(
        context: &Arc<Context>,
        end: LocalEnd,
        id: Id,
        local_addr: SocketAddr,
        peer: Option<SocketAddr>,
    ) -> Result<Box<dyn backend::Connection>> {
        let queue_pair: Arc<QueuePair> = own(end.queue_pair)?;
        context.check_owns(queue_pair.context())?;
        context.watch_events()?;
        let link = Arc::new(Self {
            state: Mutex::new(State {
                stage: Stage::Opening,
                id: None,
                queue_pair: Arc::downgrade(&queue_pair),
                local_addr,
                fault: None,
                deadline: None,
            }),
            handler: end.handler,
            ours: end.greeting,
            dialled: peer.is_some(),
            context: context.clone(),
        });
        queue_pair.claim(Some(Arc::<Self>::downgrade(&link)))?;
        let subscriber = link.clone();
        id.subscribe(move |event| subscriber.step(|step| step.handle(event)));
        link.state.lock().id = Some(id);
        link.step(|step| {
            step.set_deadline()?;
            match peer {
                Some(peer) => step.id.resolve_addr(peer).map_err(lost),
                None => step.accept(),
            }
        });
        Ok(Box::new(link))
    }

    /// Runs `action` unless the link is over. An error ends it.
    fn step(self: &Arc<Self>, action: impl FnOnce(&mut Step<'_>) -> Outcome) {
        // Dropped after the lock, because a queue pair that goes closes its link.
        let queue_pair;
        let mut state = self.state.lock();
        let Some(id) = state.id.take() else { return };
        queue_pair = state.queue_pair.upgrade();
        let mut step =
            Step { link: self, state: &mut state, id: &id, queue_pair: queue_pair.as_deref() };
        if let Err(error) = action(&mut step) {
            step.finish(Some(error));
        }
        if state.stage != Stage::Over {
            state.id = Some(id);
        }
    }
}

impl queue_pair::Connection for Link {
    fn close(self: Arc<Self>, why: Option<ConnectionError>) {
        self.step(|step| step.close(why));
    }

    fn abandon(self: Arc<Self>) {
        self.state.lock().queue_pair = Weak::new();
        self.close(None);
    }
}

impl Step<'_> {
    fn queue_pair(&self) -> Result<&QueuePair, ConnectionError> {
        self.queue_pair.ok_or(ConnectionError::Abandoned)
    }

    fn is_iwarp(&self) -> bool {
        self.link.context.attributes.transport == Transport::Iwarp
    }

    fn handle(&mut self, event: Event) -> Outcome {
        let Event { kind, status, greeting, .. } = event;
        match (kind, self.state.stage) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => self.find_route(),
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => {
                self.id.connect(self.terms()?, &self.link.ours.private_data).map_err(lost)
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Stage::Opening) => {
                self.make_ready(self.link.ours.initiator_depth.min(greeting.initiator_depth))?;
                self.id.establish().map_err(lost)?;
                self.come_up(greeting)
            }
            (RDMA_CM_EVENT_ESTABLISHED, Stage::Opening) => self.come_up(greeting),
            (RDMA_CM_EVENT_DISCONNECTED, _) => {
                // InfiniBand's peer waits for this answer.
                let _ = self.id.disconnect();
                self.finish(None);
                Ok(())
            }
            // The peer gave up between our reply and its own confirmation.
            (RDMA_CM_EVENT_REJECTED, _) if !self.link.dialled => Err(ConnectionError::Abandoned),
            (RDMA_CM_EVENT_REJECTED, _) => Err(match -status {
                libc::ECONNREFUSED if self.is_iwarp() => ConnectionError::NobodyListens,
                _ if status == INVALID_SERVICE_ID => ConnectionError::NobodyListens,
                _ => ConnectionError::Rejected { private_data: greeting.private_data },
            }),
            (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR, _) => Err(self.no_route()),
            (RDMA_CM_EVENT_CONNECT_ERROR | RDMA_CM_EVENT_UNREACHABLE, _) => {
                Err(lost(io::Error::from_raw_os_error(if status < 0 {
                    -status
                } else {
                    libc::EPROTO
                })))
            }
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => Err(ConnectionError::Lost { errno: libc::ENODEV }),
            _ => Ok(()),
        }
    }

    fn accept(&self) -> Outcome {
        self.make_ready(self.link.ours.initiator_depth)?;
        self.id.accept(self.terms()?, &self.link.ours.private_data).map_err(lost)?;
        self.queue_pair().map(QueuePair::mark_connected)
    }

    fn no_route(&self) -> ConnectionError {
        ConnectionError::NoRoute { device: self.link.context.attributes.name.clone() }
    }

    fn find_route(&mut self) -> Outcome {
        if self.id.device_name().as_ref() != Some(&self.link.context.attributes.name) {
            return Err(self.no_route());
        }
        self.state.local_addr = self.id.addresses()[0].unwrap_or(self.state.local_addr);
        self.id.resolve_route().map_err(lost)
    }

    fn terms(&self) -> Result<rdma_conn_param, ConnectionError> {
        let queue_pair = self.queue_pair()?;
        Ok(rdma_conn_param {
            responder_resources: self.link.ours.responder_resources,
            initiator_depth: self.link.ours.initiator_depth,
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            srq: queue_pair.shared_receives.is_some().into(),
            qp_num: queue_pair.number,
            ..Default::default()
        })
    }

    /// Takes the queue pair to RTS. An iWARP driver does that by itself.
    fn make_ready(&self, reads_in_flight: u8) -> Outcome {
        if self.is_iwarp() {
            return Ok(());
        }
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attr, mask) = self.id.attributes_for(state).map_err(lost)?;
            // The mask picks those that count in each state.
            attr.max_dest_rd_atomic = self.link.ours.responder_resources;
            attr.max_rd_atomic = reads_in_flight;
            attr.min_rnr_timer = RNR_PAUSE;
            self.queue_pair()?.modify(attr, mask).map_err(lost)?;
        }
        Ok(())
    }

    fn come_up(&mut self, mut greeting: Greeting) -> Outcome {
        self.queue_pair()?.mark_connected();
        (self.state.stage, self.state.deadline) = (Stage::Up, None);
        if !self.link.dialled {
            greeting.private_data.clear();
        }
        (self.link.handler)(ConnectionEvent::Established(greeting));
        Ok(())
    }

    fn close(&mut self, why: Option<ConnectionError>) -> Outcome {
        match self.state.stage {
            Stage::Opening => Err(why.unwrap_or(ConnectionError::Abandoned)),
            Stage::Up => {
                (self.state.stage, self.state.fault) = (Stage::Closing, why);
                // It fails only if the peer was first, whose event is then on its way.
                let _ = self.id.disconnect();
                match self.queue_pair {
                    // The error state would cut short iWARP's orderly close.
                    Some(queue_pair) if self.is_iwarp() => queue_pair.mark_ended(),
                    Some(queue_pair) => queue_pair.flush().map_err(lost)?,
                    None => {}
                }
                self.set_deadline()
            }
            Stage::Closing | Stage::Over => Ok(()),
        }
    }

    fn set_deadline(&mut self) -> Outcome {
        let (link, stage) = (Arc::downgrade(self.link), self.state.stage);
        let expire = move |step: &mut Step<'_>| {
            if step.state.stage == stage {
                Err(ConnectionError::Stalled(CONNECT_TIMEOUT))
            } else {
                Ok(())
            }
        };
        let timer = events::after(CONNECT_TIMEOUT, move || {
            link.upgrade().iter().for_each(|l| l.step(expire))
        });
        self.state.deadline = Some(timer.map_err(lost)?);
        Ok(())
    }

    fn finish(&mut self, error: Option<ConnectionError>) {
        let was = std::mem::replace(&mut self.state.stage, Stage::Over);
        self.state.deadline = None;
        if let Some(Err(error)) = self.queue_pair.map(QueuePair::flush) {
            tracing::warn!("the device would not flush a queue pair: {error}");
        }
        let error = self.state.fault.take().or(error);
        (self.link.handler)(match was {
            Stage::Opening => ConnectionEvent::Failed(error.unwrap_or(ConnectionError::Abandoned)),
            _ => ConnectionEvent::Ended(error),
        });
    }
}

impl backend::Connection for Arc<Link> {
    fn local_addr(&self) -> SocketAddr {
        self.state.lock().local_addr
    }

    fn disconnect(&self) {
        self.step(|step| step.close(None));
    }
}
