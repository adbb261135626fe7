//! How many bytes a second the link is known to carry.

use std::time::{Duration, Instant};

use crate::Traffic;

/// Each estimate is the average over up to this long.
const SPAN: Duration = Duration::from_millis(200);
/// What a token bucket may let pass at any speed.
const BURST_BYTES: u64 = 2 << 20;
/// Bytes a second that a link is taken to carry for as long as it has kept up with everything.
const UNTRIED_RATE: f64 = 125e6;

/// The state of a link's sockets and stages at one moment.
#[derive(Clone, Copy, Default)]
pub(in crate::soft) struct LinkReading {
    pub traffic: Traffic,
    /// What the peer's TCP has acknowledged on all streams.
    pub acked_bytes: u64,
    /// Whether bytes are waiting to leave.
    pub is_full: bool,
    /// Whether the first stream has bytes out that are not acknowledged.
    pub is_unacknowledged: bool,
    pub round_trip: Duration,
    pub is_nearby: bool,
    /// These two hold for every lane.
    pub sends_differences: bool,
    pub compresses: bool,
}

pub(super) struct LinkRate {
    pub latest: LinkReading,
    /// The last full span's, or any higher one since.
    rate: f64,
    /// Whether it has been full at two readings in a row; and for a whole span.
    has_fallen_behind: bool,
    was_ever_full: bool,
    span_start: (Instant, u64),
    readings: u32,
    full_readings: u32,
}

impl LinkRate {
    pub(super) fn new(now: Instant) -> Self {
        let (latest, span_start) = (LinkReading::default(), (now, 0));
        Self {
            latest,
            rate: 0.0,
            has_fallen_behind: false,
            was_ever_full: false,
            span_start,
            readings: 0,
            full_readings: 0,
        }
    }

    pub(super) fn update(&mut self, now: Instant, reading: LinkReading) {
        let (since, acked_before) = self.span_start;
        let carried = reading.acked_bytes.saturating_sub(acked_before);
        self.has_fallen_behind |= self.latest.is_full && reading.is_full;
        self.latest = reading;
        self.readings += 1;
        self.full_readings += u32::from(reading.is_full);
        let seconds = (now - since).as_secs_f64();
        let beyond_burst = carried.saturating_sub(BURST_BYTES) as f64 / seconds.max(0.001);
        self.rate =
            self.rate.max(beyond_burst).max(carried as f64 / seconds.max(SPAN.as_secs_f64()));
        if now - since >= SPAN {
            // A link that was not full may be faster than it seemed, but not slower.
            if self.full_readings > self.readings * 3 / 4 && carried > 0 {
                (self.rate, self.was_ever_full) = (carried as f64 / seconds, true);
            }
            (self.span_start, self.readings, self.full_readings) =
                ((now, reading.acked_bytes), 0, 0);
        }
    }

    /// The bytes that were given, without their zeros, and those that were sent.
    pub(super) fn traffic(&self) -> (u64, u64) {
        let Traffic { payload_bytes, zero_bytes, wire_bytes, .. } = self.latest.traffic;
        (payload_bytes.saturating_sub(zero_bytes), wire_bytes)
    }

    pub(super) fn measured_rate(&self) -> f64 {
        self.rate
    }

    /// Whether it is fast and has never been the limit, so that its rate is only that of its load.
    pub(super) fn has_headroom(&self) -> bool {
        self.rate > UNTRIED_RATE && !self.was_ever_full
    }

    pub(super) fn is_measured(&self) -> bool {
        self.has_fallen_behind || self.was_ever_full || self.measured_rate() > UNTRIED_RATE
    }

    pub(super) fn bytes_per_second(&self) -> f64 {
        if self.is_measured() { self.measured_rate() } else { UNTRIED_RATE }
    }
}
