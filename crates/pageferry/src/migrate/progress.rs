//! How far the copy has come: as a bar, as JSON lines, and afterwards as a plot.

use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::side::MigrationInfo;
use crate::output::plot::{self, Axis, Line, Panel};
use crate::output::{self, human};

const MIB: f64 = (1 << 20) as f64;
/// Under a bandwidth limit QEMU sends in bursts, one every 100 ms.
const RATE_WINDOW: Duration = Duration::from_millis(300);

/// How progress is shown on standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Style {
    /// A bar, if standard error is a terminal
    Bar,
    /// One JSON object a line
    Json,
    /// Not at all
    None,
}

/// The state of the copy at one moment.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Sample {
    #[serde(rename = "elapsed_ms", serialize_with = "output::as_milliseconds")]
    pub elapsed: Duration,
    pub pass: u64,
    pub ram_bytes: u64,
    pub remaining_bytes: u64,
    pub transferred_bytes: u64,
    pub bytes_per_second: f64,
    pub dirty_bytes_per_second: u64,
    pub throttle_percent: u64,
}

pub(super) struct Progress {
    style: Style,
    bar: ProgressBar,
    pub samples: Vec<Sample>,
}

impl Progress {
    pub(super) fn new(style: Style) -> Self {
        let bar =
            if style == Style::Bar { ProgressBar::no_length() } else { ProgressBar::hidden() };
        bar.set_style(
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid"),
        );
        Self { style, bar, samples: Vec::new() }
    }

    pub(super) fn record(&mut self, elapsed: Duration, info: &MigrationInfo) {
        let before = self.samples.iter().rfind(|sample| sample.elapsed + RATE_WINDOW <= elapsed);
        let (ram, before) = (&info.ram, before.cloned().unwrap_or_default());
        let sent = ram.transferred.saturating_sub(before.transferred_bytes);
        let sample = Sample {
            elapsed,
            pass: ram.dirty_sync_count,
            ram_bytes: ram.total,
            remaining_bytes: ram.remaining,
            transferred_bytes: ram.transferred,
            bytes_per_second: (sent as f64 / (elapsed - before.elapsed).as_secs_f64()).round(),
            dirty_bytes_per_second: ram.dirty_pages_rate.saturating_mul(ram.page_size),
            throttle_percent: info.cpu_throttle_percentage,
        };
        self.show(&sample);
        self.samples.push(sample);
    }

    fn show(&self, sample: &Sample) {
        if self.style == Style::Json {
            return output::note(
                serde_json::to_string(sample).expect("a sample holds only numbers"),
            );
        }
        let (left, rate) =
            (human::size(sample.remaining_bytes), human::rate(sample.bytes_per_second));
        let throttle = match sample.throttle_percent {
            0 => String::new(),
            percent => format!(", guest slowed by {percent}%"),
        };
        self.bar.set_length(sample.ram_bytes);
        self.bar.set_position(sample.ram_bytes.saturating_sub(sample.remaining_bytes));
        self.bar.set_message(format!("pass {}, {left:>8} left, {rate:>10}{throttle}", sample.pass));
    }

    pub(super) fn finish(self) -> Vec<Sample> {
        self.bar.finish_and_clear();
        self.samples
    }
}

/// Plots remaining memory and throughput over time.
pub(super) fn save_plot(path: &Path, samples: &[Sample]) -> anyhow::Result<()> {
    let start = Sample {
        remaining_bytes: samples.first().map_or(0, |first| first.ram_bytes),
        ..Sample::default()
    };
    let panel = |title: &str, unit, value: fn(&Sample) -> f64| {
        let points = [&start]
            .into_iter()
            .chain(samples)
            .map(|at| (at.elapsed.as_secs_f64(), value(at) / MIB));
        let lines = vec![Line { name: title.to_owned(), points: points.collect() }];
        Panel { title: title.to_owned(), x: Axis::linear("seconds"), y: Axis::linear(unit), lines }
    };
    let remaining = panel("Remaining memory", "MiB", |sample| sample.remaining_bytes as f64);
    plot::save(path, &[remaining, panel("Throughput", "MiB/s", |sample| sample.bytes_per_second)])
}
