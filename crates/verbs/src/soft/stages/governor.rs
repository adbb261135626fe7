//! Decides how much work a lane spends on saving bytes: as much as keeps the link full.

use std::time::Duration;

use crate::Compression;

/// The share of batches that is compressed is counted in these parts.
const ALL_BATCHES: u32 = 16;
/// Bytes a second that zstd manages on any processor. A lane that is slower compresses all at once.
const SLOWEST_ZSTD_RATE: f64 = 150e6;
/// Bytes a second that zstd manages on no processor. A lane that is faster compresses nothing.
const FASTEST_ZSTD_RATE: f64 = 1e9;

/// Bytes a second that any peer places. A receive window that holds a lane to less is that of a
/// proxy or tunnel in front of a slow link.
const SLOWEST_RECEIVER_RATE: f64 = 40e6;
/// But only if it does so for this long: a busy host keeps a thread waiting for a few time slices.
const LONGEST_RECEIVER_PAUSE: Duration = Duration::from_millis(100);
/// Beyond this level, zstd takes twice the time for one or two percent.
const HIGHEST_LEVEL: i32 = 4;

/// What a lane did since the last decision.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Period {
    pub elapsed: Duration,
    /// Time with nothing to send.
    pub idle: Duration,
    /// Time with a full socket, which a slow receiver or a late thread causes too.
    pub blocked: Duration,
    /// Time in which TCP waited for the link alone.
    pub on_link: Duration,
    pub wire_bytes: usize,
    /// What the program gave, without its zeros, and how much of that differences left out.
    pub data_bytes: usize,
    pub unchanged_bytes: usize,
}

/// What kept a lane from going faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limit {
    Link,
    /// At either end.
    Processor,
    Program,
}

#[derive(Default)]
pub(super) struct Governor {
    /// What the program has asked for.
    pub compression: Compression,
    /// Out of [`ALL_BATCHES`]. What is beyond that is a reserve against short lulls.
    compressed_share: u32,
    /// Spreads that share evenly over the batches.
    due: u32,
    /// How far zstd's level is above 1.
    extra_levels: i32,
    pub wants_differences: bool,
    /// The most bytes a second that the lane has lately carried.
    link_rate: f64,
    was_ever_full: bool,
    /// For how long the socket has been mostly full.
    blocked_for: Duration,
}

impl Governor {
    pub(super) fn decide(&mut self, period: &Period) -> Limit {
        let Period { elapsed, idle, blocked, on_link, .. } = *period;
        let per_second = |bytes: usize| bytes as f64 / elapsed.as_secs_f64();
        self.link_rate = self.link_rate.max(per_second(period.wire_bytes));
        self.blocked_for =
            if blocked > elapsed * 3 / 4 { self.blocked_for + elapsed } else { Duration::ZERO };
        let is_full = blocked > elapsed / 8 && on_link > elapsed * 7 / 8;
        let is_held = self.blocked_for >= LONGEST_RECEIVER_PAUSE;
        if is_full || is_held {
            // The rate falls by steps, as one slow period on a fast link is a late thread at the
            // peer. But it must fall: empty buffers take the first bytes faster than the link.
            self.link_rate = per_second(period.wire_bytes).max(self.link_rate * 0.75);
        }
        if is_full || is_held && self.link_rate < SLOWEST_RECEIVER_RATE {
            self.was_ever_full = true;
            self.wants_differences = self.link_rate < SLOWEST_ZSTD_RATE;
            self.compressed_share = match self.link_rate {
                ..SLOWEST_ZSTD_RATE => 2 * ALL_BATCHES,
                ..FASTEST_ZSTD_RATE => ALL_BATCHES.min(self.compressed_share + 2),
                _ => self.compressed_share.saturating_sub(2),
            };
            let has_time = self.compresses_all() && blocked > elapsed / 2;
            self.extra_levels =
                (self.extra_levels + if has_time { 1 } else { -1 }).clamp(0, HIGHEST_LEVEL - 1);
            Limit::Link
        } else if idle > elapsed / 2 {
            // The processor has time, and a slow link is likely to be slow still when the lull ends.
            let is_known_slow = self.was_ever_full || self.compression == Compression::Eager;
            if is_known_slow && self.link_rate < SLOWEST_ZSTD_RATE {
                self.compressed_share = self.compressed_share.max(ALL_BATCHES + 2);
                self.wants_differences = true;
            }
            Limit::Program
        } else {
            self.compressed_share = self.compressed_share.saturating_sub(2);
            self.extra_levels = 0;
            let pays = period.unchanged_bytes > period.data_bytes / 8
                && per_second(period.data_bytes) > self.link_rate;
            // As long as all is compressed, the lull may be a short one.
            self.wants_differences &= pays || self.compresses_all();
            Limit::Processor
        }
    }

    pub(super) fn level(&self) -> i32 {
        1 + self.extra_levels
    }

    pub(super) fn compresses_all(&self) -> bool {
        self.compressed_share >= ALL_BATCHES
    }

    pub(super) fn compresses_next(&mut self) -> bool {
        let due = self.due + self.compressed_share.min(ALL_BATCHES);
        self.due = due % ALL_BATCHES;
        due >= ALL_BATCHES && self.compression != Compression::Off
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_millis(20);

    /// A lane that carries `rate` bytes a second, and whose socket is mostly full.
    fn full(rate: usize) -> Period {
        let (wire_bytes, blocked) = (rate / 50, PERIOD / 2);
        Period { elapsed: PERIOD, blocked, on_link: PERIOD, wire_bytes, ..Period::default() }
    }

    /// How many of sixteen batches are then compressed, and whether differences are on.
    fn after(periods: &[Period]) -> (usize, bool) {
        let mut governor = Governor::default();
        periods.iter().for_each(|period| _ = governor.decide(period));
        (
            (0..ALL_BATCHES).filter(|_| governor.compresses_next()).count(),
            governor.wants_differences,
        )
    }

    #[test]
    fn only_a_full_link_turns_them_on_and_a_fast_one_step_by_step() {
        assert_eq!(after(&[full(60_000_000)]), (16, true));
        assert_eq!(after(&[full(300_000_000); 2]), (4, false));
        assert_eq!(after(&[full(2_000_000_000), full(60_000_000)]), (0, false));
        assert_eq!(after(&[Period { blocked: Duration::ZERO, ..full(60_000_000) }]), (0, false));
        assert_eq!(after(&[Period { on_link: PERIOD / 2, ..full(60_000_000) }]), (0, false));
    }

    #[test]
    fn a_slow_link_behind_a_proxy_counts_and_a_busy_peer_does_not() {
        let held = |rate| Period { blocked: PERIOD, on_link: Duration::ZERO, ..full(rate) };
        assert_eq!(
            [10_000_000, 100_000_000].map(|rate| after(&[held(rate); 5])),
            [(16, true), (0, false)]
        );
        assert_eq!(after(&[held(10_000_000); 4]), (0, false));
    }

    #[test]
    fn the_burst_that_fills_the_buffers_does_not_hide_a_slow_link_behind_a_proxy() {
        let held = |rate| Period { blocked: PERIOD, on_link: Duration::ZERO, ..full(rate) };
        let mut periods = [held(10_000_000); 10];
        periods[0] = held(50_000_000);
        assert_eq!(after(&periods), (16, true));
        periods[0] = held(1_000_000_000);
        assert_eq!(after(&periods), (0, false), "for 200 ms, a fast link's peer is only late");
        let longer = [&periods[..], &periods[1..]].concat();
        assert_eq!(after(&longer), (16, true), "but not for twice as long");
    }

    #[test]
    fn a_busy_processor_turns_down_what_does_not_pay() {
        let mut periods = [Period { blocked: Duration::ZERO, ..full(60_000_000) }; 17];
        periods[0].blocked = PERIOD;
        let expected = [(16, true), (14, false), (0, false)];
        assert_eq!([9, 10, 17].map(|count| after(&periods[..count])), expected);
        let saving =
            periods.map(|all| Period { data_bytes: 8 << 20, unchanged_bytes: 7 << 20, ..all });
        assert_eq!(after(&saving), (0, true));
    }

    #[test]
    fn the_program_can_switch_compression_on_in_a_lull_and_off_on_a_full_link() {
        let lull = Period { elapsed: PERIOD, idle: PERIOD, ..Period::default() };
        for (compression, period) in [(Compression::Eager, lull), (Compression::Off, full(1000))] {
            let mut governor = Governor { compression, ..Governor::default() };
            governor.decide(&period);
            assert_eq!(governor.compresses_next(), compression == Compression::Eager);
        }
    }

    #[test]
    fn a_lull_on_a_slow_link_turns_them_back_on() {
        let mut periods = [Period { elapsed: PERIOD, idle: PERIOD, ..Period::default() }; 100];
        assert_eq!(after(&periods), (0, false));
        periods[0] = full(60_000_000);
        periods[1..50].fill(Period { elapsed: PERIOD, ..Period::default() });
        assert_eq!([50, 100].map(|count| after(&periods[..count])), [(0, false), (16, true)]);
    }

    /// A lane with endless data on a link of `link` bytes a second, where zstd's first level does
    /// `zstd`. Returns the bytes of data that it moves in a second, and the share of its time at work.
    fn simulate(link: f64, zstd: f64) -> (f64, f64) {
        // For each level: its speed beside the first, and what it leaves. Each later one is half as fast.
        const LEVELS: [(f64, f64); 4] = [(1.0, 0.4), (0.85, 0.38), (0.7, 0.36), (0.55, 0.35)];
        let (mut governor, mut moved, mut busy) = (Governor::default(), 0.0, 0.0);
        for _ in 0..200 {
            let compressed = (0..ALL_BATCHES).filter(|_| governor.compresses_next()).count();
            let share = compressed as f64 / f64::from(ALL_BATCHES);
            let level = usize::try_from(governor.level()).unwrap();
            let (speed, left) = LEVELS[level.min(4) - 1];
            let speed = speed * zstd / 2_f64.powi((governor.level() - 4).max(0));
            // Seconds for each byte of data.
            let (work, on_wire) = (1.0 / 5e9 + share / speed, (1.0 - share + share * left) / link);
            let rate = 1.0 / work.max(on_wire);
            #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "bytes")]
            let wire_bytes = (rate * on_wire * link / 50.0) as usize;
            let blocked = PERIOD.mul_f64((1.0 - work * rate).max(0.0));
            let on_link = PERIOD.mul_f64(on_wire * rate);
            governor.decide(&Period { blocked, on_link, wire_bytes, ..full(0) });
            (moved, busy) = (moved + rate / 200.0, busy + work * rate / 200.0);
        }
        (moved, busy)
    }

    #[test]
    fn each_link_gets_the_effort_that_pays() {
        // The link and zstd in bytes a second; the least that it gains, and the most of a processor that it takes.
        for (link, zstd, least_gain, most_busy) in [
            (10e6, 400e6, 2.8, 0.15),
            (60e6, 400e6, 2.6, 0.6),
            (100e6, 300e6, 2.4, 0.9),
            (300e6, 400e6, 1.5, 1.0),
            (2000e6, 400e6, 0.999, 0.41),
        ] {
            let (moved, busy) = simulate(link, zstd);
            assert!(moved > least_gain * link && busy < most_busy, "{link}: {moved}, {busy}");
        }
    }

    #[test]
    fn a_socket_that_is_full_only_now_and_then_is_no_slow_link() {
        let seldom = Period { blocked: PERIOD / 10, ..full(60_000_000) };
        let held = Period { on_link: Duration::ZERO, ..full(10_000_000) };
        assert_eq!([after(&[seldom; 9]), after(&[held; 9])], [(0, false); 2]);
    }

    #[test]
    fn differences_outlast_a_busy_moment_after_a_lull_but_not_a_small_gain() {
        let busy = Period {
            elapsed: PERIOD,
            data_bytes: 8 << 20,
            unchanged_bytes: 1 << 19,
            ..Period::default()
        };
        let mut periods = [busy; 22];
        (periods[0], periods[19]) = (full(60_000_000), Period { idle: PERIOD, ..busy });
        assert_eq!([21, 22].map(|count| after(&periods[..count])), [(16, true), (14, false)]);
    }
}
