//! The figures of a race, for people and as JSON.

use std::fmt::{self, Display};
use std::time::Duration;

use pageferry_units::human;
use serde::Serialize;

use super::heat::Lap;
use super::ways::Contender;
use crate::guest::Pattern;
use crate::{Backing, Mix, Timing, Unfinished};

/// The settings of a race, and what each way achieved.
#[derive(Debug, Serialize)]
pub struct Standings {
    pub(super) qemu: String,
    pub(super) ram_bytes: u64,
    pub(super) backing: Backing,
    pub(super) cold: bool,
    /// `None` for an image or a saved guest.
    pub(super) mix: Option<Mix>,
    pub(super) saved: bool,
    pub(super) dirty_bytes_per_second: u64,
    pub(super) pattern: Pattern,
    pub(super) write_bytes: u64,
    pub(super) link_bytes_per_second: Option<u64>,
    pub(super) round_trip_ms: Option<f64>,
    pub(super) at_once: u8,
    pub(super) encrypted: bool,
    pub(super) rounds: u32,
    pub(super) ways: Vec<Entry>,
}

#[derive(Debug, Serialize)]
pub(super) struct Entry {
    #[serde(flatten)]
    contender: Contender,
    /// The medians of the times, and the worst of the rest.
    #[serde(flatten)]
    figures: Option<Lap>,
    /// Total and blackout, round by round.
    laps_ms: Vec<[f64; 2]>,
    error: Option<String>,
    /// Whether the error is that the time ran out.
    unfinished: bool,
}

impl Standings {
    /// Whether every way finished with every byte right.
    pub fn succeeded(&self) -> bool {
        self.ways.iter().all(Entry::succeeded)
    }
}

impl Entry {
    pub(super) fn new(contender: Contender, laps: anyhow::Result<Vec<Lap>>) -> Self {
        let figures = laps.as_ref().ok().map(|laps| {
            let median = |figure: fn(&Lap) -> Duration| {
                let mut all: Vec<_> = laps.iter().map(figure).collect();
                all.sort();
                (all[(all.len() - 1) / 2] + all[all.len() / 2]) / 2
            };
            Lap {
                timing: Timing {
                    total: median(|lap| lap.timing.total),
                    blackout: median(|lap| lap.timing.blackout),
                },
                processor_time: median(|lap| lap.processor_time),
                qemu_peak_bytes: laps.iter().filter_map(|lap| lap.qemu_peak_bytes).max(),
                ram_identical: laps.iter().filter_map(|lap| lap.ram_identical).min(),
            }
        });
        let times = |lap: &Lap| [lap.timing.total, lap.timing.blackout].map(human::milliseconds);
        let laps_ms = laps.iter().flatten().map(times).collect();
        let unfinished = laps.as_ref().is_err_and(|error| error.is::<Unfinished>());
        Self {
            contender,
            figures,
            laps_ms,
            error: laps.err().map(|error| format!("{error:#}")),
            unfinished,
        }
    }

    pub(super) fn succeeded(&self) -> bool {
        self.figures.is_some_and(|figures| figures.ram_identical != Some(false))
            || self.unfinished && !self.contender.way.is_ours()
    }
}

impl Display for Standings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let guests = if self.at_once == 1 {
            "Guest".into()
        } else {
            format!("{} guests at once", self.at_once)
        };
        write!(out, "{guests}: {} on {}", human::size(self.ram_bytes), self.backing)?;
        out.write_str(if self.cold { " not faulted in" } else { "" })?;
        match self.mix {
            Some(Mix { zero, files, random }) => {
                write!(out, ", zero:files:random {zero}:{files}:{random}")?
            }
            None if self.saved => {}
            None => out.write_str(", from an image")?,
        }
        let dirty = human::rate(self.dirty_bytes_per_second as f64);
        match self.pattern {
            _ if self.saved => writeln!(out, ", restored from a file.")?,
            _ if self.dirty_bytes_per_second == 0 => writeln!(out, ", idle.")?,
            Pattern::Scattered => writeln!(out, ", dirtying {dirty} in single pages.")?,
            Pattern::Sequential => writeln!(out, ", dirtying {dirty} in long runs.")?,
        }
        let rate = self.link_bytes_per_second.map(|rate| human::rate(rate as f64));
        let delay = self.round_trip_ms.map(|ms| format!("{ms} ms there and back"));
        let limits: Vec<_> = rate.into_iter().chain(delay).collect();
        let link = match limits[..] {
            [] => "loopback".into(),
            _ => format!("a simulated link ({})", limits.join(", ")),
        };
        let key = if self.encrypted { "encrypted" } else { "in clear" };
        writeln!(
            out,
            "QEMU {} over {link}; pageferry on its soft device, {key}. Median of {}.\n",
            self.qemu, self.rounds
        )?;

        let first = self.ways.iter().find_map(|entry| Some(entry.figures?.timing.total));
        let rows = self.ways.iter().map(|entry| match entry.figures.zip(first) {
            Some((figures, first)) => vec![
                entry.contender.to_string(),
                human::duration(figures.timing.total),
                format!("{:.2}x", first.div_duration_f64(figures.timing.total)),
                human::duration(figures.timing.blackout),
                human::duration(figures.processor_time),
                match figures.ram_identical {
                    Some(true) => "identical",
                    Some(false) => "DIFFERS",
                    None => "not compared",
                }
                .to_owned(),
            ],
            None if entry.unfinished => vec![entry.contender.to_string(), "unfinished".to_owned()],
            None => vec![entry.contender.to_string(), "failed".to_owned()],
        });
        writeln!(
            out,
            "{}",
            human::table(&["way", "total", "speed", "blackout", "CPU", "RAM"], rows)
        )?;
        let mut errors =
            self.ways.iter().filter_map(|entry| Some((entry.contender, entry.error.as_ref()?)));
        errors.try_for_each(|(name, error)| writeln!(out, "\n{name}: {error}"))
    }
}
