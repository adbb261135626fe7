//! One or more migrations side by side, none of which is disturbed by another's preparing or checking.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use pageferry_units::human::as_milliseconds;
use serde::Serialize;

use crate::Timing;

/// What one migration cost, or the slowest of a heat, or the median of the rounds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Lap {
    #[serde(flatten)]
    pub timing: Timing,
    /// Of all sides, the guests' own work included.
    #[serde(rename = "cpu_ms", serialize_with = "as_milliseconds")]
    pub processor_time: Duration,
    /// The most of any QEMU, without hugetlb pages.
    pub qemu_peak_bytes: Option<u64>,
    /// `None` if the RAMs were not compared.
    pub ram_identical: Option<bool>,
}

impl Lap {
    fn beside(self, other: Self) -> Self {
        Self {
            timing: Timing {
                total: self.timing.total.max(other.timing.total),
                blackout: self.timing.blackout.max(other.timing.blackout),
            },
            processor_time: self.processor_time + other.processor_time,
            qemu_peak_bytes: self.qemu_peak_bytes.max(other.qemu_peak_bytes),
            ram_identical: self.ram_identical.into_iter().chain(other.ram_identical).min(),
        }
    }
}

/// One migration's place in a heat. Dropping it unused does not hold up the others.
pub(super) struct Track<'a> {
    /// Whether the RAMs are to be compared afterwards.
    pub compare: bool,
    line: &'a Barrier,
    started: bool,
}

impl Track<'_> {
    /// Calls `transfer` when all are ready, and returns when all have finished.
    pub(super) fn run<T>(mut self, transfer: impl FnOnce() -> T) -> T {
        self.start();
        transfer()
    }

    fn start(&mut self) {
        if !std::mem::replace(&mut self.started, true) {
            cross(self.line, || ());
        }
    }
}

impl Drop for Track<'_> {
    fn drop(&mut self) {
        self.start();
        cross(self.line, || ());
    }
}

/// Calls `read` while every thread stands at the line.
fn cross<T>(line: &Barrier, read: impl FnOnce() -> T) -> T {
    line.wait();
    let reading = read();
    line.wait();
    reading
}

/// Runs `migrate` on `count` threads, and adds this process's processor time to what they report.
pub(super) fn run(
    count: u8,
    compare: bool,
    migrate: impl Fn(Track<'_>) -> anyhow::Result<Lap> + Sync,
) -> anyhow::Result<Lap> {
    let line = &Barrier::new(usize::from(count) + 1);
    thread::scope(|scope| {
        let start = |_| scope.spawn(|| migrate(Track { compare, line, started: false }));
        let threads: Vec<_> = (0..count).map(start).collect();
        let (before, after) = (cross(line, processor_time), cross(line, processor_time));
        let own = Lap { processor_time: after? - before?, ..Lap::default() };
        let mut laps = threads.into_iter().map(|lap| lap.join().expect("a way does not panic"));
        laps.try_fold(own, |all, lap| Ok(all.beside(lap?)))
    })
}

/// With the children that have ended, which in a heat are only `pageferry migrate`.
fn processor_time() -> anyhow::Result<Duration> {
    let used = |who| getrusage(who).map(|usage| usage.user_time() + usage.system_time());
    let both = used(UsageWho::RUSAGE_SELF)? + used(UsageWho::RUSAGE_CHILDREN)?;
    Ok(Duration::from_micros(both.num_microseconds().try_into()?))
}
