//! Local addresses, listening, and callers.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::cm::Id;
use super::connection::Link;
use super::context::Context;
use crate::backend::{self, Handler, LocalEnd};
use crate::greeting::check_private_data;
use crate::{ConnectRequest, Error, Result};

pub(super) struct Endpoint {
    id: Id,
    addr: SocketAddr,
    context: Arc<Context>,
}

impl Endpoint {
    pub(super) fn bind(context: &Arc<Context>, addr: SocketAddr) -> Result<Self> {
        let id = Id::new()?;
        let elsewhere = || Error::NotOnDevice { addr, device: context.attributes.name.clone() };
        id.bind(addr).map_err(|source| match source.raw_os_error() {
            Some(libc::ENODEV) => elsewhere(),
            _ => Error::Socket { action: "bind", addr, source },
        })?;
        if id.device_name().is_some_and(|name| name != context.attributes.name) {
            return Err(elsewhere());
        }
        Ok(Self { addr: id.addresses()[0].unwrap_or(addr), id, context: context.clone() })
    }
}

impl backend::Endpoint for Endpoint {
    fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    fn listen(self: Box<Self>, handler: Handler<ConnectRequest>) -> Result<Box<dyn Send + Sync>> {
        let Self { id, addr, context } = *self;
        let handler = Arc::new(Mutex::new(Some(handler)));
        // The handler is locked while it runs, so it is not called once this guard is dropped.
        let stop = scopeguard::guard(handler.clone(), |handler| {
            let _dropped_unlocked = handler.lock().take();
        });
        id.subscribe(move |event| {
            let Some(id) = event.caller else { return };
            let [local_addr, peer_addr] = id.addresses().map(|known| known.unwrap_or(addr));
            // A wildcard address also hears callers on other devices.
            let ours = id.device_name().is_some_and(|name| name == context.attributes.name);
            let greeting = event.greeting;
            let initiator_depth = greeting.initiator_depth;
            let caller = Box::new(Caller { id, initiator_depth, context: context.clone() });
            if let Some(handler) = handler.lock().as_ref().filter(|_| ours) {
                handler(ConnectRequest { caller, greeting, local_addr, peer_addr });
            }
        });
        id.listen().map_err(Error::socket("listen on", addr))?;
        Ok(Box::new((stop, id)))
    }

    fn connect(
        self: Box<Self>,
        end: LocalEnd,
        peer: SocketAddr,
    ) -> Result<Box<dyn backend::Connection>> {
        Link::open(&self.context, end, self.id, self.addr, Some(peer))
    }
}

struct Caller {
    id: Id,
    /// The Reads that the peer lets this end have in flight.
    initiator_depth: u8,
    context: Arc<Context>,
}

impl backend::Caller for Caller {
    fn accept(self: Box<Self>, mut end: LocalEnd) -> Result<Box<dyn backend::Connection>> {
        end.greeting.initiator_depth = end.greeting.initiator_depth.min(self.initiator_depth);
        let [local, _] = self.id.addresses();
        let local = local.ok_or(Error::Unsupported("callers without an IP address"))?;
        Link::open(&self.context, end, self.id, local, None)
    }

    fn reject(self: Box<Self>, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, self.context.attributes.max_private_data)?;
        Ok(self.id.reject(private_data)?)
    }
}
