//! Flow control for Sends: on a NIC, one that finds no receive posted ends the connection.

/// Receives that each end keeps posted.
pub(super) const SLOTS: u8 = 32;

/// One end's count of receives. Every frame spends one credit and returns all that are owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Credits {
    held: u8,
    owed: u8,
}

impl Credits {
    /// On iWARP the end that connected must speak first, so the other starts with no credit.
    pub(super) fn new(connected: bool) -> Self {
        if connected { Self { held: SLOTS, owed: SLOTS } } else { Self { held: 0, owed: 0 } }
    }

    /// The last credit is kept for returning credits, or both ends could wait for ever.
    pub(super) fn may_send(self) -> bool {
        self.held > 1
    }

    /// No frame follows an abort, so it may take the last credit.
    pub(super) fn may_abort(self) -> bool {
        self.held > 0
    }

    /// Whether to send a frame just to return credits.
    pub(super) fn should_return(self) -> bool {
        self.held > 0 && self.owed >= SLOTS / 2
    }

    /// Notes a frame sent, and says how many credits it returns.
    pub(super) fn spend(&mut self) -> u8 {
        self.held -= 1;
        std::mem::take(&mut self.owed)
    }

    /// Notes a frame whose receive is posted again; `None` if the peer miscounted.
    pub(super) fn receive(&mut self, returned: u8) -> Option<()> {
        self.held = self.held.checked_add(returned).filter(|&held| held <= SLOTS)?;
        self.owed = self.owed.checked_add(1)?;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    struct Pair {
        ends: [Credits; 2],
        towards: [VecDeque<u8>; 2],
    }

    impl Pair {
        fn send(&mut self, end: usize) {
            self.towards[1 - end].push_back(self.ends[end].spend());
            assert!(self.towards[1 - end].len() <= SLOTS.into(), "a Send found no receive");
        }

        fn deliver(&mut self, end: usize) {
            if let Some(returned) = self.towards[end].pop_front() {
                self.ends[end].receive(returned).unwrap();
            }
            if self.ends[end].should_return() {
                self.send(end);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_send_comes_early_and_no_end_starves(
            bursts in prop::collection::vec((0..2_usize, any::<bool>(), 1..40), 0..60),
        ) {
            let ends = [Credits::new(true), Credits::new(false)];
            let mut pair = Pair { ends, towards: Default::default() };
            pair.send(0);
            for (end, sends, count) in bursts {
                for _ in 0..count {
                    match sends {
                        true if pair.ends[end].may_send() => pair.send(end),
                        true => {}
                        false => pair.deliver(end),
                    }
                }
            }
            (0..8 * usize::from(SLOTS)).for_each(|turn| pair.deliver(turn % 2));
            prop_assert!(pair.towards.iter().all(VecDeque::is_empty));
            prop_assert!(pair.ends.iter().all(|end| end.may_send()));
        }
    }

    #[test]
    fn more_credits_than_receives_are_refused() {
        assert_eq!(Credits::new(true).receive(1), None);
    }
}
