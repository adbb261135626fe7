//! The figures as a table, as JSON and as a plot.

use std::fmt;
use std::time::Duration;

use pageferry_units::human::{self, table};
use serde::Serialize;

use crate::plot::{Line, Panel, Scale};

/// The median times of each way, for each kind and size of memory.
#[derive(Serialize)]
pub struct Report {
    pub(super) device: String,
    pub(super) transport: String,
    pub(super) rows: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) memory: String,
    pub(super) size_bytes: u64,
    pub(super) way: String,
    #[serde(flatten)]
    pub(super) figures: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
}

/// Medians. The plain library says nothing of its table.
#[derive(Serialize)]
pub(super) struct Figures {
    pub(super) register_seconds: f64,
    pub(super) release_seconds: f64,
    pub(super) unpin_seconds: f64,
    pub(super) strategy: Option<String>,
    pub(super) page_bytes: Option<u64>,
    pub(super) entries: Option<usize>,
}

impl Report {
    /// Whether any way worked.
    pub fn has_figures(&self) -> bool {
        self.rows.iter().any(|row| row.figures.is_some())
    }

    /// Both times against the size, for each kind of memory.
    pub fn panels(&self) -> Vec<Panel> {
        let kinds = self.rows.chunk_by(|a, b| a.memory == b.memory);
        kinds
            .map(|rows| {
                let first_size = rows.iter().take_while(|row| row.size_bytes == rows[0].size_bytes);
                let lines = first_size.flat_map(|Row { way, .. }| {
                    let register = line(rows, way, "register", |figures| figures.register_seconds);
                    [register, line(rows, way, "release", |figures| figures.release_seconds)]
                });
                Panel {
                    title: format!("{}: {}", self.device, rows[0].memory),
                    labels: ["size, MiB", "time, ms"],
                    scale: Scale::Logarithmic,
                    lines: lines.collect(),
                }
            })
            .collect()
    }
}

fn line(rows: &[Row], way: &str, what: &str, seconds: fn(&Figures) -> f64) -> Line {
    let point = |row: &Row| {
        Some((row.size_bytes as f64 / f64::from(1 << 20), seconds(row.figures.as_ref()?) * 1e3))
    };
    let mut points: Vec<_> = rows.iter().filter(|row| row.way == way).filter_map(point).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    Line { name: format!("{way}: {what}"), points }
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let mut cells = vec![self.memory.clone(), human::size(self.size_bytes), self.way.clone()];
        let Some(figures) = &self.figures else {
            cells.push("failed".into());
            return cells;
        };
        let times = [figures.register_seconds, figures.release_seconds, figures.unpin_seconds];
        cells.extend(times.map(|seconds| human::duration(Duration::from_secs_f64(seconds))));
        cells.extend(figures.entries.map(|entries| entries.to_string()));
        cells.extend(figures.page_bytes.map(human::size));
        cells.extend(figures.strategy.clone());
        cells
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = [
            "memory", "size", "way", "register", "release", "unpinned", "entries", "page",
            "strategy",
        ];
        writeln!(f, "{} ({})\n", self.device, self.transport)?;
        writeln!(f, "{}", table(&header, self.rows.iter().map(Row::cells)))?;
        for Row { memory, size_bytes, way, error, .. } in &self.rows {
            if let Some(error) = error {
                write!(f, "\n{memory}, {}, {way}: {error}", human::size(*size_bytes))?;
            }
        }
        Ok(())
    }
}
