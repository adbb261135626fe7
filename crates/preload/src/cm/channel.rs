//! Event channels, and events in their C form.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use pageferry_abi::*;
use pageferry_verbs::{ConnectRequest, Greeting};
use parking_lot::Mutex;

use super::id::Id;
use crate::boundary::{INVALID, Out, Result, give, or_errno, or_minus_one, or_null};
use crate::events::{self, Inbox, Receipts};
use crate::object::{Object, Owned};
use crate::process::Process;
use crate::wait;

/// What has happened to an id.
pub(super) enum Happening {
    /// `status` is 0 or a negative `errno`.
    Step { kind: c_uint, status: c_int, greeting: Greeting },
    /// A peer calls a listener.
    Call(ConnectRequest),
}

impl Happening {
    pub(super) fn success(kind: c_uint) -> Self {
        Self::Step { kind, status: 0, greeting: Greeting::default() }
    }
}

pub(super) type EventChannel = Object<rdma_event_channel, Arc<Inbox<Happening>>>;

/// An event that the program holds.
#[repr(C)]
pub(super) struct Event {
    c: rdma_cm_event,
    /// Padded with zeros and never null, as on InfiniBand: QEMU reads it unchecked, and a stray
    /// caller must not crash it.
    private_data: [u8; 256],
    receipts: Arc<Receipts>,
}

impl Drop for Event {
    fn drop(&mut self) {
        self.receipts.acknowledge(1);
    }
}

impl Event {
    fn new(id: &Id, happening: Happening) -> Result<Box<Self>> {
        let c = rdma_cm_event { id: id.as_c(), ..Default::default() };
        let receipts = id.events.receipts.clone();
        let mut event = Box::new(Self { c, private_data: [0; 256], receipts });
        let greeting = match happening {
            Happening::Step { kind, status, greeting } => {
                (event.c.event, event.c.status) = (kind, status);
                greeting
            }
            Happening::Call(request) => {
                let greeting = request.greeting.clone();
                (event.c.event, event.c.listen_id) = (RDMA_CM_EVENT_CONNECT_REQUEST, id.as_c());
                event.c.id = id.child(request)?.publish();
                greeting
            }
        };
        let len = u8::try_from(greeting.private_data.len()).unwrap_or(u8::MAX);
        event.private_data[..len.into()].copy_from_slice(&greeting.private_data[..len.into()]);
        event.c.conn = rdma_conn_param {
            private_data: event.private_data.as_ptr().cast(),
            private_data_len: len,
            responder_resources: greeting.responder_resources,
            initiator_depth: greeting.initiator_depth,
            ..Default::default()
        };
        Ok(event)
    }
}

impl EventChannel {
    pub(super) fn create() -> Result<Arc<Self>> {
        Process::current()?;
        let inbox = Arc::new(Inbox::new()?);
        Ok(Self::new(rdma_event_channel { fd: inbox.as_fd().as_raw_fd() }, inbox))
    }

    /// Waits for an event and passes it to `receive`, as [`wait::until`] does.
    pub(super) fn wait(&self, receive: &mut dyn FnMut(*mut rdma_cm_event) -> Result) -> c_int {
        wait::until(self.get(|c| c.fd), &mut || {
            let Some((id, happening)) = events::fetch::<rdma_cm_id, _>(self) else {
                return Ok(false);
            };
            // SAFETY: the id lives until the event is acknowledged.
            let id = unsafe { Id::from_c(id) }.ok_or(INVALID)?;
            receive(Box::into_raw(Event::new(id, happening)?).cast()).map(|()| true)
        })
    }
}

/// Acknowledges an event.
///
/// # Safety
/// `event` is null, or came from [`EventChannel::wait`] and is not used again.
pub(super) unsafe fn acknowledge(event: *mut rdma_cm_event) {
    if !event.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(event.cast::<Event>()) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(|| Ok(EventChannel::create()?.publish()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Owned<EventChannel>) {
    // rping destroys its channel under a thread that is about to wait on it again. That thread must
    // find it idle, not freed, so the last one stays.
    static LAST: Mutex<Option<Arc<EventChannel>>> = Mutex::new(None);
    or_errno(|| channel.take().map(|channel| *LAST.lock() = Some(channel)));
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_cm_event(
    channel: Option<&EventChannel>,
    mut out: Out<'_, *mut rdma_cm_event>,
) -> c_int {
    match channel {
        Some(channel) if out.is_some() => channel.wait(&mut |event| give(out.take(), event)),
        _ => or_minus_one(|| Err(INVALID)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(event: Option<Box<Event>>) -> c_int {
    or_minus_one(|| event.map(drop).ok_or(INVALID))
}
