//! What the whole process shares. It is made at the first call, and again in a forked child.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use pageferry_abi::boundary::complain;
use pageferry_verbs::memory::{HostRange, Memory, PerProcess};
use pageferry_verbs::{CompletionChannel, Device, Policy, QemuGauges, QemuHost, Security};
use parking_lot::Mutex;

use crate::boundary::{INVALID, Result};
use crate::descriptors::Budget;
use crate::status::Status;
use crate::verbs::{Context, Pd, Qp};
use crate::{qemu, settings};

pub(crate) struct Process {
    pub(crate) device: Device,
    pub(crate) policy: Policy,
    pub(crate) status: Status,
    pub(crate) descriptors: Budget,
    /// It has neither a key nor leave to send clear text.
    pub(crate) stays_on_loopback: bool,
    /// By number, for connections that bring their own queue pair.
    pub(crate) queue_pairs: Mutex<HashMap<u32, Weak<Qp>>>,
    /// Whether the connection manager has been given an IPv6 address.
    pub(crate) uses_ipv6: AtomicBool,
    cm_context: OnceLock<Arc<Context>>,
    cm_domain: OnceLock<Arc<Pd>>,
    unread_channel: OnceLock<CompletionChannel>,
}

impl Process {
    pub(crate) fn current() -> Result<&'static Self> {
        static CURRENT: PerProcess<Process> = PerProcess::new();
        CURRENT.get_or_try_init(Self::new).map_err(|problem| {
            complain(problem);
            INVALID
        })
    }

    fn new() -> Result<Self, String> {
        settings::start_logging()?;
        let config = settings::soft_config(&Qemu)?;
        let device = Device::soft(config.clone());
        Ok(Self {
            status: Status::new(device.clone(), &config.security),
            stays_on_loopback: matches!(config.security, Security::LoopbackOnly),
            descriptors: Budget::claim(config, device.attributes().max_queue_pairs),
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

/// The process, as the device sees it when it is a QEMU.
#[derive(Debug)]
struct Qemu;

impl QemuHost for Qemu {
    fn recognised(&self) {
        if let Ok(process) = Process::current() {
            process.status.qemu_connected();
        }
    }

    fn progressed(&self) {
        if let Ok(process) = Process::current() {
            process.status.refresh();
        }
    }

    fn gauges(&self) -> Option<QemuGauges> {
        qemu::gauges()
    }

    fn guest_memory(&self, range: HostRange) -> Option<Memory> {
        // SAFETY: the range is a block of guest RAM, to which Rust has no reference. QEMU keeps its
        // blocks mapped until it has disconnected, and then the device drops this.
        unsafe { Memory::foreign(range, Box::new(())) }.ok()
    }
}

fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
