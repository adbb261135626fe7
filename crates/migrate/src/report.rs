//! The figures of a migration.

use std::fmt;
use std::time::Duration;

use pageferry_verbs::Traffic;
use pageferry_verbs::chunked::Counters;

/// How far a migration has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The round, from 1. The first has all memory, the later ones what was dirtied.
    pub round: u32,
    /// The bytes in this round.
    pub round_bytes: u64,
    /// Those of them that are on their way or have arrived.
    pub sent_bytes: u64,
    /// The share of its time that the guest is made to idle.
    pub throttle_percent: u8,
    /// Whether the destination has confirmed this round. The rates are then this round's.
    pub round_is_over: bool,
    /// The guest memory that the last confirmed round moved in a second; 0 before the first.
    pub bytes_per_second: u64,
    /// The guest memory that was dirtied in a second during that round.
    pub dirty_bytes_per_second: u64,
}

/// The source's account. After a failure, it has the figures up to then.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// From connecting until the destination said that the guest runs.
    pub total: Duration,
    /// From calling `pause` until the destination said that the guest runs.
    pub blackout: Duration,
    /// What the blackout was spent on.
    pub split: BlackoutSplit,
    /// Whether the guest was paused by [`Deadline::SwitchOver`](crate::Deadline::SwitchOver).
    pub forced: bool,
    /// Rounds while the guest ran.
    pub rounds: u32,
    /// Memory sent while the guest was paused.
    pub blackout_bytes: u64,
    /// The strongest throttle.
    pub throttle_percent: u8,
    /// How the memory travelled, and what was registered for it.
    pub transfer: Counters,
    /// What crossed the wire, where the device counts.
    pub traffic: Traffic,
}

/// The steps of a blackout, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlackoutSplit {
    /// The hook `pause`.
    pub pause: Duration,
    /// The hook `save`.
    pub save: Duration,
    /// Until the destination had confirmed the last pages, and the state was on its way.
    pub memory: Duration,
    /// Until it had loaded the state.
    pub load: Duration,
    /// Until the guest ran, there or here.
    pub resume: Duration,
}

impl BlackoutSplit {
    pub(crate) fn total(self) -> Duration {
        self.pause + self.save + self.memory + self.load + self.resume
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { total, rounds, blackout, throttle_percent, .. } = self;
        let BlackoutSplit { pause, save, memory, load, resume } = self.split;
        write!(f, "{total:.1?}, {rounds} round{}", if *rounds == 1 { "" } else { "s" })?;
        if self.traffic.wire_bytes > 0 {
            write!(f, ", {:.1} MiB sent", self.traffic.wire_bytes as f64 / f64::from(1 << 20))?;
        }
        if *throttle_percent > 0 {
            write!(f, ", throttled by {throttle_percent}%")?;
        }
        if blackout.is_zero() {
            return write!(f, "; never paused");
        }
        write!(
            f,
            "; paused {}for {blackout:.1?} (pause {pause:.1?}, save {save:.1?}, memory \
             {memory:.1?}, load {load:.1?}, resume {resume:.1?})",
            if self.forced { "by the deadline " } else { "" }
        )
    }
}

/// The destination's account.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Arrival {
    /// From accepting the source until the guest ran.
    pub total: Duration,
    /// Whether the guest was paused before it left. It is then loaded here, and not resumed.
    pub paused: bool,
}
