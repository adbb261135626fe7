//! Connects queue pairs from exchanged GIDs and numbers.
//!
//! As on InfiniBand, the two ends may be told in any order and at any time. The end that dials
//! keeps trying, and an absent peer is an error only once a request has waited for it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pageferry_iwarp::by_hand::{Introduction, QueuePairName, Token, decode_gid, encode_gid};
use parking_lot::Mutex;

use super::dial;
use super::endpoint::Endpoint;
use super::handshake::Handshake;
use super::port::{self, Caller};
use crate::soft::binding::Binding;
use crate::soft::config::Security;
use crate::soft::device::Shared;
use crate::soft::fault::Outcome;
use crate::soft::link::Parts;
use crate::soft::queues::Queues;
use crate::soft::reactor::Task;
use crate::soft::shared::random;
use crate::{ConnectionError, Error, Gid, Greeting, QueuePairNumber, Result, Scope, Status};

/// The queue pairs that wait to be called, and the caller that has come for each.
type Seats = Mutex<HashMap<Introduction, (Arc<Task>, Option<Caller>)>>;

/// A device's port for such connections. It is opened when first needed, as most programs have none.
pub(in crate::soft) struct Rendezvous {
    device: Arc<Shared>,
    port: Mutex<Option<Arc<Port>>>,
}

impl Rendezvous {
    pub(in crate::soft) fn new(device: &Arc<Shared>) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), port: Mutex::new(None) })
    }

    pub(in crate::soft) fn port(&self) -> Result<Arc<Port>> {
        match &mut *self.port.lock() {
            Some(open) => Ok(open.clone()),
            closed => Ok(closed.insert(Arc::new(Port::open(&self.device)?)).clone()),
        }
    }
}

pub(in crate::soft) struct Port {
    token: Token,
    pub gids: Vec<Gid>,
    seats: Arc<Seats>,
    _listening: port::Listening,
}

impl Port {
    fn open(device: &Arc<Shared>) -> Result<Self> {
        let (bound, mut ips) = match device.config.security {
            Security::LoopbackOnly => (Ipv4Addr::LOCALHOST, Vec::new()),
            _ => (Ipv4Addr::UNSPECIFIED, outward_addresses()?),
        };
        ips.push(Ipv4Addr::LOCALHOST);
        let endpoint = Endpoint::bind(device.clone(), (bound, 0).into(), Scope::default())?;
        let (token, port) = (random()?, endpoint.addr.port());
        let gids =
            ips.into_iter().map(|ip| Gid(encode_gid(token, SocketAddrV4::new(ip, port)))).collect();
        let seats = Arc::<Seats>::default();
        let waiting = seats.clone();
        let _listening = endpoint.listen_for_callers(Arc::new(move |caller: Caller| {
            let introduction = Introduction::parse(&caller.request.terms.private_data);
            let mut seats = waiting.lock();
            if let Some((task, seat)) =
                introduction.and_then(|introduction| seats.get_mut(&introduction))
            {
                *seat = Some(caller);
                task.wake();
            }
        }))?;
        Ok(Self { token, gids, seats, _listening })
    }

    pub(in crate::soft) fn connect(
        &self,
        binding: &Arc<Binding>,
        peer: Gid,
        number: QueuePairNumber,
    ) -> Result<()> {
        let queues = &binding.queues;
        let (token, addr) = decode_gid(peer.0)
            .ok_or(Error::Invalid("that is no GID of a pageferry soft device"))?;
        queues.device.config.security.permit("connect to", addr.into())?;
        // The port of a device on this host is open on loopback too, which no firewall filters.
        let is_here = self
            .gids
            .iter()
            .filter_map(|gid| decode_gid(gid.0))
            .any(|(_, own)| own.ip() == addr.ip());
        let addr = if is_here { SocketAddrV4::new(Ipv4Addr::LOCALHOST, addr.port()) } else { addr };
        let (here, there) =
            (QueuePairName::new(self.token, queues.number.0), QueuePairName::new(token, number.0));
        // TLS needs two ends, and with a key nothing is sent in clear.
        if here == there && queues.device.config.security.key().is_some() {
            return Err(Error::Unsupported("connecting a queue pair to itself with a key"));
        }
        let attempt = binding.begin(None, Arc::new(|_| {}))?;
        let task = attempt.task.clone();
        let role = if here == there {
            Role::Itself
        } else if here < there {
            Role::Dial(addr.into(), Introduction { from: here, to: there })
        } else {
            Role::Answer(Seat::take(&self.seats, Introduction { from: there, to: here }, &task))
        };
        task.clone().start(async move {
            let parts = role.persist(&task, &attempt.binding.queues).await;
            if let Err(fault) = parts.and_then(|parts| attempt.start_link(parts, None)) {
                attempt.fail(fault, false);
            }
        });
        Ok(())
    }
}

fn outward_addresses() -> Result<Vec<Ipv4Addr>> {
    let interfaces =
        if_addrs::get_if_addrs()?.into_iter().filter(|interface| !interface.is_loopback());
    Ok(interfaces
        .filter_map(|interface| if let IpAddr::V4(ip) = interface.ip() { Some(ip) } else { None })
        .collect())
}

struct Seat {
    seats: Arc<Seats>,
    introduction: Introduction,
    task: usize,
}

impl Seat {
    fn take(seats: &Arc<Seats>, introduction: Introduction, task: &Arc<Task>) -> Self {
        seats.lock().insert(introduction, (task.clone(), None));
        Self { seats: seats.clone(), introduction, task: task.id() }
    }

    fn caller(&self) -> Option<Caller> {
        self.seats
            .lock()
            .get_mut(&self.introduction)
            .filter(|(task, _)| task.id() == self.task)?
            .1
            .take()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.seats.lock();
        // The queue pair may have been reset, and have taken the seat anew.
        if seats.get(&self.introduction).is_some_and(|(task, _)| task.id() == self.task) {
            seats.remove(&self.introduction);
        }
    }
}

enum Role {
    Dial(SocketAddr, Introduction),
    Answer(Seat),
    Itself,
}

impl Role {
    async fn persist(&self, task: &Arc<Task>, queues: &Queues) -> Outcome<Parts> {
        let (began, patience) = (Instant::now(), queues.device.config.patience());
        let mut needed_since = None;
        loop {
            let pause = (began.elapsed() / 8).clamp(Duration::from_millis(1), patience / 8);
            let fault = match self.attempt(&Handshake::new(task, &queues.device), pause).await {
                Ok(mut parts) => {
                    // Programs that connect by hand were written for InfiniBand, and may tell the
                    // peer by another path that a completed Write has arrived.
                    parts.terms.confirms_writes = true;
                    return Ok(parts);
                }
                Err(fault) => fault,
            };
            needed_since = needed_since
                .or_else(|| queues.with_core(|core| core.has_requests()).then(Instant::now));
            let hopeless = task.is_cancelled()
                || matches!(self, Self::Itself)
                || matches!(fault.error, ConnectionError::Security(_));
            if hopeless || needed_since.is_some_and(|since: Instant| since.elapsed() >= patience) {
                return Err(fault.of_request(Status::RetriesExceeded));
            }
        }
    }

    /// If it fails, it has taken at least `pause`, or dealt with a caller.
    async fn attempt(&self, handshake: &Handshake, pause: Duration) -> Outcome<Parts> {
        let (responder_resources, initiator_depth) = (u8::MAX, u8::MAX);
        let params = |private_data| Greeting { private_data, responder_resources, initiator_depth };
        match self {
            Self::Dial(peer, introduction) => {
                let dialled =
                    dial::from_anywhere(handshake, *peer, &params(introduction.encode())).await;
                if dialled.is_err() {
                    Handshake::new(&handshake.task, &handshake.device).sleep(pause).await?;
                }
                Ok(dialled?.0)
            }
            Self::Itself => dial::itself(handshake).await,
            Self::Answer(seat) => {
                let caller = handshake.within(pause, || Ok(seat.caller())).await?;
                let caller =
                    caller.ok_or(ConnectionError::Stalled(handshake.device.config.patience()))?;
                caller.answer(handshake, &params(Vec::new()), drop).await
            }
        }
    }
}
