//! Keeps QEMU's estimate of the downtime honest.
//!
//! At the end of each round QEMU divides the bytes that it has posted by the time that took, over
//! the last 100 ms or more. It pauses the guest if the rest would fit its downtime limit at that
//! rate. Zeros, compression and differences make that rate say little about the rest, and so does a
//! backlog. So the device holds the end of a round back until one of these is true:
//!
//! - more remains than QEMU's estimate allows, so that it will not pause the guest; or
//! - the backlog is gone, and whatever QEMU might send in the pause really fits the limit.
//!
//! QEMU's rate falls while it waits. To keep that wait short, its Writes slow down towards the end
//! of a pass. The link is busy with the backlog meanwhile.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pageferry_iwarp::envelope::PAGE;

use super::link_rate::LinkRate;
use super::sample::{Changes, Wanted};
use crate::soft::qemu_host::QemuGauges;

/// The least time over which QEMU measures its rate.
const WINDOW: Duration = Duration::from_millis(100);
/// After this long, QEMU has surely measured anew. It rounds its clock to milliseconds.
const WINDOW_AT_MOST: Duration = Duration::from_millis(103);
/// Rounds over a few pages come by the thousand, so those that end within this time count as one.
/// That bounds the memory and the time that `round_ends` takes.
const SAME_MOMENT: Duration = Duration::from_millis(1);
/// How far the last pages may exceed the limit. The promise is 1.5; the rest is for our own errors.
const TOLERANCE: f64 = 1.25;
/// Seconds. QEMU's own part of a pause is about this long, so no shorter limit can be promised, and
/// what QEMU thinks will fit may take as long.
const SHORTEST_PAUSE: f64 = 0.003;
/// Seconds. What the sample is too coarse to show may take this long, even under a shorter limit.
const UNSEEN_PAUSE: f64 = 0.010;
/// And this many times as long at the rate of a link that has never been the limit.
const HEADROOM: f64 = 4.0;
/// Bytes a second at which data that was never sent counts, on a link that has carried only zeros.
const CAUTIOUS_RATE: f64 = 12.5e6;
/// Seconds. A QEMU that does not tell its limit is paced for each of these.
const USUAL_LIMITS: [f64; 6] = [0.01, 0.03, 0.1, 0.3, 1.0, 2.0];
/// Bytes a second of dirty memory that digests and zstd can be counted on for.
const STAGES_RATE: f64 = 1e9;
/// How much of what has been sent again is remembered, to judge the next dirty pages by.
const REMEMBERED_BYTES: f64 = 4e6;

/// The moment at which QEMU was let go on after a round.
#[derive(Clone, Copy)]
struct RoundEnd {
    at: Instant,
    counted_bytes: u64,
    /// The most that QEMU may have measured then, in bytes a second.
    rate: f64,
    /// Whether QEMU may have no rate, or one that comes to no byte. Before 11.0 it then pauses the
    /// guest at the end of the pass, without looking at what is dirty.
    is_blind: bool,
}

/// Dirty bytes by the sample's count, and two standard deviations to either side.
struct Dirty {
    least: f64,
    likely: f64,
    most: f64,
}

/// Looks at the guest's memory.
pub(super) trait Scan: FnMut(Wanted) -> Option<Changes> {}
impl<F: FnMut(Wanted) -> Option<Changes>> Scan for F {}

pub(super) struct Pace {
    pub link: LinkRate,
    /// What QEMU counts as sent.
    pub counted_bytes: u64,
    /// What it has yet to post for the first time, and in this pass.
    unsent_bytes: u64,
    remaining_bytes: u64,
    /// What it has posted after the first pass.
    resent_bytes: u64,
    gauges: Option<QemuGauges>,
    /// Those at which the window that QEMU is measuring may have begun, oldest first.
    round_ends: VecDeque<RoundEnd>,
    /// Bytes that may be posted, as of that moment. It is negative after a long Write.
    allowance: (Instant, f64),
    /// The last scan with `resent_bytes` then, and what it found.
    scanned: Option<(Instant, Wanted, u64)>,
    changes: Option<Changes>,
    /// The link's data and wire bytes at the last round, once the first pass has arrived.
    traffic_before: Option<(u64, u64)>,
    /// Their increase over the latest rounds: what pages that were sent again have taken.
    resent_traffic: (f64, f64),
}

impl Pace {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            link: LinkRate::new(now),
            counted_bytes: 0,
            unsent_bytes: 0,
            remaining_bytes: 0,
            resent_bytes: 0,
            gauges: None,
            round_ends: [RoundEnd { at: now, counted_bytes: 0, rate: 0.0, is_blind: true }].into(),
            allowance: (now, f64::INFINITY),
            scanned: None,
            changes: None,
            traffic_before: None,
            resent_traffic: (1e5, 1e5),
        }
    }

    pub(super) fn set_guest_size(&mut self, bytes: u64) {
        (self.unsent_bytes, self.remaining_bytes) = (bytes, bytes);
    }

    pub(super) fn set_gauges(&mut self, gauges: Option<QemuGauges>) {
        self.remaining_bytes = gauges.map_or(self.unsent_bytes, |gauges| gauges.remaining_bytes);
        self.unsent_bytes = self.unsent_bytes.min(self.remaining_bytes);
        self.gauges = gauges;
    }

    /// Whether QEMU may go on past `bytes` of guest memory now. It does not count those that it has
    /// itself found to be zeros.
    pub(super) fn admit(
        &mut self,
        now: Instant,
        bytes: u64,
        is_counted: bool,
        scan: impl Scan,
    ) -> bool {
        if self.allowance.1 < 0.0 {
            self.rescan(now, WINDOW / 2, false, scan);
        }
        // At this rate the next window leaves about as much as QEMU would then think fits its limit.
        let longest_limit = self.limits().fold(0.0, f64::max);
        let approach = self.remaining_bytes as f64 / (longest_limit + 0.06);
        // The wait at the end is at most this many windows, and an idle guest gets none.
        let is_idle = self.link.is_measured()
            && self.limits().all(|limit| self.fits(limit, f64::INFINITY, 0));
        let least_rate = self.dirty_rate() * if is_idle { 32.0 } else { 2.0 };
        let (rate, (since, allowed)) = (approach.max(least_rate), self.allowance);
        let allowed = (allowed + rate * (now - since).as_secs_f64()).min(rate * 0.01);
        // Zeros that QEMU does not count only have to let a fast window run out.
        let is_free = !is_counted && self.fastest_window(now) <= least_rate;
        self.allowance = (now, allowed);
        if !is_free && allowed < 0.0 {
            return false;
        }
        self.allowance.1 -= if is_free { 0.0 } else { bytes as f64 };
        self.resent_bytes += bytes.saturating_sub(self.unsent_bytes);
        self.remaining_bytes = self.remaining_bytes.saturating_sub(bytes);
        self.unsent_bytes = self.unsent_bytes.saturating_sub(bytes);
        true
    }

    /// QEMU opens a round. If its thread ran late, it may have measured its rate only now.
    pub(super) fn begin_round(&mut self, now: Instant) {
        if let Some(&last) = self.round_ends.back().filter(|last| now - last.at >= SAME_MOMENT) {
            self.round_ends.push_back(RoundEnd {
                at: now,
                counted_bytes: self.counted_bytes,
                ..last
            });
        }
    }

    /// Whether QEMU may end its round now, with `backlog_bytes` not known to have arrived.
    pub(super) fn may_end_round(
        &mut self,
        now: Instant,
        backlog_bytes: u64,
        mut scan: impl Scan,
    ) -> bool {
        let resent = backlog_bytes.min(self.resent_bytes);
        // QEMU may refill its pass before that is empty, so `remaining_bytes` need never be 0.
        if self.unsent_bytes == 0 && resent == backlog_bytes {
            self.traffic_before.get_or_insert(self.link.traffic());
        }
        let backlog_seconds = (backlog_bytes - resent) as f64 / self.link.bytes_per_second()
            + resent as f64 / self.dirty_rate();
        if backlog_seconds > WINDOW.as_secs_f64() && self.would_carry_over(now) {
            return false;
        }
        let is_drained = backlog_seconds <= self.link.latest.round_trip.as_secs_f64();
        self.limits().all(|limit| {
            let threshold = self.threshold_bytes(now, limit);
            self.remaining_bytes as f64 > threshold
                || is_drained && self.is_safe_to_pause(now, limit, threshold, &mut scan)
        })
    }

    /// On huge pages a round is 128 MiB or more, so the next may be the last. While the link is
    /// busy anyway, QEMU's window is left to run out, or it would average that round with this.
    fn would_carry_over(&self, now: Instant) -> bool {
        let Some(last) = self.round_ends.back() else { return false };
        let round_bytes = self.counted_bytes - last.counted_bytes;
        now - last.at < WINDOW_AT_MOST
            && (1..round_bytes / 4 * 5).contains(&self.unsent_bytes)
            && !self.link.has_headroom()
    }

    /// QEMU may pause the guest under `limit` if no more than this is left.
    fn threshold_bytes(&self, now: Instant, limit: f64) -> f64 {
        let recent = self.round_ends.iter().filter(|end| now - end.at < WINDOW_AT_MOST);
        if self.remaining_bytes == 0 && recent.clone().any(|end| end.is_blind) {
            return f64::INFINITY;
        }
        let measured = || recent.fold(self.fastest_window(now), |rate, end| rate.max(end.rate));
        self.given_rate().unwrap_or_else(measured) * limit
    }

    /// The operator's rate, which QEMU then uses in place of its own.
    fn given_rate(&self) -> Option<f64> {
        self.gauges.map(|gauges| gauges.switchover_rate as f64).filter(|&rate| rate > 0.0)
    }

    /// Whether QEMU, with no backlog left, will either go on or pause within `limit`.
    fn is_safe_to_pause(
        &mut self,
        now: Instant,
        limit: f64,
        threshold: f64,
        scan: impl Scan,
    ) -> bool {
        // An operator who gives QEMU the rate has taken the estimate over.
        if self.given_rate().is_some() {
            return true;
        }
        let rate = self.link.bytes_per_second();
        let tolerated = (limit * TOLERANCE).max(SHORTEST_PAUSE);
        let is_unmeasured = !self.link.is_measured() && self.unsent_bytes > 0;
        if threshold / rate <= tolerated && !is_unmeasured {
            return true;
        }
        // Where the link's rate is a guess, data that the sample can see gets no benefit of the doubt.
        let is_guess = is_unmeasured || self.link.has_headroom() && self.unsent_bytes > 0;
        // Pages that the last scan found dirty may have been sent since.
        let stride_bytes = self.changes.unwrap_or_default().stride_bytes;
        self.scanned.take_if(|(.., resent)| self.resent_bytes > *resent + stride_bytes);
        self.rescan(now, WINDOW / 10, is_guess, scan);
        let sure_rate = if is_unmeasured { CAUTIOUS_RATE } else { rate };
        if is_guess && self.unsent_data_bytes() / sure_rate > tolerated {
            return false;
        }
        threshold / rate <= tolerated
            || self.dirty_bytes().least > threshold
            || self.fits(limit, threshold, self.remaining_bytes)
    }

    /// QEMU goes on, and may measure its rate.
    pub(super) fn end_round(&mut self, now: Instant) {
        self.note_resent_traffic();
        let shortest_limit = self.limits().fold(f64::INFINITY, f64::min);
        let is_blind = self.round_ends.iter().any(|start| {
            let (bytes, time) = ((self.counted_bytes - start.counted_bytes) as f64, now - start.at);
            time >= WINDOW && bytes * shortest_limit < time.as_secs_f64()
        });
        let (rate, counted_bytes) = (self.fastest_window(now), self.counted_bytes);
        let (remaining, link, resend, dirty) = (
            self.remaining_bytes,
            self.link.bytes_per_second(),
            self.dirty_rate(),
            self.dirty_bytes().likely,
        );
        tracing::trace!(
            "a round ends: {remaining} bytes remain and {dirty:.0} are dirty; bytes a second: QEMU {rate:.0}, link {link:.0}, resending {resend:.0}"
        );
        // If its window did not end here, it began less than a window ago.
        self.round_ends.retain(|start| now - start.at < WINDOW_AT_MOST);
        match self.round_ends.back_mut() {
            Some(last) if now - last.at < SAME_MOMENT => {
                (last.rate, last.is_blind) = (last.rate.max(rate), last.is_blind || is_blind);
            }
            _ => self.round_ends.push_back(RoundEnd { at: now, counted_bytes, rate, is_blind }),
        }
    }

    /// The most that QEMU can measure for a window that ends now, in bytes a second.
    fn fastest_window(&self, now: Instant) -> f64 {
        let rates = self.round_ends.iter().map(|start| {
            (self.counted_bytes - start.counted_bytes) as f64
                / (now - start.at).max(WINDOW).as_secs_f64()
        });
        rates.fold(0.0, f64::max)
    }

    /// The downtime limits that may be in force, in seconds.
    fn limits(&self) -> impl Iterator<Item = f64> + use<> {
        let known = self.gauges.map(|gauges| gauges.downtime_limit.as_secs_f64());
        known.into_iter().chain(USUAL_LIMITS.into_iter().filter(move |_| known.is_none()))
    }

    /// Scans, unless the last scan is young enough and counted `unsent` pages if those are wanted.
    fn rescan(&mut self, now: Instant, max_age: Duration, unsent: bool, mut scan: impl Scan) {
        if self.scanned.is_some_and(|(at, last, _)| now - at < max_age && (last.unsent || !unsent))
        {
            return;
        }
        // Without differences, a page that is dirty and unchanged costs as much as any, and is not seen.
        // That matters where the link is so slow that all is compressed.
        let link = self.link.latest;
        let wanted = Wanted { compressed: link.compresses, unsent };
        self.changes = (link.sends_differences || !link.compresses).then(|| scan(wanted)).flatten();
        self.scanned = Some((now, wanted, self.resent_bytes));
    }

    fn dirty_bytes(&self) -> Dirty {
        let Some(changes) = self.changes else {
            return Dirty { least: 0.0, likely: f64::INFINITY, most: f64::INFINITY };
        };
        let (pages, stride) = (f64::from(changes.pages), changes.stride_bytes as f64);
        let (likely, margin) = (pages * stride, 2.0 * pages.sqrt() * stride);
        Dirty { least: likely - margin, likely, most: likely + margin + 4.0 * stride }
    }

    /// What has yet to be posted for the first time, without its zeros.
    fn unsent_data_bytes(&self) -> f64 {
        let changes = self.changes.unwrap_or_default();
        (u64::from(changes.unsent_pages) * changes.stride_bytes).min(self.unsent_bytes) as f64
    }

    /// What a dirty byte takes on the wire. The pages that were last sent again count as much as
    /// three sampled ones, so a guest that changes its ways is judged by the sample.
    fn current_wire_share(&self) -> f64 {
        let changes = self.changes.unwrap_or_default();
        let (data_bytes, wire_bytes) = self.resent_traffic;
        let pages_on_wire = changes.wire_bytes as f64 / PAGE as f64 + 3.0 * wire_bytes / data_bytes;
        pages_on_wire / (f64::from(changes.pages) + 3.0)
    }

    fn note_resent_traffic(&mut self) {
        let Some(before) = &mut self.traffic_before else { return };
        let (now, before) = (self.link.traffic(), std::mem::replace(before, self.link.traffic()));
        let data_bytes = self.resent_traffic.0 + now.0.saturating_sub(before.0) as f64;
        let wire_bytes = self.resent_traffic.1 + (now.1 - before.1) as f64;
        let kept = (REMEMBERED_BYTES / data_bytes).min(1.0);
        self.resent_traffic = (data_bytes * kept, wire_bytes * kept);
    }

    /// Bytes a second at which pages can be sent again.
    fn dirty_rate(&self) -> f64 {
        let link = self.link.bytes_per_second();
        match self.link.latest.sends_differences {
            true => (link / self.current_wire_share()).min(STAGES_RATE).max(link),
            false => link,
        }
    }

    /// Whether `limit` allows a pause in which QEMU sends `remaining_bytes` of this pass and what is
    /// dirty, but no more than `threshold` in all.
    fn fits(&self, limit: f64, threshold: f64, remaining_bytes: u64) -> bool {
        let unsent = self.unsent_bytes.min(remaining_bytes) as f64;
        let seconds = |dirty: f64| {
            let resent = dirty.max(remaining_bytes as f64 - unsent).min(threshold - unsent);
            unsent / self.link.bytes_per_second() + resent / self.dirty_rate()
        };
        let (Dirty { likely, most, .. }, tolerated) = (self.dirty_bytes(), limit * TOLERANCE);
        let headroom = if self.link.has_headroom() { HEADROOM } else { 1.0 };
        seconds(likely) - seconds(0.0) <= tolerated
            && seconds(most) <= tolerated.max(UNSEEN_PAUSE) * headroom
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_that_qemu_may_not_have_closed_still_counts() {
        let began = Instant::now();
        let (mut pace, at) = (Pace::new(began), |ms| began + Duration::from_millis(ms));
        pace.counted_bytes = 1_000_000_000;
        pace.end_round(at(101));
        pace.counted_bytes *= 2;
        assert_eq!(pace.fastest_window(at(125)), 16e9);
    }

    #[test]
    fn a_flood_of_rounds_takes_little_memory() {
        let began = Instant::now();
        let mut pace = Pace::new(began);
        (0..20_000).for_each(|round| pace.end_round(began + Duration::from_micros(10 * round)));
        assert!(pace.round_ends.len() < 200);
    }

    #[test]
    fn what_a_guest_did_long_ago_is_forgotten() {
        let mut pace = Pace::new(Instant::now());
        pace.traffic_before = Some((0, 0));
        for (data_bytes, wire_bytes) in [(4_000_000_000, 40_000_000), (40_000_000, 40_000_000)] {
            pace.link.latest.traffic.payload_bytes += data_bytes;
            pace.link.latest.traffic.wire_bytes += wire_bytes;
            pace.note_resent_traffic();
        }
        assert!(pace.current_wire_share() > 0.9);
    }
}
