//! Giving an id's events to the program, which asks for them or waits in a synchronous call.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use pageferry_abi::*;

use super::channel::{Event, EventChannel, Happening};
use super::id::Id;
use crate::boundary::{Errno, INVALID, Out, Result, give, or_minus_one, require};
use crate::{events, wait};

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

impl Id {
    /// Runs a call that ends in an event. On a synchronous id it then waits, as [`crate::wait`]
    /// does, and the event decides the result.
    pub(super) fn step(id: Option<&Self>, start: impl FnOnce(&Self) -> Result + Copy) -> c_int {
        let started = or_minus_one(|| start(id.ok_or(INVALID)?));
        let waits = |id: &&Self| id.is_synchronous() && !id.finished.load(Ordering::Relaxed);
        match id.filter(waits).and_then(|id| Some((id, id.channel()?))) {
            Some((id, channel)) if started == 0 => channel.wait(&mut |event| {
                id.keep_event(event);
                // SAFETY: just fetched, and not yet acknowledged.
                let rdma_cm_event { event: kind, status, .. } = unsafe { *event };
                let over = matches!(
                    kind,
                    RDMA_CM_EVENT_DISCONNECTED
                        | RDMA_CM_EVENT_REJECTED
                        | RDMA_CM_EVENT_UNREACHABLE
                        | RDMA_CM_EVENT_CONNECT_ERROR
                );
                id.finished.store(over, Ordering::Relaxed);
                require(status == 0, Errno(-status))
            }),
            _ => started,
        }
    }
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
