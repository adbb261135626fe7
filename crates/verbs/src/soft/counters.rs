//! A counter for each decision of a connection, and for its traffic.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use strum::{Display, EnumCount, EnumIter, IntoEnumIterator};

use crate::Traffic;

/// `docs/architecture.md` says what each one counts.
#[derive(Clone, Copy, PartialEq, PartialOrd, Display, EnumCount, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Counter {
    // Sent. Only these five are added up for the device.
    PayloadBytes,
    WireBytes,
    ZeroBytes,
    CompressionSavedBytes,
    UnchangedBytes,
    // Received.
    PayloadBytesIn,
    WireBytesIn,
    ZeroBytesIn,
    CompressionSavedBytesIn,
    UnchangedBytesIn,
    // How jobs reached their writers.
    JobsCopied,
    JobsBorrowed,
    JobsHeld,
    DirectSends,
    WriterWakeups,
    AssistedPeriods,
    // What was waited for.
    CreditWaits,
    ReceiveWaits,
    OrderWaits,
    SocketWaits,
    // What the stages did.
    BatchesPlain,
    BatchesCompressed,
    BatchesIncompressible,
    Queries,
    // What limited the lanes, summed over all of them.
    LinkMicros,
    ProcessorMicros,
    ProgramMicros,
    PlacingMicros,
    // What was done for QEMU.
    QuestionsAnswered,
    MessagesPipelined,
    WritesPaced,
    RoundsHeld,
}

/// On a cache line of its own, as the program's thread and each lane count different things.
#[derive(Default)]
#[repr(align(64))]
struct Value(AtomicU64);

#[derive(Default)]
pub(super) struct Counters {
    values: [Value; Counter::COUNT],
    device: Option<Arc<Counters>>,
}

impl Counters {
    /// A connection's, which feed those of its `device`.
    pub(super) fn within(device: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { device: Some(device.clone()), ..Self::default() })
    }

    pub(super) fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub(super) fn add(&self, counter: Counter, amount: usize) {
        if amount > 0 {
            self.values[counter as usize].0.fetch_add(amount as u64, Relaxed);
            if let Some(device) = self.device.as_ref().filter(|_| counter < Counter::PayloadBytesIn)
            {
                device.add(counter, amount);
            }
        }
    }

    pub(super) fn add_time(&self, counter: Counter, time: std::time::Duration) {
        self.add(counter, time.as_micros().try_into().unwrap_or(0));
    }

    pub(super) fn get(&self, counter: Counter) -> u64 {
        self.values[counter as usize].0.load(Relaxed)
    }

    pub(super) fn sent(&self) -> Traffic {
        self.traffic_from(Counter::PayloadBytes)
    }

    pub(super) fn received(&self) -> Traffic {
        self.traffic_from(Counter::PayloadBytesIn)
    }

    fn traffic_from(&self, first: Counter) -> Traffic {
        let [payload_bytes, wire_bytes, zero_bytes, compression_saved_bytes, unchanged_bytes] =
            std::array::from_fn(|index| self.values[first as usize + index].0.load(Relaxed));
        Traffic { payload_bytes, wire_bytes, zero_bytes, compression_saved_bytes, unchanged_bytes }
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counted = Counter::iter().filter(|&counter| self.get(counter) > 0);
        counted.try_for_each(|counter| write!(out, " {counter}={}", self.get(counter)))
    }
}
