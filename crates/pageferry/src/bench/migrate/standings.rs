//! The figures of a race, for people and as JSON.

use std::fmt::{self, Display};
use std::time::Duration;

use clap::ValueEnum;
use serde::Serialize;

use super::ways::{Lap, Way};
use crate::lab::{Backing, Mix};
use crate::output::{self, human};

#[derive(Debug, Serialize)]
pub(super) struct Standings {
    pub qemu: String,
    pub ram_bytes: u64,
    pub backing: Backing,
    pub cold: bool,
    pub mix: Mix,
    pub dirty_bytes_per_second: u64,
    pub encrypted: bool,
    pub rounds: u32,
    pub ways: Vec<Entry>,
}

#[derive(Debug, Serialize)]
pub(super) struct Entry {
    way: Way,
    #[serde(flatten)]
    figures: Option<Medians>,
    error: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
struct Medians {
    #[serde(rename = "total_ms", serialize_with = "output::as_milliseconds")]
    total: Duration,
    #[serde(rename = "blackout_ms", serialize_with = "output::as_milliseconds")]
    blackout: Duration,
    #[serde(rename = "cpu_ms", serialize_with = "output::as_milliseconds")]
    processor_time: Duration,
    /// In every round, not in the median one.
    ram_identical: bool,
}

impl Entry {
    pub(super) fn new(way: Way, laps: anyhow::Result<Vec<Lap>>) -> Self {
        let figures = laps.as_ref().ok().map(|laps| {
            let median = |figure: fn(&Lap) -> Duration| {
                let mut all: Vec<_> = laps.iter().map(figure).collect();
                all.sort();
                (all[(all.len() - 1) / 2] + all[all.len() / 2]) / 2
            };
            Medians {
                total: median(|lap| lap.timing.total),
                blackout: median(|lap| lap.timing.blackout),
                processor_time: median(|lap| lap.processor_time),
                ram_identical: laps.iter().all(|lap| lap.differing_pages == 0),
            }
        });
        Self { way, figures, error: laps.err().map(|error| format!("{error:#}")) }
    }

    pub(super) fn succeeded(&self) -> bool {
        self.figures.is_some_and(|figures| figures.ram_identical)
    }

    fn name(&self) -> String {
        let value = self.way.to_possible_value().unwrap_or_default();
        if self.way == Way::BareTcp {
            return "bare TCP".into();
        }
        format!("{} {}", if self.way.is_ours() { "pageferry" } else { "QEMU" }, value.get_name())
    }
}

impl Display for Standings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, pages, Mix { zero, files, random }) =
            (human::size(self.ram_bytes), self.backing.description(), self.mix);
        let (cold, dirty) = (
            if self.cold { " not faulted in" } else { "" },
            human::rate(self.dirty_bytes_per_second as f64),
        );
        writeln!(
            out,
            "Guest: {size} on {pages}{cold}, zero:files:random {zero}:{files}:{random}, dirtying {dirty}."
        )?;
        let key = if self.encrypted { "encrypted" } else { "in clear" };
        writeln!(
            out,
            "QEMU {} over loopback; pageferry on its soft device, {key}. Median of {}.\n",
            self.qemu, self.rounds
        )?;

        let first = self.ways.iter().find_map(|entry| entry.figures).map(|figures| figures.total);
        let rows = self.ways.iter().map(|entry| match entry.figures.zip(first) {
            Some((figures, first)) => vec![
                entry.name(),
                human::duration(figures.total),
                format!("{:.2}x", first.div_duration_f64(figures.total)),
                human::duration(figures.blackout),
                human::duration(figures.processor_time),
                if figures.ram_identical { "identical" } else { "DIFFERS" }.to_owned(),
            ],
            None => vec![entry.name(), "failed".to_owned()],
        });
        writeln!(
            out,
            "{}",
            output::table(&["way", "total", "speed", "blackout", "CPU", "RAM"], rows)
        )?;
        let mut errors =
            self.ways.iter().filter_map(|entry| Some((entry.name(), entry.error.as_ref()?)));
        errors.try_for_each(|(name, error)| writeln!(out, "\n{name}: {error}"))
    }
}
