//! An open device, and the events that it raises.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr};

use pageferry_abi::*;
use parking_lot::Mutex;

use super::ffi::{Raw, created, note_leak, text};
use super::query::{self, Description};
use super::{events, tuned};
use crate::NoNic;
use crate::backend::Handler;
use crate::{Abilities, ConnectionError, DeviceAttributes, Error, Gid, Result};

pub(super) struct Context {
    pub(super) lib: &'static LibVerbs,
    pub(super) raw: Raw<*mut ibv_context>,
    pub(super) attributes: Arc<DeviceAttributes>,
    pub(super) description: Description,
    /// Who hears of a fault, by the number of its queue pair.
    pub(super) on_fault: Mutex<HashMap<u32, Handler<ConnectionError>>>,
    /// Who waits for a shared receive queue, given by its address, to run low.
    pub(super) watchers: Mutex<HashMap<usize, Handler<()>>>,
    watch: Mutex<Option<events::Watch>>,
}

impl Context {
    /// Tries to open the device called `wanted`, or each device. The list is never empty.
    pub(super) fn open(wanted: Option<&str>) -> Result<Vec<Result<Arc<Self>, NoNic>>, NoNic> {
        let lib = LibVerbs::get().map_err(|error| NoNic::Library(error.clone()))?;
        let (mut known, mut outcomes) = (Vec::new(), Vec::new());
        // SAFETY: the list ends in null, and its devices are valid until it is freed.
        unsafe {
            let list = created((lib.ibv_get_device_list)(ptr::null_mut())).or(Err(NoNic::None))?.0;
            for device in (0..).map(|index| *list.add(index)).take_while(|d| !d.is_null()) {
                let name = text(&(*device).name);
                known.push(name.clone());
                if wanted.is_none_or(|wanted| wanted == name) {
                    outcomes.push(
                        Self::new(lib, device).map_err(|cause| NoNic::Unopened { name, cause }),
                    );
                }
            }
            (lib.ibv_free_device_list)(list);
        }
        match wanted {
            _ if known.is_empty() => Err(NoNic::None),
            Some(name) if outcomes.is_empty() => Err(NoNic::Unknown { name: name.into(), known }),
            _ => Ok(outcomes),
        }
    }

    unsafe fn new(lib: &'static LibVerbs, device: *mut ibv_device) -> io::Result<Arc<Self>> {
        // SAFETY: the device is in a list that has not been freed, and the context is ours.
        let (raw, description) = unsafe {
            let raw = created((lib.ibv_open_device)(device))?;
            (raw, query::describe(lib, raw.0).inspect_err(|_| _ = (lib.ibv_close_device)(raw.0))?)
        };
        let attributes = description.attributes.clone();
        let (on_fault, watchers, watch) = Default::default();
        Ok(Arc::new(Self { lib, raw, attributes, description, on_fault, watchers, watch }))
    }

    pub(super) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its operations never change.
        unsafe { &(*self.raw.0).ops }
    }

    pub(super) fn check_owns(&self, other: &Self) -> Result<()> {
        let foreign = Error::Invalid("the object belongs to another device");
        if ptr::eq(self, other) { Ok(()) } else { Err(foreign) }
    }

    pub(super) fn require(&self, ability: Abilities, what: &'static str) -> Result<()> {
        if self.attributes.abilities.contains(ability) {
            Ok(())
        } else {
            Err(Error::Unsupported(what))
        }
    }

    /// The port's GIDs and their indices, the last first: IPv4 and RoCE v2 come late in the table.
    pub(super) fn gids(&self) -> Result<Vec<(u8, Gid)>> {
        self.require(Abilities::CONNECT_BY_HAND, "connecting queue pairs by hand")?;
        let Description { port, port_attr, .. } = self.description;
        let indices = (0..=u8::MAX).filter(|&index| i32::from(index) < port_attr.gid_tbl_len);
        let entry = |index: u8| {
            let mut gid = ibv_gid::default();
            // SAFETY: the context is open.
            let result =
                unsafe { (self.lib.ibv_query_gid)(self.raw.0, port, index.into(), &mut gid) };
            (result == 0 && gid.raw[8..] != [0; 8]).then_some((index, Gid(gid.raw)))
        };
        Ok(indices.rev().filter_map(entry).collect())
    }

    /// Has the event thread look after this device from now on.
    pub(super) fn watch_events(self: &Arc<Self>) -> Result<()> {
        let mut watch = self.watch.lock();
        if watch.is_none() {
            // SAFETY: the descriptor is open as long as the context.
            let fd = unsafe { BorrowedFd::borrow_raw((*self.raw.0).async_fd) };
            *watch = Some(events::watch(fd, self, Self::drain_events)?);
        }
        Ok(())
    }

    fn drain_events(self: &Arc<Self>) {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open.
        while unsafe { (self.lib.ibv_get_async_event)(self.raw.0, &mut event) } == 0 {
            let fault = match event.event_type {
                IBV_EVENT_QP_FATAL => {
                    Some(ConnectionError::Local("the device reports a fault".into()))
                }
                IBV_EVENT_QP_REQ_ERR => Some(ConnectionError::Protocol("invalid request".into())),
                IBV_EVENT_QP_ACCESS_ERR => {
                    Some(ConnectionError::Access("wrong key, range or right".into()))
                }
                _ => None,
            };
            // SAFETY: those events name a queue pair, which cannot be destroyed before the ack.
            let fault = fault.map(|why| (unsafe { (*event.element.cast::<ibv_qp>()).qp_num }, why));
            let watcher = (event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED)
                .then(|| self.watchers.lock().remove(&event.element.addr()));
            // SAFETY: the event came from the call above.
            unsafe { (self.lib.ibv_ack_async_event)(&mut event) };
            if let Some((number, why)) = fault {
                self.report_fault(number, why);
            }
            if let Some(watcher) = watcher.flatten() {
                watcher(());
            }
        }
    }

    pub(super) fn report_fault(&self, number: u32, why: ConnectionError) {
        let handler = self.on_fault.lock().get(&number).cloned();
        if let Some(handler) = handler {
            handler(why);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.watch.get_mut().take();
        // SAFETY: everything on the device held this context, so it is gone or queued before us.
        note_leak("its context", unsafe { tuned::close_device(self.lib, self.raw.0) });
    }
}
