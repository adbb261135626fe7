//! Connection ids: their life and their options.

use std::ffi::{c_int, c_uint, c_void};
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use pageferry_abi::*;
use pageferry_verbs::memory::PerProcess;
use pageferry_verbs::{ConnectRequest, Connection, Endpoint, Listening};
use parking_lot::Mutex;

use super::address::{to_gid, to_storage};
use super::channel::{EventChannel, Happening, acknowledge};
use crate::boundary::{
    INVALID, Out, Result, array, give, or_minus_one, or_null, require, supports, unsupported,
};
use crate::events::Outbox;
use crate::object::{Object, Owned};
use crate::process::Process;
use crate::verbs::{self, Context, PORT, Pd, publish_list};

/// The context that all ids share.
pub(super) fn shared_context() -> Result<&'static Arc<Context>> {
    static CONTEXT: PerProcess<Arc<Context>> = PerProcess::new();
    CONTEXT.get_or_try_init(|| verbs::open(true))
}

/// The domain of ids whose program names none.
fn default_domain() -> Result<&'static Arc<Pd>> {
    static DOMAIN: PerProcess<Arc<Pd>> = PerProcess::new();
    let context = shared_context()?;
    // A second count keeps it busy, so that a program cannot free it from under other ids.
    DOMAIN.get_or_try_init(|| Pd::create(context).inspect(|pd| std::mem::forget(pd.clone())))
}

/// What a listening endpoint was told about queue pairs.
type Template = Arc<Object<ibv_qp_init_attr_ex, ()>>;

pub(super) type Id = Object<rdma_cm_id, IdState>;

pub(super) struct IdState {
    pub(super) process: &'static Process,
    pub(super) events: Arc<Outbox<Happening>>,
    pub(super) stage: Mutex<Stage>,
    /// For the queue pairs of a listening endpoint's callers.
    pub(super) template: Mutex<Option<Template>>,
    /// Shows in the queue pair's attributes, and does nothing else.
    pub(super) ack_timeout: AtomicU8,
    pub(super) ipv6_only: AtomicBool,
    channel: Mutex<Arc<EventChannel>>,
    /// Its calls wait for their events, on a channel of its own.
    synchronous: AtomicBool,
    /// A synchronous call has had the last event that there will be.
    pub(super) finished: AtomicBool,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Unbound,
    Bound(Endpoint),
    Resolved(Endpoint, SocketAddr),
    Listening {
        _until_dropped: Listening,
    },
    Called(ConnectRequest),
    Connected(Connection),
    /// Its endpoint or caller is used up.
    Spent,
}

impl Id {
    pub(super) fn create(
        channel: Option<&EventChannel>,
        context: *mut c_void,
        space: c_uint,
    ) -> Result<Arc<Self>> {
        supports(space == RDMA_PS_TCP, "other port spaces than RDMA_PS_TCP")?;
        let synchronous = AtomicBool::new(channel.is_none());
        let channel = channel.map_or_else(EventChannel::create, |given| Ok(given.share()))?;
        let mut c = rdma_cm_id { channel: channel.as_c(), context, ..Default::default() };
        (c.ps, c.qp_type) = (space, IBV_QPT_RC);
        let state = IdState {
            process: Process::current()?,
            events: Outbox::new(&channel),
            stage: Mutex::default(),
            template: Mutex::default(),
            ack_timeout: AtomicU8::new(0),
            ipv6_only: AtomicBool::new(false),
            channel: Mutex::new(channel),
            synchronous,
            finished: AtomicBool::new(false),
        };
        let id = Self::new(c, state);
        id.events.receipts.name(id.as_c::<rdma_cm_id>());
        Ok(id)
    }

    /// The id for a caller of this listener.
    pub(super) fn child(&self, request: ConnectRequest) -> Result<Arc<Self>> {
        let channel = (!self.is_synchronous()).then(|| self.channel.lock().clone());
        let child = Self::create(channel.as_deref(), self.get(|c| c.context), RDMA_PS_TCP)?;
        child.set_local(request.local_addr);
        child.tie_to_device()?;
        child.set_peer(request.peer_addr);
        *child.stage.lock() = Stage::Called(request);
        Ok(child)
    }

    /// Ends its events, so that it can be freed.
    pub(super) fn close(&self) {
        self.keep_event(ptr::null_mut());
        self.events.close();
    }

    /// Records this end's address.
    pub(super) fn set_local(&self, addr: SocketAddr) {
        self.process.uses_ipv6.fetch_or(addr.is_ipv6(), Ordering::Relaxed);
        self.set(|c| {
            (c.route.addr.src_storage, c.route.addr.sgid) = (to_storage(addr), to_gid(addr))
        });
    }

    pub(super) fn tie_to_device(&self) -> Result {
        let context = shared_context()?.head();
        let pd = default_domain()?.as_c();
        self.set(|c| (c.verbs, c.port_num, c.route.addr.pkey) = (context, PORT, u16::MAX));
        self.set(|c| c.pd = if c.pd.is_null() { pd } else { c.pd });
        Ok(())
    }

    pub(super) fn set_peer(&self, addr: SocketAddr) {
        self.set(|c| {
            (c.route.addr.dst_storage, c.route.addr.dgid) = (to_storage(addr), to_gid(addr))
        });
    }

    pub(super) fn is_synchronous(&self) -> bool {
        self.synchronous.load(Ordering::Relaxed)
    }

    /// Leaves `event` in the id, and acknowledges the one that was there.
    pub(super) fn keep_event(&self, event: *mut rdma_cm_event) {
        // SAFETY: an event in the id is the id's to acknowledge, and is replaced at once.
        unsafe { acknowledge(self.get(|c| c.event)) };
        self.set(|c| c.event = event);
    }

    /// The channel, without a count of it that a cancelled thread would have to drop.
    pub(super) fn channel(&self) -> Option<&EventChannel> {
        // SAFETY: `self.channel` keeps it alive, and by the C contract nothing migrates the id
        // during another call on it.
        unsafe { EventChannel::from_c(self.get(|c| c.channel)) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<&EventChannel>,
    out: Out<'_, *mut rdma_cm_id>,
    context: *mut c_void,
    space: c_uint,
) -> c_int {
    or_minus_one(|| {
        require(out.is_some(), INVALID)?;
        give(out, Id::create(channel, context, space)?.publish())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: Owned<Id>) -> c_int {
    or_minus_one(|| id.take().map(|id| id.close()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Option<&Id>, target: Option<&EventChannel>) -> c_int {
    or_minus_one(|| {
        let id = id.ok_or(INVALID)?;
        require(target.is_some() || !id.is_synchronous(), INVALID)?;
        let channel = target.map_or_else(EventChannel::create, |given| Ok(given.share()))?;
        id.keep_event(ptr::null_mut());
        id.events.redirect(&channel);
        id.synchronous.store(target.is_none(), Ordering::Relaxed);
        id.set(|c| c.channel = channel.as_c());
        *id.channel.lock() = channel;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: Option<&Id>,
    level: c_int,
    option: c_int,
    value: *const u8,
    len: usize,
) -> c_int {
    or_minus_one(|| {
        let id = id.ok_or(INVALID)?;
        supports(level == RDMA_OPTION_ID, "InfiniBand's options for a connection")?;
        // SAFETY: the C contract.
        match (option, unsafe { array(value, len) }?) {
            // Addresses are always reusable, and the type of service is only a hint.
            (RDMA_OPTION_ID_REUSEADDR | RDMA_OPTION_ID_TOS, _) => {}
            (RDMA_OPTION_ID_ACK_TIMEOUT, &[time]) => id.ack_timeout.store(time, Ordering::Relaxed),
            (RDMA_OPTION_ID_ACK_TIMEOUT, _) => return Err(INVALID),
            (RDMA_OPTION_ID_AFONLY, on @ [_, _, _, _]) => {
                id.ipv6_only.store(on != [0; 4], Ordering::Relaxed)
            }
            (RDMA_OPTION_ID_AFONLY, _) => return Err(INVALID),
            _ => return Err(unsupported("this option of rdma_set_option")),
        }
        Ok(())
    })
}

/// The port in network order, which IPv4 and IPv6 addresses keep in the same place.
fn port(addr: &libc::sockaddr_storage) -> u16 {
    // SAFETY: the storage is initialised, and is large and aligned enough for any address.
    unsafe { (*ptr::from_ref(addr).cast::<libc::sockaddr_in>()).sin_port }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: Option<&Id>) -> u16 {
    id.map_or(0, |id| id.get(|c| port(&c.route.addr.src_storage)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: Option<&Id>) -> u16 {
    id.map_or(0, |id| id.get(|c| port(&c.route.addr.dst_storage)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Out<'_, c_int>) -> *mut *mut ibv_context {
    or_null(|| Ok(publish_list(shared_context()?.head(), count)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(list: Option<Box<[*mut ibv_context; 2]>>) {
    drop(list);
}
