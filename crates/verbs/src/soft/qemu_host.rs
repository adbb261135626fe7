//! What only the QEMU around the device can tell.

use std::fmt::Debug;
use std::time::Duration;

use pageferry_memory::{HostRange, Memory};

/// The figures by which QEMU decides when to pause its guest.
#[derive(Clone, Copy, Debug)]
pub struct QemuGauges {
    /// Its `downtime-limit`.
    pub downtime_limit: Duration,
    /// What it still has to send in this pass over the guest's memory.
    pub remaining_bytes: u64,
    /// Its `avail-switchover-bandwidth` in bytes a second, or 0 if it measures the rate itself.
    pub switchover_rate: u64,
}

/// The device's way into the QEMU process that it runs in. The calls come under the queue pair's
/// lock, so they must not post or block.
pub trait QemuHost: Debug + Sync {
    /// A connection has begun with QEMU's handshake.
    fn recognised(&self);

    /// Called ten times a second while a guest is being sent.
    fn progressed(&self);

    /// `None` if this build of QEMU does not tell. Called only while its migration thread posts.
    fn gauges(&self) -> Option<QemuGauges>;

    /// The block of guest RAM at `range`, of which QEMU has registered at least a part.
    fn guest_memory(&self, range: HostRange) -> Option<Memory>;
}
