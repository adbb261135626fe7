//! Tells a peer that is frozen or cut off from one that is slow or idle.

use std::time::Duration;

const HEARTBEATS_PER_TIMEOUT: u32 = 5;
/// How many stall timeouts a live peer gets to take the rest of our data after a disconnect.
const TIMEOUTS_TO_DRAIN: u32 = 6;

/// What a link has seen since the last tick, and its state now.
#[derive(Clone, Copy, Default)]
pub(in crate::soft) struct Observation {
    /// Any byte has arrived.
    pub heard: bool,
    /// One of the peer's requests has got further.
    pub progressed: bool,
    pub wrote: bool,
    /// The first stream is not being read, as the program has posted no receive.
    pub awaits_receive: bool,
    /// The peer sends heartbeats, or owes TCP an acknowledgement.
    pub must_answer: bool,
    /// A request, or the end of a stream, is known to be on its way.
    pub expecting: bool,
    pub hung_up: bool,
    pub closing: bool,
}

/// It counts ticks, not time, so a pause of this very process is not held against the peer.
pub(in crate::soft) struct Watchdog {
    pub timeout: Duration,
    /// The time between ticks, each of which also sends a heartbeat.
    pub period: Duration,
    silent_for: Duration,
    stuck_for: Option<Duration>,
}

impl Watchdog {
    pub(in crate::soft) fn new(timeout: Duration, peer_timeout: Duration) -> Self {
        let shorter = timeout.min(peer_timeout).max(Duration::from_millis(10));
        let period = shorter / HEARTBEATS_PER_TIMEOUT;
        Self { timeout, period, silent_for: Duration::ZERO, stuck_for: None }
    }

    /// Returns whether the link has stalled.
    pub(in crate::soft) fn tick(&mut self, seen: Observation) -> bool {
        let Observation { heard, progressed, wrote, .. } = seen;
        let (must_speak, alive, must_work, worked, patience) = if seen.closing {
            (true, heard || wrote, true, wrote, self.timeout * TIMEOUTS_TO_DRAIN)
        } else if seen.awaits_receive {
            (seen.hung_up, heard, false, progressed, self.timeout)
        } else {
            (seen.must_answer, heard, seen.expecting, progressed, self.timeout)
        };
        let is_silent = must_speak && !alive;
        self.silent_for = if is_silent { self.silent_for + self.period } else { Duration::ZERO };
        let still_stuck = self.stuck_for.filter(|_| !worked).map(|stuck| stuck + self.period);
        self.stuck_for = must_work.then(|| still_stuck.unwrap_or_default());
        // The trouble may have begun up to a period before the tick that first saw it.
        self.silent_for + self.period >= self.timeout
            || self.stuck_for.is_some_and(|stuck| stuck + self.period >= patience)
    }
}
