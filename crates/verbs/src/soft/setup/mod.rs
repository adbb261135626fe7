//! Making connections: `dial` on one end; a `port` and `answer` on the other.

mod answer;
mod by_hand;
mod dial;
mod line;
mod port;
mod talk;

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use self::answer::Caller;
pub(super) use self::by_hand::Rendezvous;
pub(super) use self::line::Line;
use super::Shared;
use super::fault::{Fault, Outcome};
use super::link::{Link, Owner, Parts};
use super::queues::{Life, QueuePair, Queues};
use super::reactor::Task;
use super::stream::Stream;
use super::tally::{Meter, Quota, Share};
use crate::backend::{self, Handler, own};
use crate::{
    ConnectParams, ConnectRequest, ConnectionError, ConnectionEvent, Error, Greeting, Result,
    Traffic,
};

/// Lanes cost descriptors, and a process with many connections has its cores busy without them.
static CONNECTIONS_WITH_LANES: LazyLock<Arc<Quota>> =
    LazyLock::new(|| Quota::new("connections with lanes", 64));

/// The most lanes that this end takes for a new connection.
fn claim_lanes(device: &Shared, crc: bool) -> (u8, Option<Share>) {
    let wanted = if crc { 0 } else { device.config.lanes_wanted() };
    let share = (wanted > 0).then(|| CONNECTIONS_WITH_LANES.take().ok()).flatten();
    (if share.is_some() { wanted } else { 0 }, share)
}

/// [`ConnectParams`] that a task can keep.
struct Wishes {
    private_data: Vec<u8>,
    responder_resources: u8,
    initiator_depth: u8,
}

impl From<&ConnectParams<'_>> for Wishes {
    fn from(params: &ConnectParams<'_>) -> Self {
        let ConnectParams { private_data, responder_resources, initiator_depth } = *params;
        Self { private_data: private_data.to_vec(), responder_resources, initiator_depth }
    }
}

pub(super) struct Endpoint {
    device: Arc<Shared>,
    socket: Socket,
    addr: SocketAddr,
}

impl Endpoint {
    pub(super) fn bind(device: Arc<Shared>, addr: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = bound_socket(addr)?;
            Ok(Self { device, addr: inet(&socket.local_addr()?), socket })
        };
        bind().map_err(|source| Error::Socket { action: "bind to", addr, source })
    }

    fn listen_for_callers(self, handler: Handler<Caller>) -> Result<port::Listening> {
        let Self { device, socket, addr } = self;
        device.config.security.permit("listen on", addr)?;
        port::listen(device, socket, handler).map_err(|source| Error::Socket {
            action: "listen on",
            addr,
            source,
        })
    }
}

impl backend::Endpoint for Endpoint {
    fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    fn listen(self: Box<Self>, handler: Handler<ConnectRequest>) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(self.listen_for_callers(Arc::new(move |caller: Caller| {
            let (greeting, local_addr, peer_addr) =
                (greeting(&caller.request.terms), caller.local_addr, caller.peer_addr);
            handler(ConnectRequest { caller: Box::new(caller), greeting, local_addr, peer_addr });
        }))?))
    }

    fn connect(
        self: Box<Self>,
        queue_pair: Arc<dyn backend::QueuePair>,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
        handler: Handler<ConnectionEvent>,
    ) -> Result<Box<dyn backend::Connection>> {
        let Self { device, socket, addr } = *self;
        device.config.security.permit("connect to", peer)?;
        let (task, owner) = begin(&device, queue_pair, handler)?;
        let (talk, wishes) = (talk::Talk::new(&task, &device), Wishes::from(params));
        // An error is reported like any later one, by an event.
        let turn = device.dials.join(peer, &task);
        let started = turn.has_come().then(|| dial::start_connecting(&talk, &socket, peer));
        let connection = Connection::new(&owner, inet(&socket.local_addr()?));
        task.start(async move {
            let dialled = async {
                turn.wait(&talk).await?;
                let started =
                    started.unwrap_or_else(|| dial::start_connecting(&talk, &socket, peer));
                let first =
                    dial::reach_patiently(&talk, started.map(|()| socket), addr, peer).await?;
                drop(turn);
                dial::dial(&talk, first, peer, &wishes).await
            }
            .await;
            conclude(owner, false, dialled.map(|(parts, greeting)| (parts, Some(greeting))));
        });
        Ok(Box::new(connection))
    }
}

/// Claims a queue pair for a handshake.
fn begin(
    device: &Arc<Shared>,
    queue_pair: Arc<dyn backend::QueuePair>,
    handler: Handler<ConnectionEvent>,
) -> Result<(Arc<Task>, Owner)> {
    let queues = own::<QueuePair>(queue_pair)?.queues.clone();
    if !Arc::ptr_eq(&queues.device, device) {
        return Err(Error::Invalid("the queue pair belongs to another device"));
    }
    let task = Task::new()?;
    let life = queues.begin(&task)?;
    Ok((task, Owner { queues, life, meter: Arc::default(), handler }))
}

/// Starts the link, or reports why there is none.
fn conclude(owner: Owner, established: bool, outcome: Outcome<(Parts, Option<Greeting>)>) {
    if let Err(fault) =
        outcome.and_then(|(parts, greeting)| Link::start(owner.clone(), parts, greeting))
    {
        owner.queues.end(owner.life, Some(&fault));
        (owner.handler)(match established {
            true => ConnectionEvent::Ended(Some(fault.error)),
            false => ConnectionEvent::Failed(fault.error),
        });
    }
}

struct Connection {
    queues: Arc<Queues>,
    life: Life,
    meter: Arc<Meter>,
    local_addr: SocketAddr,
}

impl Connection {
    fn new(owner: &Owner, local_addr: SocketAddr) -> Self {
        Self {
            queues: owner.queues.clone(),
            life: owner.life,
            meter: owner.meter.clone(),
            local_addr,
        }
    }
}

impl backend::Connection for Connection {
    fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    fn traffic(&self) -> Traffic {
        self.meter.read()
    }

    fn disconnect(&self) {
        self.queues.end(self.life, None);
    }
}

fn bound_socket(addr: SocketAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&addr.into())?;
    Ok(socket)
}

fn inet(addr: &SockAddr) -> SocketAddr {
    addr.as_socket().expect("the address of a TCP socket")
}

fn greeting(terms: &pageferry_iwarp::setup::Terms) -> Greeting {
    let (responder_resources, initiator_depth) = terms.read_depths(super::MAX_READS);
    Greeting { private_data: terms.private_data.clone(), responder_resources, initiator_depth }
}

fn key_at_one_end(here: bool) -> Fault {
    let (with, without) = if here { ("this end", "the peer") } else { ("the peer", "this end") };
    let message = format!(
        "{with} has a key, but {without} has none: give both ends `--key` with the same file"
    );
    ConnectionError::Security(message).into()
}

fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().try_into().unwrap_or(u32::MAX)
}

/// A standard peer sends no heartbeats, so TCP has to notice when its host is gone.
fn keep_alive(stream: &Stream, timeout: Duration) -> Outcome {
    let interval = (timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600));
    let probes = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(3);
    stream.socket().set_tcp_keepalive(&probes).map_err(Fault::socket)
}
