//! Tells a peer that is frozen or cut off from one that is slow or idle.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

/// Heartbeats in one stall timeout.
const BEATS: u32 = 5;
/// Stall timeouts that a live peer gets to take the rest of our data after a disconnect.
const DRAIN_PATIENCE: u32 = 6;

/// What the streams have seen since the last tick.
#[derive(Default)]
pub(super) struct Signs {
    heard: AtomicBool,
    worked: AtomicBool,
    wrote: AtomicBool,
    starved: AtomicBool,
    peer_tickets: AtomicU64,
}

/// A load first keeps the cache line shared among the lanes.
fn raise(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}

impl Signs {
    /// Any byte has arrived.
    pub(super) fn heard(&self) {
        raise(&self.heard);
    }

    /// A request has got further.
    pub(super) fn worked(&self) {
        raise(&self.worked);
    }

    pub(super) fn wrote(&self) {
        raise(&self.wrote);
    }

    /// The first stream is not being read, as the program has posted no receive.
    pub(super) fn set_starved(&self, starved: bool) {
        self.starved.store(starved, Relaxed);
    }

    pub(super) fn peer_has_issued(&self, tickets: u64) {
        self.peer_tickets.store(tickets, Relaxed);
    }

    pub(super) fn peer_tickets(&self) -> u64 {
        self.peer_tickets.load(Relaxed)
    }
}

/// The state of the link at a tick.
#[derive(Clone, Copy)]
pub(super) struct Situation {
    /// The peer sends heartbeats, or owes TCP an acknowledgement.
    pub(super) must_answer: bool,
    /// A request, or the end of a stream, is known to be on its way.
    pub(super) expecting: bool,
    pub(super) hung_up: bool,
    pub(super) closing: bool,
}

/// It counts ticks, not time, so a pause of this very process is not held against the peer.
pub(super) struct Watchdog {
    pub(super) timeout: Duration,
    pub(super) period: Duration,
    pub(super) next_tick: Instant,
    silent: Duration,
    stuck: Option<Duration>,
}

impl Watchdog {
    pub(super) fn new(timeout: Duration, peer_timeout: Duration) -> Self {
        let period = timeout.min(peer_timeout).max(Duration::from_millis(10)) / BEATS;
        Self {
            timeout,
            period,
            next_tick: Instant::now() + period,
            silent: Duration::ZERO,
            stuck: None,
        }
    }

    /// Returns whether the link has stalled.
    pub(super) fn tick(&mut self, now: Instant, signs: &Signs, link: Situation) -> bool {
        self.next_tick = now + self.period;
        let [heard, worked, wrote] =
            [&signs.heard, &signs.worked, &signs.wrote].map(|flag| flag.swap(false, Relaxed));
        let starved = signs.starved.load(Relaxed);
        let (must_speak, alive, must_work, progress, patience) = match link.closing {
            true => (true, heard || wrote, true, wrote, self.timeout * DRAIN_PATIENCE),
            false if starved => (link.hung_up, heard, false, worked, self.timeout),
            false => (link.must_answer, heard, link.expecting, worked, self.timeout),
        };
        self.silent = if must_speak && !alive { self.silent + self.period } else { Duration::ZERO };
        let stuck_on = self.stuck.filter(|_| !progress).map(|stuck| stuck + self.period);
        self.stuck = must_work.then(|| stuck_on.unwrap_or_default());
        // The trouble may have begun up to a period before the tick that first saw it.
        self.silent + self.period >= self.timeout
            || self.stuck.is_some_and(|stuck| stuck + self.period >= patience)
    }
}
