//! What a VMM provides, sets and gets back.

use std::sync::Arc;
use std::time::Duration;

use pageferry_verbs::chunked::{Channel, Counters};
use pageferry_verbs::{Device, Traffic};

use crate::{Cancel, HookResult, Pinning, Ram};

/// The VMM's part in a migration. The hooks run on the thread that sends or receives, and each
/// must return within the other host's [`stall_timeout`](Migration::stall_timeout).
pub trait Vm {
    /// At the source: stops the processors and the devices. After it, only [`save`](Self::save)
    /// may write to the guest's memory.
    fn pause(&mut self) -> HookResult;

    /// At the source: the state of the paused processors and devices, in less than 64 MiB.
    fn save(&mut self) -> HookResult<Vec<u8>>;

    /// At the destination: takes on `state`, without running. All memory is in place.
    fn load(&mut self, state: &[u8]) -> HookResult;

    /// Runs the guest: at the destination when it has moved, at the source when it stays after a
    /// call of [`pause`](Self::pause), even a failed one.
    ///
    /// Fail only if the guest has not run at all, since the source then takes it back.
    fn resume(&mut self) -> HookResult;

    /// At the source: keeps the processors idle for `percent` of the time, up to 99; 0 ends that.
    /// Without it, a guest that writes faster than the link carries cannot move.
    fn throttle(&mut self, percent: u8) {
        let _ = percent;
    }

    /// The guest's memory as it is now, from a VMM that can plug memory in or out. It is asked
    /// while the guest is paused, and the guest stays unless this is what was moved.
    fn current_ram(&self) -> Option<Ram> {
        None
    }
}

/// The settings of one end of a migration. Change the fields that matter, then call
/// [`send`](Self::send), [`receive`](Self::receive) or [`accept`](Self::accept).
#[derive(Clone)]
pub struct Migration {
    pub(crate) device: Device,
    /// The source pauses the guest only when the measured rate says that its remaining memory
    /// takes no longer than this: 30 ms. The hooks and two round trips come on top.
    pub max_downtime: Duration,
    /// How long the other host may be silent: 10 s.
    pub stall_timeout: Duration,
    /// When memory is registered, and how much at once.
    pub pinning: Pinning,
    /// Stops the migration, unless the handover has passed the point of no return.
    pub cancel: Cancel,
    /// For the destination's [`Incoming::description`](crate::Incoming::description): what it
    /// needs to build the machine, say.
    pub description: Vec<u8>,
    /// Called at the source as memory moves, but never while the guest is paused.
    pub on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl Migration {
    /// The default settings, on `device`.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            max_downtime: Duration::from_millis(30),
            stall_timeout: Duration::from_secs(10),
            pinning: Pinning::default(),
            cancel: Cancel::default(),
            description: Vec::new(),
            on_progress: None,
        }
    }

    pub(crate) fn configure(&self, mut channel: Channel) -> Channel {
        (channel.patience, channel.cancel) = (self.stall_timeout, self.cancel.clone());
        channel
    }
}

/// How far a migration has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The round, from 1. The first has all memory, the later ones what was dirtied.
    pub round: u32,
    /// The bytes in this round.
    pub round_bytes: u64,
    /// Those of them that are on their way or have arrived.
    pub sent_bytes: u64,
    /// The share of its time that the guest is made to idle.
    pub throttle_percent: u8,
}

/// The source's account of a guest that has moved.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// From connecting until the destination said that the guest runs.
    pub total: Duration,
    /// From calling `pause` until the destination said that the guest runs.
    pub blackout: Duration,
    /// Rounds while the guest ran.
    pub rounds: u32,
    /// Memory sent while the guest was paused.
    pub blackout_bytes: u64,
    /// The strongest throttle.
    pub throttle_percent: u8,
    /// How the memory travelled, and what was registered for it.
    pub transfer: Counters,
    /// What crossed the wire, where the device counts.
    pub traffic: Traffic,
}

/// The destination's account of a guest that has moved.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arrival {
    /// From accepting the source until the guest ran.
    pub total: Duration,
}
