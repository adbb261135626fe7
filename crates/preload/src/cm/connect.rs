//! Binding, listening, connecting and disconnecting.

use std::ffi::{c_int, c_uint};
use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pageferry_abi::*;
use pageferry_verbs::{ConnectParams, ConnectionError, ConnectionEvent, Endpoint, Greeting, Scope};
use parking_lot::Mutex;

use super::address::AddressArgument;
use super::channel::Happening;
use super::id::{Id, Stage};
use crate::boundary::{INVALID, Result, array, complain_once, or_minus_one, require};
use crate::qemu;
use crate::verbs::Qp;

/// Takes the parts of an id's stage if it matches, and leaves it spent; otherwise fails the call.
macro_rules! take_stage {
    ($stage:ident, $pattern:pat => $parts:expr) => {
        match mem::replace(&mut *$stage, Stage::Spent) {
            $pattern => $parts,
            other => {
                *$stage = other;
                return Err(INVALID);
            }
        }
    };
}

impl Id {
    /// Binds the id to `addr`, unless it is bound.
    fn bind_once(&self, stage: &mut Stage, addr: SocketAddr) -> Result {
        if matches!(stage, Stage::Unbound) {
            let status = &self.process.status;
            status.new_attempt();
            let scope = Scope {
                ipv6_only: self.ipv6_only.load(Ordering::Relaxed),
                // QEMU is refused instead: it can be told only once where to listen.
                loopback_only: self.process.stays_on_loopback
                    && addr.ip().is_unspecified()
                    && !qemu::is_here(),
            };
            let endpoint = self
                .process
                .device
                .bind_within(addr, scope)
                .map_err(|error| status.refused(error))?;
            self.set_local(endpoint.local_addr());
            *stage = Stage::Bound(endpoint);
        }
        Ok(())
    }

    pub(super) fn bind(&self, addr: &AddressArgument) -> Result {
        let mut stage = self.stage.lock();
        require(matches!(*stage, Stage::Unbound), INVALID)?;
        let addr = addr.get()?.ok_or(INVALID)?;
        self.bind_once(&mut stage, addr)?;
        // A NIC does not serve loopback, so libfabric probes that address, and would give it to its
        // peers if it found a device there. That is right only while no other host can be a peer.
        let is_probe = addr.ip().is_loopback() && addr.port() == 0;
        if addr.ip().is_unspecified()
            || is_probe && !self.process.stays_on_loopback && has_network()
        {
            return Ok(());
        }
        self.tie_to_device()
    }

    fn resolve(&self, source: Option<SocketAddr>, peer: SocketAddr) -> Result {
        let mut stage = self.stage.lock();
        let (route, peer) = match route_to(peer) {
            Ok(found) => found,
            Err(error) => {
                self.process.status.failed(format_args!("cannot reach {peer}: {error}"));
                let status = -error.raw_os_error().unwrap_or(libc::EHOSTUNREACH);
                let (kind, greeting) = (RDMA_CM_EVENT_ADDR_ERROR, Greeting::default());
                self.events.post(Happening::Step { kind, status, greeting });
                return Ok(());
            }
        };
        self.bind_once(&mut stage, source.unwrap_or(route))?;
        let endpoint: Endpoint = take_stage!(stage, Stage::Bound(endpoint) => endpoint);
        let mut local = endpoint.local_addr();
        if local.ip().is_unspecified() {
            local.set_ip(route.ip());
        }
        self.set_local(local);
        self.tie_to_device()?;
        self.set_peer(peer);
        *stage = Stage::Resolved(endpoint, peer);
        self.events.post(Happening::success(RDMA_CM_EVENT_ADDR_RESOLVED));
        Ok(())
    }

    /// The id's own queue pair, or else the one that `param` names.
    fn queue_pair(&self, param: Option<&rdma_conn_param>) -> Result<Arc<Qp>> {
        // SAFETY: by the C contract it is null or alive.
        let own = unsafe { Qp::from_c(self.get(|c| c.qp)) }.map(Qp::share);
        let named = || Qp::find(param?.qp_num);
        let qp = own.or_else(named).ok_or(INVALID)?;
        qp.attributes.lock().timeout = self.ack_timeout.load(Ordering::Relaxed);
        Ok(qp)
    }

    /// Turns a connection's events into the id's, after reporting any failure.
    fn handler(&self, peer: SocketAddr, established: c_uint) -> impl Fn(ConnectionEvent) + use<> {
        let (status, events) = (&self.process.status, self.events.clone());
        let open = Mutex::new(None);
        move |event| {
            events.post(match event {
                ConnectionEvent::Established(greeting) => {
                    *open.lock() = Some(status.connection_opened());
                    Happening::Step { kind: established, status: 0, greeting }
                }
                ConnectionEvent::Failed(error) => {
                    // A rejection that gives a reason is part of the programs' own dialogue.
                    if !matches!(&error, ConnectionError::Rejected { private_data } if !private_data.is_empty()) {
                        status.failed(format_args!("cannot connect with {peer}: {error}"));
                    }
                    failure(error)
                }
                ConnectionEvent::Ended(error) => {
                    if let Some(error) = error {
                        status.failed(format_args!("the connection with {peer} failed: {error}"));
                    }
                    *open.lock() = None;
                    Happening::success(RDMA_CM_EVENT_DISCONNECTED)
                }
            });
        }
    }
}

fn has_network() -> bool {
    if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|interface| !interface.is_loopback()))
}

/// The local address from which the kernel would reach `peer`, and `peer` with a wildcard
/// resolved. Connecting a datagram socket sends nothing.
fn route_to(mut peer: SocketAddr) -> std::io::Result<(SocketAddr, SocketAddr)> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(peer)?;
    let mut local = probe.local_addr()?;
    local.set_port(0);
    if peer.ip().is_unspecified() {
        peer.set_ip(local.ip());
    }
    Ok((local, peer))
}

fn failure(error: ConnectionError) -> Happening {
    let errno = error.errno();
    let kind = match errno {
        libc::ECONNREFUSED => RDMA_CM_EVENT_REJECTED,
        libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH => RDMA_CM_EVENT_UNREACHABLE,
        _ => RDMA_CM_EVENT_CONNECT_ERROR,
    };
    let mut greeting = Greeting::default();
    if let ConnectionError::Rejected { private_data } = error {
        greeting.private_data = private_data;
    }
    Happening::Step { kind, status: -errno, greeting }
}

fn params(param: Option<&rdma_conn_param>) -> Result<ConnectParams<'_>> {
    let Some(param) = param else { return Ok(ConnectParams::new(&[])) };
    // SAFETY: the C contract.
    let private_data = unsafe { array(param.private_data.cast(), param.private_data_len) };
    Ok(ConnectParams {
        // librdmacm too ignores a length that comes without data.
        private_data: private_data.unwrap_or_default(),
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_bind_addr(id: Option<&Id>, addr: AddressArgument) -> c_int {
    or_minus_one(|| id.ok_or(INVALID)?.bind(&addr))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Option<&Id>, _backlog: c_int) -> c_int {
    or_minus_one(|| {
        let id = id.ok_or(INVALID)?;
        let mut stage = id.stage.lock();
        if matches!(*stage, Stage::Listening { .. }) {
            return Ok(());
        }
        id.bind_once(&mut stage, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        let endpoint = take_stage!(stage, Stage::Bound(endpoint) => endpoint);
        let (events, addr) = (id.events.clone(), endpoint.local_addr());
        let listening = endpoint.listen_with(move |request| events.post(Happening::Call(request)));
        let _until_dropped = listening.map_err(|error| id.process.status.refused(error))?;
        *stage = Stage::Listening { _until_dropped };
        if id.process.stays_on_loopback && addr.ip().is_unspecified() {
            let message = format!(
                "serving {addr} on loopback only: to let other hosts in, use `--key FILE` or `--insecure`"
            );
            complain_once("wildcard", message);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C-unwind" fn rdma_resolve_addr(
    id: Option<&Id>,
    source: AddressArgument,
    peer: AddressArgument,
    _timeout_ms: c_int,
) -> c_int {
    Id::step(id, |id| id.resolve(source.get()?, peer.get()?.ok_or(INVALID)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C-unwind" fn rdma_resolve_route(id: Option<&Id>, _timeout_ms: c_int) -> c_int {
    Id::step(id, |id| {
        require(matches!(*id.stage.lock(), Stage::Resolved(..)), INVALID)?;
        id.events.post(Happening::success(RDMA_CM_EVENT_ROUTE_RESOLVED));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_connect(id: Option<&Id>, param: Option<&rdma_conn_param>) -> c_int {
    Id::step(id, |id| {
        let (qp, params) = (id.queue_pair(param)?, params(param)?);
        let mut stage = id.stage.lock();
        let (endpoint, peer) = take_stage!(stage, Stage::Resolved(from, to) => (from, to));
        // The manual gives an id that has no queue pair of its own another event.
        let established = match id.get(|c| c.qp.is_null()) {
            true => RDMA_CM_EVENT_CONNECT_RESPONSE,
            false => RDMA_CM_EVENT_ESTABLISHED,
        };
        let handler = id.handler(peer, established);
        let connection = endpoint.connect_with(&qp.pair, peer, &params, handler);
        *stage = Stage::Connected(connection.map_err(|error| id.process.status.refused(error))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_accept(id: Option<&Id>, param: Option<&rdma_conn_param>) -> c_int {
    Id::step(id, |id| {
        let (qp, params) = (id.queue_pair(param)?, params(param)?);
        let mut stage = id.stage.lock();
        let request = take_stage!(stage, Stage::Called(request) => request);
        let handler = id.handler(request.peer_addr, RDMA_CM_EVENT_ESTABLISHED);
        let connection = request.accept_with(&qp.pair, &params, handler);
        *stage = Stage::Connected(connection.map_err(|error| id.process.status.refused(error))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: Option<&Id>, private_data: *const u8, len: u8) -> c_int {
    or_minus_one(|| {
        let mut stage = id.ok_or(INVALID)?.stage.lock();
        let request = take_stage!(stage, Stage::Called(request) => request);
        // SAFETY: the C contract.
        Ok(request.reject(unsafe { array(private_data, len) }.unwrap_or_default())?)
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: Option<&Id>) -> c_int {
    Id::step(id, |id| {
        let Stage::Connected(connection) = &*id.stage.lock() else { return Err(INVALID) };
        connection.disconnect();
        Ok(())
    })
}

/// iWARP needs no word from the program to finish a connection.
#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Option<&Id>) -> c_int {
    or_minus_one(|| {
        require(matches!(*id.ok_or(INVALID)?.stage.lock(), Stage::Connected(_)), INVALID)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Option<&Id>, _event: c_uint) -> c_int {
    rdma_establish(id)
}
