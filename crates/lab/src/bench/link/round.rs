//! One measurement of every way.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use pageferry_verbs::Device;

use super::report::Figures;

/// Only a round that has failed waits this long.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// What all ways of one round have in common.
pub(super) struct Round<'a> {
    /// Random bytes: a whole number of messages.
    pub(super) content: &'a [u8],
    pub(super) size: usize,
    pub(super) time: Duration,
    pub(super) ip: IpAddr,
    /// One for each end, so that they share no more than two programs would.
    pub(super) devices: &'a [Device; 2],
}

impl Round<'_> {
    /// Where message `number` lies in the content.
    pub(super) fn offset(&self, number: usize) -> usize {
        number * self.size % self.content.len()
    }

    /// Times `trip` again and again, until the round is over.
    pub(super) fn time_trips(
        &self,
        mut trip: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<Figures> {
        // The first one also waits for the other end's thread to start.
        trip()?;
        let (mut trips, mut last) = (Vec::new(), Instant::now());
        let end = last + self.time;
        while last < end {
            trip()?;
            let now = Instant::now();
            trips.push(now - last);
            last = now;
        }
        Ok(Figures::of_trips(trips))
    }
}
