//! What commands print: results to standard output, as text or JSON, and everything else to standard error.

pub mod human;
pub mod plot;

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Context;
use comfy_table::{CellAlignment, Table, presets};
use serde::{Serialize, Serializer};

/// The `--json` flag of every command that reports. Add it with `#[command(flatten)]`.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Format {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `report` to standard output: one line of JSON, or its text.
    pub fn print(self, report: &(impl Serialize + Display)) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(report)? } else { report.to_string() };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write to standard output"),
        }
    }
}

/// Prints a line to standard error. Unlike `eprintln!`, survives a terminal that has gone away.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A duration as JSON reports give it: in milliseconds, to the microsecond.
pub fn milliseconds(span: Duration) -> f64 {
    span.as_micros() as f64 / 1e3
}

/// [`milliseconds`], for `#[serde(serialize_with)]`.
pub fn as_milliseconds<S: Serializer>(span: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(milliseconds(*span))
}

/// Lays out rows under a header: the first column to the left, the others to the right.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        if index == 0 {
            column.set_padding((0, 0));
        } else {
            column.set_padding((2, 0)).set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    #[test]
    fn figures_line_up_on_the_right() {
        let rows = [vec!["tcp".into(), "0.89 s".into()], vec!["multifd".into(), "5 ms".into()]];
        assert_eq!(
            super::table(&["way", "total"], rows),
            "way       total\ntcp      0.89 s\nmultifd    5 ms"
        );
    }
}
