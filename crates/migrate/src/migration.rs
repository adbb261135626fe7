//! What a VMM sets.

use std::sync::Arc;
use std::time::Duration;

use pageferry_verbs::Device;
use pageferry_verbs::chunked::Channel;

use crate::{Cancel, Pinning, Progress};

/// How long a source may copy memory before it pauses the guest, and what it does then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    /// The guest stays.
    Cancel(Duration),
    /// The guest is paused when the round under way ends, however long the rest will take.
    SwitchOver(Duration),
}

/// The settings of one end of a migration. Change the fields that matter, then call
/// [`depart`](Self::depart) or [`accept`](Self::accept).
#[derive(Clone)]
pub struct Migration {
    pub(crate) device: Device,
    /// The source pauses the guest only when the measured rate says that its remaining memory
    /// takes no longer than this: 30 ms. The hooks and two round trips come on top.
    pub max_downtime: Duration,
    /// Without one, the source gives up 5 s after throttling has stopped helping.
    pub deadline: Option<Deadline>,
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
            deadline: None,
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
