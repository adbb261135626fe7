//! Figures to three significant digits, with their units, and tables of them.

use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serializer;

/// A size, such as `1.50 GiB`.
pub fn size(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// A rate, such as `200 MiB/s`.
pub fn rate(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, 1024.0, &["B/s", "KiB/s", "MiB/s", "GiB/s", "TiB/s"])
}

/// A duration, such as `12.3 ms`.
pub fn duration(span: Duration) -> String {
    scaled(span.as_nanos() as f64, 1000.0, &["ns", "µs", "ms", "s"])
}

/// [`duration`], for one that is given in milliseconds.
pub fn span(milliseconds: f64) -> String {
    duration(Duration::from_secs_f64(milliseconds / 1e3))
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

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = if unit == 0 || value >= 99.95 { 0 } else { 1 + usize::from(value < 9.995) };
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(size(0), "0 B");
        assert_eq!(size(3 << 29), "1.50 GiB");
        assert_eq!(rate(200.0 * 1024.0 * 1024.0), "200 MiB/s");
        assert_eq!(duration(Duration::from_micros(12_345)), "12.3 ms");
        assert_eq!(duration(Duration::from_micros(999_900)), "1.00 s");
    }

    #[test]
    fn figures_line_up_on_the_right() {
        let rows = [vec!["tcp".into(), "0.89 s".into()], vec!["multifd".into(), "5 ms".into()]];
        assert_eq!(
            table(&["way", "total"], rows),
            "way       total\ntcp      0.89 s\nmultifd    5 ms"
        );
    }
}
