//! When to end a copy: its rest is small enough, or it has stalled, cannot converge, or has taken too long.

use std::ops::RangeInclusive;
use std::time::Duration;

use pageferry_units::human;
use pageferry_units::input::{self, UsageError};

use super::sample::Sample;

/// What QEMU accepts as `downtime-limit`.
const DOWNTIME: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(2000);
/// Passes over memory that a guest is given once it cannot be slowed down any further.
const PASSES_OF_GRACE: u64 = 10;
/// QEMU counts its second pass just before it first considers pausing the guest.
const FIRST_CHANCE: u64 = 2;
const DOUBLINGS: u64 = 4;
/// The device's heartbeats send less than this during a stall, and the slowest link more.
const LEAST_PROGRESS_BYTES: u64 = 64 << 10;
/// Without pin-all, QEMU counts almost nothing as sent during a run of zeros. If that rate times its limit rounds to
/// no byte at the end of a pass, it pauses the guest without looking how much has been dirtied.
pub(super) const SAFE_WITHOUT_PIN_ALL: Duration = Duration::from_millis(20);

/// Parses a time that QEMU takes as its `downtime-limit`.
pub fn downtime(text: &str) -> Result<Duration, UsageError> {
    let span = Some(input::duration(text)?).filter(|span| DOWNTIME.contains(span));
    span.ok_or_else(|| UsageError("QEMU accepts a downtime from 1ms to 2000s".into()))
}

/// QEMU's `downtime-limit` during `pass`. QEMU pauses the guest as soon as the rest fits, even if one more short pass
/// would leave far less. So the limit starts small and doubles with each pass.
pub(super) fn downtime_in(pass: u64, max_downtime: Duration, pin_all: bool) -> Duration {
    let halvings = DOUBLINGS.saturating_sub(pass.saturating_sub(FIRST_CHANCE));
    let least =
        if pin_all { Duration::from_millis(1) } else { SAFE_WITHOUT_PIN_ALL.min(max_downtime) };
    (max_downtime / (1 << halvings)).max(least)
}

#[derive(Debug)]
pub(super) struct Limits {
    pub max_downtime: Duration,
    pub pin_all: bool,
    pub stall_timeout: Duration,
    pub timeout: Duration,
    /// In percent; 0 if the guest is not to be throttled.
    pub throttle_limit: u64,
    /// Whether the operator has limited the bandwidth.
    pub is_capped: bool,
    /// What the round trips of one pass take, however little it sends.
    pub round_trips: Duration,
}

impl Limits {
    /// The downtime to allow now. A shorter one is not worth slowing the guest down, or running out of time.
    ///
    /// After a short pass, QEMU's estimate for the rest is mostly that pass's round trips. No throttling shortens
    /// those, so they come on top.
    pub(super) fn downtime(&self, pass: u64, latest: Option<&Sample>) -> Duration {
        let round_trips = if pass > FIRST_CHANCE { self.round_trips } else { Duration::ZERO };
        let for_memory = if latest
            .is_some_and(|now| now.throttle_percent > 0 || now.elapsed >= self.timeout / 2)
        {
            self.max_downtime
        } else {
            downtime_in(pass, self.max_downtime, self.pin_all)
        };
        (for_memory + round_trips).min(*DOWNTIME.end())
    }

    /// Why the copy should end now, `elapsed` after it began, judging by all its `samples`.
    pub(super) fn exceeded(&self, elapsed: Duration, samples: &[Sample]) -> Option<String> {
        let timed_out =
            || format!("not finished within --timeout ({})", human::duration(self.timeout));
        let Some(now) = samples.last() else { return (elapsed >= self.timeout).then(timed_out) };
        let lasted = |since: &Sample| now.elapsed - since.elapsed >= self.stall_timeout;
        let position =
            |sample: &Sample| (sample.transferred_bytes, sample.remaining_bytes, sample.pass);
        let stands_still = |since: &&Sample| {
            position(since) == position(now)
                && now.wire_bytes_since(since).unwrap_or(0) < LEAST_PROGRESS_BYTES
        };

        let unchanged = samples.iter().rev().take_while(stands_still).last()?;
        let exhausted = samples
            .iter()
            .find(|sample| sample.pass > 1 && sample.throttle_percent >= self.throttle_limit);
        if lasted(unchanged) {
            Some(format!(
                "QEMU sent nothing for {}; if the link is only very slow, raise --stall-timeout",
                human::duration(self.stall_timeout)
            ))
        } else if exhausted
            .is_some_and(|since| lasted(since) && now.pass >= since.pass + PASSES_OF_GRACE)
        {
            Some(self.not_converging(samples, now))
        } else if elapsed < self.timeout {
            None
        } else if now.pass > 2 {
            Some(format!("{}: {}", timed_out(), self.not_converging(samples, now)))
        } else {
            Some(format!(
                "{}: {} remained to be sent",
                timed_out(),
                human::size(now.remaining_bytes)
            ))
        }
    }

    fn not_converging(&self, samples: &[Sample], now: &Sample) -> String {
        let throttled = match now.throttle_percent {
            0 => String::new(),
            percent => format!(" although slowed by {percent}%"),
        };
        // The first pass says little about the link: zeros cross it at any speed.
        let since = samples.iter().find(|sample| sample.pass > 1).unwrap_or(now);
        let seconds = (now.elapsed - since.elapsed).as_secs_f64().max(0.001);
        let rate = |bytes: u64| human::rate(bytes as f64 / seconds);
        let counted = rate(now.transferred_bytes.saturating_sub(since.transferred_bytes));
        let sent = match now.wire_bytes_since(since) {
            Some(bytes) => format!("the link carries {} ({counted} of its memory)", rate(bytes)),
            None => format!("{counted} of its memory are copied, counted before compression"),
        };
        format!(
            "the copy does not converge: after {} passes the guest dirties {}{throttled}, {sent}, and the rest \
             never fits into {}; raise --max-downtime{}",
            now.pass,
            human::rate(now.dirty_bytes_per_second as f64),
            human::duration(self.max_downtime),
            if self.is_capped { " or --bandwidth" } else { "" },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        max_downtime: Duration::from_millis(30),
        stall_timeout: Duration::from_secs(10),
        timeout: Duration::from_secs(600),
        throttle_limit: 99,
        pin_all: true,
        is_capped: false,
        round_trips: Duration::ZERO,
    };

    /// The second at which a copy is given up, and why, when `at` gives its bytes sent, pass and throttle.
    fn verdict(at: impl Fn(u64) -> (u64, u64, u64)) -> (u64, String) {
        let mut samples = Vec::new();
        let verdict = (1..=600).find_map(|second| {
            let (elapsed, (transferred_bytes, pass, throttle_percent)) =
                (Duration::from_secs(second), at(second));
            samples.push(Sample {
                elapsed,
                transferred_bytes,
                pass,
                throttle_percent,
                ..Sample::default()
            });
            Some((second, LIMITS.exceeded(elapsed, &samples)?))
        });
        verdict.expect("the timeout ends every copy")
    }

    #[test]
    fn the_downtime_allowed_doubles_with_each_pass_up_to_the_maximum() {
        let allowed = [0, 2, 3, 4, 5, 6, u64::MAX].map(|pass| LIMITS.downtime(pass, None));
        assert_eq!(allowed.map(|span| span.as_millis()), [1, 1, 3, 7, 15, 30, 30]);
        assert_eq!(downtime_in(1, Duration::from_millis(2), true), Duration::from_millis(1));
    }

    #[test]
    fn without_pin_all_the_limit_stays_high_enough_for_a_run_of_zeros() {
        let first = |ms| downtime_in(1, Duration::from_millis(ms), false).as_millis();
        assert_eq!([5, 30, 1600].map(first), [5, 20, 100]);
    }

    #[test]
    fn a_throttled_or_late_copy_is_allowed_the_whole_downtime() {
        let throttled = Sample { throttle_percent: 20, ..Sample::default() };
        let late = Sample { elapsed: LIMITS.timeout / 2, ..Sample::default() };
        for sample in [throttled, late] {
            assert_eq!(LIMITS.downtime(1, Some(&sample)), LIMITS.max_downtime);
        }
    }

    #[test]
    fn round_trips_come_on_top_once_passes_are_short() {
        let distant = Limits { round_trips: Duration::from_millis(200), ..LIMITS };
        assert_eq!([2, 3, 9].map(|pass| distant.downtime(pass, None).as_millis()), [1, 203, 230]);
    }

    #[test]
    fn the_reason_gives_the_rate_of_the_link_and_only_options_that_were_set() {
        let sample = |second: u64| Sample {
            elapsed: Duration::from_secs(second),
            pass: 2,
            transferred_bytes: (60 * second) << 20,
            wire_bytes: Some((24 * second) << 20),
            ..Sample::default()
        };
        let reason = LIMITS.not_converging(&[sample(1)], &sample(5));
        assert!(reason.contains("the link carries 24.0 MiB/s"), "{reason}");
        assert!(reason.ends_with("raise --max-downtime"), "{reason}");
    }

    #[test]
    fn a_slow_copy_is_no_stall() {
        let (second, reason) = verdict(|second| (second / 5, 1, 0));
        assert!(second == 600 && reason.contains("--timeout"), "{second}: {reason}");
    }

    #[test]
    fn a_copy_that_stands_still_is_one() {
        let (second, reason) = verdict(|second| (second.min(20), 1, 0));
        assert!(second == 30 && reason.contains("sent nothing for 10.0 s"), "{second}: {reason}");
    }

    #[test]
    fn a_guest_is_given_up_only_after_throttling_has_had_its_chance() {
        let (second, reason) = verdict(|second| (second, second / 2, second.min(99)));
        assert!(second == 118 && reason.contains("although slowed by 99%"), "{second}: {reason}");
    }
}
