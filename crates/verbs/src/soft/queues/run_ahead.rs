//! How far QEMU may run ahead of the link: its Writes complete before they are copied out.
//!
//! That is right for a migration, and for nothing else. A page that changes meanwhile is sent again
//! anyway, and each round ends with a Send, which completes behind the real copies.
//!
//! It spares QEMU's one thread a wait or a copy for each scattered page. It also makes its rounds
//! long, so that the first pass is rarely cut short by a stop of the guest.

use std::time::{Duration, Instant};

/// QEMU counts what has completed as sent, so more than this would make its progress coarse.
const LEAD: Duration = Duration::from_millis(400);
/// A rate is measured for at most this long.
const MEMORY: Duration = Duration::from_secs(2);
const FEWEST_BYTES: u64 = 4 << 20;
/// What sockets take at once, which says nothing about the link.
const BUFFERED: u64 = 8 << 20;
const MOST_WRITES: usize = 4096;

/// A moment, and the bytes on the wire until then. Zeros pass at any speed, so they must not count.
type Reading = (Instant, u64);

#[derive(Default)]
pub(super) struct RunAhead {
    /// The oldest requests, which have been reported and not yet copied out.
    writes: usize,
    bytes: u64,
    /// Once it has hit a limit, it waits for room for many, which wakes QEMU once.
    is_full: bool,
    measured_from: Option<Reading>,
}

impl RunAhead {
    pub(super) fn writes(&self) -> usize {
        self.writes
    }

    /// Whether the next Write may be reported now.
    pub(super) fn admit(&mut self, len: u32, read: impl FnOnce() -> Reading) -> bool {
        let is_full = self.is_full;
        let is_below = |used: u64, limit: u64| used < limit - if is_full { limit / 8 } else { 0 };
        let has_room = is_below(self.writes as u64, MOST_WRITES as u64)
            && (is_below(self.bytes, FEWEST_BYTES) || is_below(self.bytes, self.lead(read())));
        self.is_full = !has_room;
        if has_room {
            (self.writes, self.bytes) = (self.writes + 1, self.bytes + u64::from(len));
        }
        has_room
    }

    /// The oldest request has really finished.
    pub(super) fn finish(&mut self, len: u32) {
        if self.writes > 0 {
            (self.writes, self.bytes) = (self.writes - 1, self.bytes - u64::from(len));
        }
    }

    /// What the link carries in [`LEAD`].
    fn lead(&mut self, (now, sent): Reading) -> u64 {
        self.measured_from.take_if(|(since, _)| now - *since >= MEMORY);
        let (since, sent_before) = *self.measured_from.get_or_insert((now, sent));
        let carried = u128::from(sent.saturating_sub(sent_before + BUFFERED));
        let elapsed = (now - since).max(Duration::from_millis(10));
        u64::try_from(carried * LEAD.as_nanos() / elapsed.as_nanos()).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u32 = 1 << 20;

    fn fill(run_ahead: &mut RunAhead, len: u32, now: Reading) -> usize {
        (0..).take_while(|_| run_ahead.admit(len, || now)).count()
    }

    #[test]
    fn the_lead_follows_the_link() {
        let lead_after = |mebibytes: u64, time| {
            let (mut run_ahead, began) = (RunAhead::default(), Instant::now());
            assert_eq!(fill(&mut run_ahead, MIB, (began, 0)), 4);
            (0..4).for_each(|_| run_ahead.finish(MIB));
            fill(&mut run_ahead, MIB, (began + time, mebibytes << 20))
        };
        assert_eq!(lead_after(108, Duration::from_secs(1)), 40);
        assert_eq!(lead_after(8, Duration::ZERO), 4);
        assert_eq!(lead_after(1000, Duration::from_millis(50)), MOST_WRITES);
        assert_eq!(lead_after(1000, MEMORY), 4);
    }

    #[test]
    fn once_full_it_waits_for_room_for_many() {
        let (mut run_ahead, now) = (RunAhead::default(), (Instant::now(), 0));
        assert_eq!(fill(&mut run_ahead, 0, now), MOST_WRITES);
        (0..MOST_WRITES / 8).for_each(|_| run_ahead.finish(0));
        assert_eq!(fill(&mut run_ahead, 0, now), 0);
        run_ahead.finish(0);
        assert_eq!(fill(&mut run_ahead, 0, now), MOST_WRITES / 8 + 1);
    }
}
