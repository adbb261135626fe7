//! A bound address, from which the program listens or connects.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use socket2::Socket;

use super::dial;
use super::handshake::Handshake;
use super::port::{self, Caller};
use super::socket::{inet, new_socket};
use super::terms::greeting;
use crate::backend::{self, Handler, LocalEnd};
use crate::soft::binding::{Binding, Connection};
use crate::soft::device::Shared;
use crate::soft::qemu;
use crate::{ConnectRequest, Error, Result, Scope};

pub(in crate::soft) struct Endpoint {
    device: Arc<Shared>,
    socket: Socket,
    pub(super) addr: SocketAddr,
    /// Whatever its address, only the loopback interface reaches it.
    is_confined: bool,
}

impl Endpoint {
    pub(in crate::soft) fn bind(
        device: Arc<Shared>,
        addr: SocketAddr,
        scope: Scope,
    ) -> Result<Self> {
        let bind = || {
            let socket = new_socket(addr)?;
            if scope.ipv6_only && addr.is_ipv6() {
                socket.set_only_v6(true)?;
            }
            let is_confined = scope.loopback_only && socket.bind_device(Some(b"lo")).is_ok();
            socket.bind(&addr.into())?;
            Ok(Self { device, addr: inet(&socket.local_addr()?), socket, is_confined })
        };
        bind().map_err(Error::socket("bind to", addr))
    }

    pub(super) fn listen_for_callers(self, handler: Handler<Caller>) -> Result<port::Listening> {
        let Self { device, socket, addr, is_confined } = self;
        let reach = if is_confined { (Ipv4Addr::LOCALHOST, addr.port()).into() } else { addr };
        device.config.security.permit("listen on", reach)?;
        port::listen(device, socket, handler).map_err(Error::socket("listen on", addr))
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
        LocalEnd { queue_pair, greeting: params, handler }: LocalEnd,
        peer: SocketAddr,
    ) -> Result<Box<dyn backend::Connection>> {
        let Self { device, socket, addr, .. } = *self;
        device.config.security.permit("connect to", peer)?;
        let request = dial::request(&device.config, &params);
        let qemu = qemu::Peer::recognise(&device.config, &request.terms, peer, false);
        let attempt = Binding::of(queue_pair, &device)?.begin(qemu, handler)?;
        let mut handshake = Handshake::new(&attempt.task, &device);
        handshake.step_timeout = qemu.map(|_| qemu::ANSWER_TIMEOUT);
        // An error is reported like any later one, by an event.
        let turn = device.dials.join(peer, &attempt.task);
        let started = turn.has_come().then(|| dial::start_connecting(&handshake, &socket, peer));
        let connection = Connection(attempt.clone(), inet(&socket.local_addr()?));
        attempt.task.clone().start(async move {
            let dialled = async {
                handshake.wait_for(&turn).await?;
                let started =
                    started.unwrap_or_else(|| dial::start_connecting(&handshake, &socket, peer));
                let first =
                    dial::reach_patiently(&handshake, started.map(|()| socket), addr, peer).await?;
                drop(turn);
                let (parts, greeting) = dial::dial(&handshake, first, peer, &params).await?;
                attempt.start_link(parts, Some(greeting))
            };
            if let Err(fault) = dialled.await {
                attempt.fail(fault, false);
            }
        });
        Ok(Box::new(connection))
    }
}
