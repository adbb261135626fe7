//! How far the copy has come: as a bar, as JSON lines, and afterwards as a plot.

use std::cell::RefCell;
use std::path::Path;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use pageferry_lab::plot::{self, Line, Panel, Scale};
use pageferry_qemu::evacuate::printable;
use pageferry_qemu::migrate::{Sample, Watcher};
use pageferry_units::human;
use serde_json::json;

use crate::output;

const MIB: f64 = (1 << 20) as f64;

/// How progress is shown on standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Style {
    /// A bar, if standard error is a terminal
    Bar,
    /// One JSON object a line
    Json,
    /// Not at all
    None,
}

/// Its bar goes when it is dropped.
pub(crate) struct Progress {
    style: Style,
    /// Its name, if it is one of several.
    guest: Option<String>,
    bar: ProgressBar,
    latest: RefCell<Sample>,
}

impl Progress {
    pub(super) fn new(style: Style) -> Self {
        let bar =
            if style == Style::Bar { ProgressBar::no_length() } else { ProgressBar::hidden() };
        bar.set_style(
            ProgressStyle::with_template("{prefix}{wide_bar} {msg}")
                .expect("the template is valid"),
        );
        Self { style, guest: None, bar, latest: RefCell::default() }
    }

    /// That of one guest among several.
    pub(crate) fn among(style: Style, bars: &MultiProgress, guest: &str) -> Self {
        let alone = Self::new(style);
        let bar = if style == Style::Bar { bars.add(alone.bar) } else { alone.bar };
        let bar = bar.with_prefix(printable(guest) + " ");
        Self { guest: Some(guest.into()), bar, ..alone }
    }
}

impl Watcher for Progress {
    fn waiting_for(&self, what: &str) {
        match self.style {
            Style::Bar => self.bar.suspend(|| output::note(format_args!("waiting for {what}"))),
            Style::Json => {
                let mut line = json!(*self.latest.borrow());
                line["waiting_for"] = what.into();
                output::note(line);
            }
            Style::None => {}
        }
    }

    fn sampled(&self, sample: &Sample) {
        self.latest.replace(sample.clone());
        if self.style == Style::Json {
            let mut line = json!(sample);
            if let Some(guest) = &self.guest {
                line["guest"] = guest.as_str().into();
            }
            return output::note(line);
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
        Panel { title: title.to_owned(), labels: ["seconds", unit], scale: Scale::Linear, lines }
    };
    let remaining = panel("Remaining memory", "MiB", |sample| sample.remaining_bytes as f64);
    plot::save(path, &[remaining, panel("Throughput", "MiB/s", |sample| sample.bytes_per_second)])
}
