//! Line plots, saved as SVG.

use std::path::Path;

use anyhow::Context;
use plotters::coord::Shift;
use plotters::prelude::*;

const WIDTH: u32 = 800;
const PANEL_HEIGHT: u32 = 320;
/// Told apart by people with any common colour blindness.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];

/// One pair of axes and its lines.
#[derive(Clone, Debug)]
pub struct Panel {
    /// The caption above it.
    pub title: String,
    /// Of the horizontal and the vertical axis. They should name the units.
    pub labels: [&'static str; 2],
    /// Of both axes.
    pub scale: Scale,
    /// What is drawn. More than one line gets a legend.
    pub lines: Vec<Line>,
}

/// A named series of `(x, y)` points.
#[derive(Clone, Debug)]
pub struct Line {
    /// Its name in the legend.
    pub name: String,
    /// Its points, from left to right.
    pub points: Vec<(f64, f64)>,
}

/// How values are placed along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// From zero on.
    Linear,
    /// By powers of ten. Points at or below zero are left out.
    Logarithmic,
}

impl Scale {
    fn place(self, value: f64) -> f64 {
        if self == Self::Logarithmic { value.log10() } else { value }
    }

    fn range(self, places: impl Iterator<Item = f64> + Clone) -> std::ops::Range<f64> {
        let low = places
            .clone()
            .reduce(f64::min)
            .filter(|_| self == Self::Logarithmic)
            .unwrap_or(0.0)
            .floor();
        let high = places.fold(low, f64::max);
        low..if high > low { high + (high - low) * 0.03 } else { low + 1.0 }
    }

    fn tick(self, place: f64) -> String {
        match self {
            Self::Logarithmic if (place - place.round()).abs() > 1e-6 => String::new(),
            Self::Logarithmic => format!("{}", 10f64.powf(place.round())),
            Self::Linear => format!("{}", (place * 1e6).round() / 1e6),
        }
    }
}

/// Writes `panels`, one below the other, to an SVG file.
pub fn save(path: &Path, panels: &[Panel]) -> anyhow::Result<()> {
    let mut svg = String::new();
    {
        let height = PANEL_HEIGHT * u32::try_from(panels.len())?;
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        for (area, panel) in page.split_evenly((panels.len(), 1)).iter().zip(panels) {
            draw(area, panel)?;
        }
        page.present()?;
    }
    std::fs::write(path, svg)
        .with_context(|| format!("cannot write the plot to {}", path.display()))
}

fn draw(area: &DrawingArea<SVGBackend<'_>, Shift>, panel: &Panel) -> anyhow::Result<()> {
    let Panel { title, labels, scale, lines } = panel;
    let placed = |line: &Line| -> Vec<(f64, f64)> {
        let places = line.points.iter().map(|point| (scale.place(point.0), scale.place(point.1)));
        places.filter(|place| place.0.is_finite() && place.1.is_finite()).collect()
    };
    let all: Vec<_> = lines.iter().flat_map(placed).collect();
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(70)
        .build_cartesian_2d(
            scale.range(all.iter().map(|at| at.0)),
            scale.range(all.iter().map(|at| at.1)),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc(labels[0])
        .y_desc(labels[1])
        .x_label_formatter(&|&place| scale.tick(place))
        .y_label_formatter(&|&place| scale.tick(place))
        .draw()?;
    for (line, colour) in lines.iter().zip(COLOURS.iter().cycle()) {
        let pen = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(placed(line), pen))?
            .label(&line.name)
            .legend(move |(left, top)| PathElement::new([(left, top), (left + 20, top)], pen));
    }
    if lines.len() > 1 {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8)).draw()?;
    }
    Ok(())
}
