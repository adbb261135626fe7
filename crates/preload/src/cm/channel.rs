//! Event channels, and events in their C form.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use pageferry_abi::*;
use pageferry_verbs::{ConnectRequest, Greeting};
use parking_lot::Mutex;

use crate::boundary::{INVALID, Result, or_errno, or_minus_one, or_null};
use crate::events::{Inbox, Receipts};
use crate::object::{Object, Owned};
use crate::process::Process;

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
    pub(super) c: rdma_cm_event,
    /// Padded with zeros and never null, as on InfiniBand: QEMU reads it unchecked, and a stray
    /// caller must not crash it.
    pub(super) private_data: [u8; 256],
    pub(super) receipts: Arc<Receipts>,
}

impl Drop for Event {
    fn drop(&mut self) {
        self.receipts.acknowledge(1);
    }
}

impl EventChannel {
    pub(super) fn create() -> Result<Arc<Self>> {
        Process::current()?;
        let inbox = Arc::new(Inbox::new()?);
        Ok(Self::new(rdma_event_channel { fd: inbox.as_fd().as_raw_fd() }, inbox))
    }
}

/// Acknowledges an event.
///
/// # Safety
/// `event` is null, or was given to the program, and is not used again.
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
extern "C" fn rdma_ack_cm_event(event: Option<Box<Event>>) -> c_int {
    or_minus_one(|| event.map(drop).ok_or(INVALID))
}
