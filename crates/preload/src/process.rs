//! What the whole process shares. It is made at the first call, and again in a forked child.

use std::sync::atomic::AtomicBool;

use pageferry_abi::boundary::complain;
use pageferry_verbs::memory::{HostRange, Memory, PerProcess};
use pageferry_verbs::{CompletionChannel, Device, Policy, QemuGauges, QemuHost, Security};

use crate::boundary::{INVALID, Result};
use crate::descriptors::Budget;
use crate::status::Status;
use crate::{qemu, settings};

pub(crate) struct Process {
    pub(crate) device: Device,
    pub(crate) policy: Policy,
    pub(crate) status: Status,
    pub(crate) descriptors: Budget,
    /// It has neither a key nor leave to send clear text.
    pub(crate) stays_on_loopback: bool,
    /// Whether the connection manager has been given an IPv6 address.
    pub(crate) uses_ipv6: AtomicBool,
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
            uses_ipv6: AtomicBool::new(false),
        })
    }

    /// The channel of completion queues that C made without one. They are never armed.
    pub(crate) fn unread_channel(&self) -> Result<&CompletionChannel> {
        static UNREAD: PerProcess<CompletionChannel> = PerProcess::new();
        Ok(UNREAD.get_or_try_init(|| self.device.completion_channel())?)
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
