//! How many bytes may be on their way to the other relay's program, with no I/O and no clock.
//!
//! QEMU counts as sent all that its socket has taken, so whatever waits on the way is downtime
//! beyond its limit. The window is therefore what the way delivers in a round trip and a little more.

use std::time::{Duration, Instant};

use crate::wire::PIECE_LEN;

/// How long bytes may queue. It has to cover a thread that is woken late.
const SLACK: Duration = Duration::from_millis(4);
/// Half of it is one Write, and shorter ones compress badly.
const MIN_WINDOW: usize = 64 << 10;
/// The most Writes that a window is cut into. Rounding may double it, and the wire allows that many.
const MOST_WRITES: usize = 12;
/// How long the rate is observed for each change of the window.
const PERIOD: Duration = Duration::from_millis(20);
/// How often the round trip is measured while the window is what holds the stream back.
const TIMING_INTERVAL: Duration = Duration::from_millis(500);
/// The Write that measures it.
const TIMED_LEN: usize = 4 << 10;
/// The soft device compresses only once it has seen a full link, which takes several of its batches.
/// So this much may be sent with the whole window.
const UNPACED_LEN: u64 = 3 << 20;

/// Measuring the round trip takes an empty way, or our own queue would count as distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Flowing,
    Draining,
    Timing { since: Instant },
}

#[derive(Debug)]
pub(crate) struct Pace {
    window: usize,
    max_window: usize,
    /// The length of a Write while the stream flows.
    full_len: usize,
    phase: Phase,
    /// Whether the peer is to free the last Write at once. Only then is it safe to wait for it.
    is_urgent: bool,
    /// The last two. The shorter counts, as a late thread can spoil one.
    round_trips: [Duration; 2],
    /// All streams of a relay count intervals from here, so that they empty the way together.
    origin: Instant,
    timed_at: Instant,
    /// When the period began, and what had been freed by then.
    period: (Instant, u64),
    /// Whether the stream has waited for the window in this period.
    was_held: bool,
}

impl Pace {
    pub(crate) fn new(max_window: usize, origin: Instant) -> Self {
        Self {
            window: max_window,
            max_window,
            full_len: PIECE_LEN,
            phase: Phase::Draining,
            is_urgent: false,
            round_trips: [Duration::MAX; 2],
            origin,
            timed_at: origin,
            period: (origin, 0),
            was_held: false,
        }
    }

    /// The most that a Write behind `unfreed` bytes may carry, which divides [`PIECE_LEN`]. `None`
    /// if it has to wait.
    pub(crate) fn write_len(&self, unfreed: usize) -> Option<usize> {
        let (len, window) = match self.phase {
            Phase::Flowing => (self.full_len, self.window),
            _ => (TIMED_LEN, TIMED_LEN),
        };
        (unfreed + len <= window || !self.is_urgent).then_some(len)
    }

    pub(crate) fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// A Write of `len` bytes is posted behind `unfreed` bytes.
    pub(crate) fn handle_write(&mut self, now: Instant, unfreed: usize, len: usize) {
        if self.phase == Phase::Draining && unfreed == 0 {
            self.phase = Phase::Timing { since: now };
        }
        self.is_urgent = self.phase != Phase::Flowing || unfreed + len > self.window / 2;
    }

    /// The peer has freed all up to `position`. Until now, `unfreed` bytes were out.
    pub(crate) fn handle_freed(&mut self, now: Instant, position: u64, unfreed: usize) {
        if let Phase::Timing { since } = self.phase {
            self.round_trips = [self.round_trips[1], now - since];
            (self.phase, self.timed_at, self.period) = (Phase::Flowing, now, (now, position));
        }
        self.was_held |= self.write_len(unfreed).is_none();
        let round_trip = self.round_trips[0].min(self.round_trips[1]);
        let (began, freed_before) = self.period;
        let is_starting = position + (self.max_window as u64) < UNPACED_LEN;
        if self.phase != Phase::Flowing || is_starting || now - began < PERIOD.max(2 * round_trip) {
            return;
        }
        self.period = (now, position);
        let rate = (position - freed_before) as f64 / (now - began).as_secs_f64();
        // More than a round trip, or the window could not grow on a long link.
        let horizon = round_trip * 3 / 2 + SLACK;
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
        let needed = (rate * horizon.as_secs_f64()) as usize;
        self.window = needed.max(self.window * 3 / 4).clamp(MIN_WINDOW, self.max_window);
        // Two Writes fit the slack, so that waiting for room for a whole one leaves the link busy.
        let writes = usize::try_from(2 * horizon.as_micros() / SLACK.as_micros());
        let len = self.window / writes.unwrap_or(usize::MAX).min(MOST_WRITES);
        self.full_len = (1 << len.ilog2()).clamp(MIN_WINDOW / 2, PIECE_LEN);
        tracing::trace!(rate, ?round_trip, self.window, self.was_held, "a stream's period");

        // The queue of other traffic lengthens the round trip. A window that ignored it would starve.
        let interval = |at: Instant| (at - self.origin).as_millis() / TIMING_INTERVAL.as_millis();
        let is_due =
            interval(now) > interval(self.timed_at) && now - self.timed_at > 50 * round_trip;
        if std::mem::take(&mut self.was_held) && is_due {
            self.phase = Phase::Draining;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Floods a link of `rate` bytes a second, whose round trip becomes `later_ms` after a second.
    /// Returns the share of the link that was used from 3 s to 5 s, and how long the link
    /// would have taken for the most that was out then.
    fn flood(rate: f64, [first_ms, later_ms]: [u64; 2]) -> (f64, Duration) {
        let origin = Instant::now();
        let (mut pace, mut now, mut link_free_at) = (Pace::new(4 << 20, origin), origin, origin);
        let (mut out, mut unfreed, mut freed) = (VecDeque::new(), 0, 0);
        let (mut counted, mut longest) = (0, 0.0_f64);
        while (now - origin).as_secs() < 5 {
            let delay_ms = if (now - origin).as_secs() < 1 { first_ms } else { later_ms };
            while let Some(len) = pace.write_len(unfreed) {
                pace.handle_write(now, unfreed, len);
                unfreed += len;
                link_free_at = link_free_at.max(now) + Duration::from_secs_f64(len as f64 / rate);
                out.push_back((link_free_at + Duration::from_millis(delay_ms), len));
            }
            let (freed_at, len) = out.pop_front().unwrap();
            (now, freed) = (now.max(freed_at), freed + len as u64);
            pace.handle_freed(now, freed, unfreed);
            if (now - origin).as_secs() >= 3 {
                (counted, longest) = (counted + len, longest.max(unfreed as f64 / rate));
            }
            unfreed -= len;
        }
        (counted as f64 / 2.0 / rate, Duration::from_secs_f64(longest))
    }

    #[test]
    fn the_link_stays_full_and_its_queue_short() {
        for rate in [12e6, 62e6, 125e6] {
            for delays @ [_, delay_ms] in [[0, 0], [20, 20], [20, 1], [0, 10]] {
                let (share, longest) = flood(rate, delays);
                let most = Duration::from_millis(delay_ms * 3 / 2 + 7);
                assert!(share > 0.85 && longest < most, "{rate} {delays:?}: {share} {longest:?}");
            }
        }
    }
}
