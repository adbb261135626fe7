//! When to send another round, slow the guest down, switch over or give up.

use std::time::Duration;

/// The share of its time that a guest loses, step by step.
const THROTTLE_PERCENT: [u8; 7] = [0, 50, 75, 88, 94, 97, 99];
/// Rounds without progress before the next step, so that the last one can take effect.
const ROUNDS_PER_THROTTLE_STEP: u32 = 2;
/// How long a fully throttled guest may go without progress.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

/// A finished round: everything in it has reached the destination's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Round {
    pub(crate) sent_bytes: u64,
    pub(crate) elapsed: Duration,
    /// What the guest has dirtied meanwhile.
    pub(crate) dirty_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Send,
    /// Send, after taking this share of its time from the guest.
    Throttle(u8),
    SwitchOver,
    GiveUp,
}

#[derive(Debug)]
pub(crate) struct Precopy {
    max_downtime: Duration,
    /// What a round with nothing in it takes. More rounds cannot shorten that.
    round_trip: Duration,
    /// The least that any round has left; `None` before the first.
    least_dirty: Option<u64>,
    level: usize,
    stuck_rounds: u32,
    stuck_for: Duration,
}

impl Precopy {
    pub(crate) fn new(max_downtime: Duration, round_trip: Duration) -> Self {
        let (level, stuck_rounds, stuck_for) = Default::default();
        Self { max_downtime, round_trip, least_dirty: None, level, stuck_rounds, stuck_for }
    }

    pub(crate) fn handle_round(&mut self, round: Round) -> Step {
        let Round { sent_bytes, elapsed, dirty_bytes } = round;
        if dirty_bytes == 0 {
            return Step::SwitchOver;
        }
        let earlier = self.least_dirty;
        self.least_dirty = Some(earlier.unwrap_or(u64::MAX).min(dirty_bytes));
        // The first round's rate is flattered by zeros, and a round that gains much is worth
        // another: each makes the blackout shorter.
        if earlier.is_none_or(|least| dirty_bytes < least - least / 4) {
            (self.stuck_rounds, self.stuck_for) = (0, Duration::ZERO);
            return Step::Send;
        }
        let sending = elapsed.saturating_sub(self.round_trip).as_nanos();
        if sending * u128::from(dirty_bytes)
            <= self.max_downtime.as_nanos() * u128::from(sent_bytes)
        {
            return Step::SwitchOver;
        }
        self.stuck_rounds += 1;
        self.stuck_for += elapsed;
        match THROTTLE_PERCENT.get(self.level + 1) {
            _ if self.stuck_rounds < ROUNDS_PER_THROTTLE_STEP => Step::Send,
            Some(&percent) => {
                (self.level, self.stuck_rounds, self.stuck_for) =
                    (self.level + 1, 0, Duration::ZERO);
                Step::Throttle(percent)
            }
            None if self.stuck_for < GIVE_UP_AFTER => Step::Send,
            None => Step::GiveUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;
    const BUDGET: Duration = Duration::from_millis(30);

    /// Migrates a guest that rewrites 500 MB at `dirty_rate` over a link of 100 MB/s. Returns
    /// the last step, the throttle, and how long the rest would take.
    fn simulate(dirty_rate: u64, obeys: bool, round_trip: Duration) -> (Step, u8, Duration) {
        let time_for = |bytes: u64| Duration::from_nanos(bytes * 10);
        let (mut precopy, mut throttle) = (Precopy::new(BUDGET, round_trip), 0);
        let mut sent_bytes = 1000 * MB;
        for _ in 0..1000 {
            let elapsed = time_for(sent_bytes) + round_trip;
            let rate = dirty_rate * u64::from(100 - if obeys { throttle } else { 0 }) / 100;
            let dirtied = u64::try_from(elapsed.as_micros()).unwrap() * rate / 1_000_000;
            let dirty_bytes = dirtied.min(500 * MB);
            match precopy.handle_round(Round { sent_bytes, elapsed, dirty_bytes }) {
                Step::Send => {}
                Step::Throttle(percent) => throttle = percent,
                last => return (last, throttle, time_for(dirty_bytes)),
            }
            sent_bytes = dirty_bytes;
        }
        panic!("it never ends");
    }

    #[test]
    fn a_quiet_guest_is_not_throttled_and_pauses_for_far_less_than_it_may() {
        let (step, throttle, rest) = simulate(10 * MB, true, Duration::from_micros(100));
        assert_eq!((step, throttle), (Step::SwitchOver, 0));
        assert!(rest < BUDGET / 100);
    }

    #[test]
    fn every_guest_that_obeys_the_throttle_switches_over_within_the_budget() {
        for rate in [0, 1, 70, 80, 99, 100, 101, 400, 5000] {
            let (step, throttle, rest) = simulate(rate * MB, true, Duration::from_millis(1));
            assert!(step == Step::SwitchOver && rest <= BUDGET, "{rate} MB/s: {rest:?}");
            assert!(rate > 70 || throttle == 0);
        }
    }

    #[test]
    fn a_round_trip_longer_than_the_budget_does_not_hold_it_up() {
        assert_eq!(simulate(MB, true, 3 * BUDGET).0, Step::SwitchOver);
    }

    #[test]
    fn a_guest_that_cannot_be_slowed_is_given_up() {
        let (step, throttle, _) = simulate(200 * MB, false, Duration::from_millis(1));
        assert_eq!((step, throttle), (Step::GiveUp, 99));
    }

    #[test]
    fn a_first_round_of_zeros_does_not_count_as_a_fast_link() {
        let round = Round { sent_bytes: 1 << 40, elapsed: BUDGET, dirty_bytes: 500 * MB };
        assert_eq!(Precopy::new(BUDGET, Duration::ZERO).handle_round(round), Step::Send);
    }
}
