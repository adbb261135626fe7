//! How far the copy has come, and whom to tell.

use std::time::Duration;

use pageferry_units::human;
use serde::Serialize;

use super::look::MigrationInfo;

/// Under a bandwidth limit QEMU sends in bursts, one every 100 ms.
const RATE_WINDOW: Duration = Duration::from_millis(300);

/// Hears of a migration while it is under way.
pub trait Watcher {
    /// The copy has come this far.
    fn sampled(&self, sample: &Sample);
    /// A QEMU has been slow to answer. `what` continues the words "waiting for".
    fn waiting_for(&self, what: &str);
}

/// The state of the copy at one moment.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Sample {
    /// Time since the start.
    #[serde(rename = "elapsed_ms", serialize_with = "human::as_milliseconds")]
    pub elapsed: Duration,
    /// How often QEMU has collected dirty pages.
    pub pass: u64,
    /// Guest memory, firmware included.
    pub ram_bytes: u64,
    /// What is left of this pass.
    pub remaining_bytes: u64,
    /// What QEMU has sent, by its own count.
    pub transferred_bytes: u64,
    /// What the soft device has put on the wire for it, if the source is on this host.
    pub wire_bytes: Option<u64>,
    /// The growth of `transferred_bytes` over the last 300 ms or more.
    pub bytes_per_second: f64,
    /// How fast the guest dirties memory; 0 until QEMU has measured it.
    pub dirty_bytes_per_second: u64,
    /// How much the guest is slowed down.
    pub throttle_percent: u64,
}

impl Sample {
    /// The sample that follows `earlier` ones.
    pub(super) fn after(
        earlier: &[Self],
        elapsed: Duration,
        info: &MigrationInfo,
        wire_bytes: Option<u64>,
    ) -> Self {
        let before = earlier.iter().rfind(|sample| sample.elapsed + RATE_WINDOW <= elapsed);
        let (ram, before) = (&info.ram, before.cloned().unwrap_or_default());
        let sent = ram.transferred.saturating_sub(before.transferred_bytes);
        Self {
            elapsed,
            pass: ram.dirty_sync_count,
            ram_bytes: ram.total,
            remaining_bytes: ram.remaining,
            transferred_bytes: ram.transferred,
            wire_bytes,
            bytes_per_second: (sent as f64 / (elapsed - before.elapsed).as_secs_f64()).round(),
            dirty_bytes_per_second: ram.dirty_pages_rate.saturating_mul(ram.page_size),
            throttle_percent: info.cpu_throttle_percentage,
        }
    }

    pub(super) fn wire_bytes_since(&self, earlier: &Self) -> Option<u64> {
        self.wire_bytes?.checked_sub(earlier.wire_bytes?)
    }
}
