//! What the whole process shares. It is made at the first call, and again in a forked child.

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use pageferry_abi::boundary::complain;
use pageferry_verbs::{CompletionChannel, Device, Policy};
use parking_lot::Mutex;

use crate::boundary::{INVALID, Result};
use crate::settings;
use crate::status::Status;
use crate::verbs::{Context, Pd, Qp};

pub(crate) struct Process {
    pub(crate) device: Device,
    pub(crate) policy: Policy,
    pub(crate) status: Status,
    /// By number, for connections that bring their own queue pair.
    pub(crate) queue_pairs: Mutex<HashMap<u32, Weak<Qp>>>,
    /// Whether the connection manager has been given an IPv6 address.
    pub(crate) uses_ipv6: AtomicBool,
    cm_context: OnceLock<Arc<Context>>,
    cm_domain: OnceLock<Arc<Pd>>,
    unread_channel: OnceLock<CompletionChannel>,
}

/// Never freed. Not behind a lock, which a child could inherit in the locked state.
static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

extern "C" fn forget_the_parent() {
    CURRENT.store(ptr::null_mut(), Ordering::Release);
}

impl Process {
    pub(crate) fn current() -> Result<&'static Self> {
        loop {
            // SAFETY: it is null or a leaked box.
            if let Some(process) = unsafe { CURRENT.load(Ordering::Acquire).as_ref() } {
                return Ok(process);
            }
            let fresh = Box::into_raw(Box::new(Self::new().map_err(|problem| {
                complain(problem);
                INVALID
            })?));
            // SAFETY: the handler only stores to an atomic.
            unsafe { libc::pthread_atfork(None, None, Some(forget_the_parent)) };
            let none = ptr::null_mut();
            if CURRENT.compare_exchange(none, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread was first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn new() -> Result<Self, String> {
        settings::start_logging()?;
        let config = settings::soft_config()?;
        let device = Device::soft(config.clone());
        Ok(Self {
            status: Status::new(device.clone(), &config.security),
            device,
            policy: Policy::from_environment()
                .map_err(|error| format!("{}: {error}", Policy::VARIABLE))?,
            queue_pairs: Mutex::default(),
            uses_ipv6: AtomicBool::new(false),
            cm_context: OnceLock::new(),
            cm_domain: OnceLock::new(),
            unread_channel: OnceLock::new(),
        })
    }

    /// The context that all connection ids share.
    pub(crate) fn cm_context(&self) -> Result<&Arc<Context>> {
        once(&self.cm_context, || Context::open(true))
    }

    /// The domain of ids whose program names none.
    pub(crate) fn cm_domain(&self) -> Result<&Arc<Pd>> {
        // A second count keeps it busy, so that a program cannot free it from under other ids.
        once(&self.cm_domain, || {
            Pd::create(self.cm_context()?).inspect(|pd| std::mem::forget(pd.clone()))
        })
    }

    /// The channel of completion queues that C made without one. They are never armed.
    pub(crate) fn unread_channel(&self) -> Result<&CompletionChannel> {
        once(&self.unread_channel, || Ok(self.device.completion_channel()?))
    }
}

fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
