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
const MOST_WRITES: usize = 4096;

#[derive(Default)]
pub(super) struct RunAhead {
    /// The oldest requests, which have been reported and not yet copied out.
    writes: usize,
    bytes: u64,
    /// Once it has hit a limit, it waits for room for many, which wakes QEMU once.
    is_full: bool,
    copied: u64,
    copied_since: Option<Instant>,
}

impl RunAhead {
    pub(super) fn writes(&self) -> usize {
        self.writes
    }

    /// Whether the next Write may be reported now.
    pub(super) fn admit(&mut self, len: u32, now: impl FnOnce() -> Instant) -> bool {
        let is_full = self.is_full;
        let is_below = |used: u64, limit: u64| used < limit - if is_full { limit / 8 } else { 0 };
        let has_room = is_below(self.writes as u64, MOST_WRITES as u64)
            && (is_below(self.bytes, FEWEST_BYTES) || is_below(self.bytes, self.lead(now())));
        self.is_full = !has_room;
        if has_room {
            (self.writes, self.bytes) = (self.writes + 1, self.bytes + u64::from(len));
        }
        has_room
    }

    /// The oldest request has really finished.
    pub(super) fn finish(&mut self, len: u32) {
        self.copied += u64::from(len);
        if self.writes > 0 {
            (self.writes, self.bytes) = (self.writes - 1, self.bytes - u64::from(len));
        }
    }

    /// What the link carries in [`LEAD`].
    fn lead(&mut self, now: Instant) -> u64 {
        let Some(since) = self.copied_since.filter(|&since| now - since < MEMORY) else {
            (self.copied_since, self.copied) = (Some(now), 0);
            return 0;
        };
        // Sockets take their first megabytes at once, which says nothing about the link.
        let elapsed = (now - since).max(Duration::from_millis(10));
        u64::try_from(u128::from(self.copied) * LEAD.as_nanos() / elapsed.as_nanos()).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u32 = 1 << 20;

    fn fill(run_ahead: &mut RunAhead, len: u32, now: Instant) -> usize {
        (0..).take_while(|_| run_ahead.admit(len, || now)).count()
    }

    #[test]
    fn the_lead_follows_the_link() {
        let lead_after = |mebibytes, time| {
            let (mut run_ahead, began) = (RunAhead::default(), Instant::now());
            assert_eq!(fill(&mut run_ahead, MIB, began), 4);
            (0..mebibytes).for_each(|_| run_ahead.finish(MIB));
            fill(&mut run_ahead, MIB, began + time)
        };
        assert_eq!(lead_after(100, Duration::from_secs(1)), 40);
        assert_eq!(lead_after(1000, Duration::from_millis(50)), MOST_WRITES);
        assert_eq!(lead_after(1000, MEMORY), 4);
    }

    #[test]
    fn once_full_it_waits_for_room_for_many() {
        let (mut run_ahead, now) = (RunAhead::default(), Instant::now());
        assert_eq!(fill(&mut run_ahead, 0, now), MOST_WRITES);
        (0..MOST_WRITES / 8).for_each(|_| run_ahead.finish(0));
        assert_eq!(fill(&mut run_ahead, 0, now), 0);
        run_ahead.finish(0);
        assert_eq!(fill(&mut run_ahead, 0, now), MOST_WRITES / 8 + 1);
    }
}
