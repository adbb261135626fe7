//! Safe calls of librdmacm, and the delivery of its events.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr, slice};

use pageferry_abi::*;
use parking_lot::Mutex;
use rustix::net::SocketAddrAny;
use socket2::SockAddr;

use super::events;
use super::ffi::{Raw, created, note_leak, succeeded, text};
use crate::NoNic;
use crate::{Greeting, Result};

const BACKLOG: c_int = 128;
const RESOLVE_TIMEOUT_MS: c_int = 5000;

/// An event, copied out so that it can be acked before anyone sees it.
pub(super) struct Event {
    pub(super) kind: c_uint,
    pub(super) status: c_int,
    pub(super) greeting: Greeting,
    /// The new id that comes with a connection request.
    pub(super) caller: Option<Id>,
}

type Receiver = Arc<dyn Fn(Event) + Send + Sync>;

/// An event channel. Each endpoint has its own, and shares it with its callers.
pub(super) struct Channel {
    lib: &'static LibCm,
    raw: Raw<*mut rdma_event_channel>,
    /// By id. Never held while a receiver runs or is dropped.
    receivers: Mutex<BTreeMap<Raw<*mut rdma_cm_id>, Receiver>>,
    watch: Mutex<Option<events::Watch>>,
}

impl Channel {
    pub(super) fn new() -> Result<Arc<Self>, NoNic> {
        let lib = LibCm::get().map_err(|error| NoNic::Library(error.clone()))?;
        // SAFETY: it takes no argument.
        let raw = created(unsafe { (lib.rdma_create_event_channel)() })
            .map_err(NoNic::ConnectionManager)?;
        Ok(Arc::new(Self { lib, raw, receivers: Mutex::default(), watch: Mutex::default() }))
    }

    /// Only this makes further ids on the channel, so no other can have taken the address of the
    /// one that an event names.
    fn deliver_one(self: &Arc<Self>) {
        let mut raw = ptr::null_mut();
        // SAFETY: the event, its ids and its private data are valid until the ack. A caller's id
        // is ours.
        let (subject, event) = unsafe {
            if (self.lib.rdma_get_cm_event)(self.raw.0, &mut raw) != 0 {
                return;
            }
            let rdma_cm_event { id, listen_id, event: kind, status, conn, .. } = *raw;
            let data = (!conn.private_data.is_null()).then(|| {
                slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into())
            });
            let greeting = Greeting {
                private_data: data.unwrap_or_default().to_vec(),
                responder_resources: conn.responder_resources,
                initiator_depth: conn.initiator_depth,
            };
            let is_call = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
            let caller = is_call.then(|| Id { raw: Raw(id), channel: self.clone() });
            (self.lib.rdma_ack_cm_event)(raw);
            (Raw(if is_call { listen_id } else { id }), Event { kind, status, greeting, caller })
        };
        let receiver = self.receivers.lock().get(&subject).cloned();
        if let Some(receiver) = receiver {
            receiver(event);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.watch.get_mut().take();
        // SAFETY: its ids held it, so they are gone.
        unsafe { (self.lib.rdma_destroy_event_channel)(self.raw.0) };
    }
}

/// A connection id, which never has a queue pair of its own. The kernel rejects a caller whose id
/// is dropped unanswered.
pub(super) struct Id {
    raw: Raw<*mut rdma_cm_id>,
    channel: Arc<Channel>,
}

/// Calls a function of librdmacm on an id.
macro_rules! call {
    ($id:expr, $function:ident $(, $argument:expr)*) => {
        // SAFETY: the id exists, and the other arguments are values or borrowed for the call.
        succeeded(unsafe { ($id.channel.lib.$function)($id.raw.0 $(, $argument)*) })
    };
}

impl Id {
    pub(super) fn new() -> Result<Self> {
        let (channel, mut raw) = (Channel::new()?, ptr::null_mut());
        // SAFETY: the descriptor is open as long as the channel.
        let fd = unsafe { BorrowedFd::borrow_raw((*channel.raw.0).fd) };
        *channel.watch.lock() = Some(events::watch(fd, &channel, Channel::deliver_one)?);
        let create = channel.lib.rdma_create_id;
        // SAFETY: the channel exists, and on success `raw` is a new id on it.
        succeeded(unsafe { create(channel.raw.0, &mut raw, ptr::null_mut(), RDMA_PS_TCP) })?;
        Ok(Self { raw: Raw(raw), channel })
    }

    /// Sends this id's events to `receiver`, on the event thread.
    pub(super) fn subscribe(&self, receiver: impl Fn(Event) + Send + Sync + 'static) {
        self.channel.receivers.lock().insert(self.raw, Arc::new(receiver));
    }

    pub(super) fn bind(&self, addr: SocketAddr) -> io::Result<()> {
        let (mut on, addr): (c_int, _) = (1, SockAddr::from(addr));
        let (value, len) = ((&raw mut on).cast(), size_of::<c_int>());
        // Only a fixed port needs it, and with it a free port is not picked for us alone.
        if addr.as_socket().is_some_and(|addr| addr.port() != 0) {
            call!(self, rdma_set_option, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, value, len)?;
        }
        call!(self, rdma_bind_addr, addr.as_ptr().cast())
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        call!(self, rdma_listen, BACKLOG)
    }

    pub(super) fn resolve_addr(&self, peer: SocketAddr) -> io::Result<()> {
        let peer = SockAddr::from(peer);
        call!(self, rdma_resolve_addr, ptr::null(), peer.as_ptr().cast(), RESOLVE_TIMEOUT_MS)
    }

    pub(super) fn resolve_route(&self) -> io::Result<()> {
        call!(self, rdma_resolve_route, RESOLVE_TIMEOUT_MS)
    }

    /// What a queue pair needs to enter `qp_state` on this connection, and the mask for it.
    pub(super) fn attributes_for(&self, qp_state: c_uint) -> io::Result<(ibv_qp_attr, c_int)> {
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
        call!(self, rdma_init_qp_attr, &mut attr, &mut mask)?;
        Ok((attr, mask))
    }

    pub(super) fn connect(&self, terms: rdma_conn_param, data: &[u8]) -> io::Result<()> {
        call!(self, rdma_connect, &mut with_data(terms, data)?)
    }

    pub(super) fn accept(&self, terms: rdma_conn_param, data: &[u8]) -> io::Result<()> {
        call!(self, rdma_accept, &mut with_data(terms, data)?)
    }

    pub(super) fn reject(&self, data: &[u8]) -> io::Result<()> {
        let terms = with_data(rdma_conn_param::default(), data)?;
        call!(self, rdma_reject, terms.private_data, terms.private_data_len)
    }

    pub(super) fn establish(&self) -> io::Result<()> {
        call!(self, rdma_establish)
    }

    pub(super) fn disconnect(&self) -> io::Result<()> {
        call!(self, rdma_disconnect)
    }

    /// The device that the id's address or route leads through, once that is known.
    ///
    /// Like the addresses, it is for times when no resolution is under way.
    pub(super) fn device_name(&self) -> Option<String> {
        // SAFETY: the id exists, and keeps its device open.
        unsafe {
            let context = (*self.raw.0).verbs;
            (!context.is_null()).then(|| text(&(*(*context).device).name))
        }
    }

    /// This end's address, and the peer's.
    pub(super) fn addresses(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the id exists.
        let both = unsafe { (*self.raw.0).route.addr };
        [both.src_storage, both.dst_storage].map(|storage| {
            let len = size_of_val(&storage).try_into().ok()?;
            // SAFETY: all of the storage is initialised.
            unsafe { SocketAddrAny::read((&raw const storage).cast(), len) }.try_into().ok()
        })
    }
}

fn with_data(terms: rdma_conn_param, data: &[u8]) -> io::Result<rdma_conn_param> {
    let private_data_len = data.len().try_into().map_err(|_| rustix::io::Errno::INVAL)?;
    let private_data = if data.is_empty() { ptr::null() } else { data.as_ptr().cast() };
    Ok(rdma_conn_param { private_data, private_data_len, ..terms })
}

impl Drop for Id {
    fn drop(&mut self) {
        let _receiver = self.channel.receivers.lock().remove(&self.raw);
        note_leak("a connection id", call!(self, rdma_destroy_id));
    }
}
