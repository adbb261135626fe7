//! The figures as a table and as JSON.

use std::fmt;
use std::time::Duration;

use pageferry_units::human::{self, table};
use serde::Serialize;

use super::ways::{TcpSettings, Way};

/// What one round gives.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub(super) enum Figures {
    /// Of a stream of messages.
    Bandwidth { bytes_per_second: f64, messages_per_second: f64 },
    /// Of whole round trips. perftest prints half of one for Writes and Sends.
    Latency { median_seconds: f64, p99_seconds: f64 },
}

impl Figures {
    pub(super) fn of_stream(messages: usize, size: usize, took: Duration) -> Self {
        let messages_per_second = messages as f64 / took.as_secs_f64();
        Self::Bandwidth { bytes_per_second: messages_per_second * size as f64, messages_per_second }
    }

    pub(super) fn of_trips(mut trips: Vec<Duration>) -> Self {
        trips.sort_unstable();
        let percentile = |percent: usize| trips[trips.len() * percent / 100].as_secs_f64();
        Self::Latency { median_seconds: percentile(50), p99_seconds: percentile(99) }
    }

    /// The figure by which rounds and ways are compared.
    fn headline(self) -> f64 {
        match self {
            Self::Bandwidth { bytes_per_second, .. } => bytes_per_second,
            Self::Latency { median_seconds, .. } => median_seconds,
        }
    }
}

/// The median round of each way, for each size.
#[derive(Serialize)]
pub struct Report {
    pub(super) device: String,
    pub(super) transport: String,
    /// Only the soft device has them.
    pub(super) lanes: Option<u8>,
    pub(super) tcp_congestion_control: String,
    pub(super) rows: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    size_bytes: u64,
    #[serde(flatten)]
    way: Way,
    #[serde(flatten)]
    figures: Figures,
    ratio_to_best_tcp: f64,
}

/// The rows for the rounds of every way at one size.
pub(super) fn rows(size: usize, results: Vec<(Way, Vec<Figures>)>) -> Vec<Row> {
    let median = |(way, mut rounds): (Way, Vec<Figures>)| {
        rounds.sort_by(|a, b| a.headline().total_cmp(&b.headline()));
        (way, rounds[rounds.len() / 2])
    };
    let medians: Vec<_> = results.into_iter().map(median).collect();
    let row = |&(way, figures): &(Way, Figures)| {
        let (Way::Rdma { wait, .. } | Way::Tcp(TcpSettings { wait, .. })) = way;
        let best = medians.iter().fold(f64::NAN, |best, rival| match *rival {
            (Way::Tcp(_), Figures::Bandwidth { bytes_per_second, .. }) => {
                best.max(bytes_per_second)
            }
            // A round trip is compared only with TCP that waits in the same way.
            (Way::Tcp(tcp), latency) if tcp.wait == wait => best.min(latency.headline()),
            _ => best,
        });
        Row { size_bytes: size as u64, way, figures, ratio_to_best_tcp: figures.headline() / best }
    };
    medians.iter().map(row).collect()
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match *self {
            Self::Rdma { operation, wait } => format!("{operation:?}, {wait:?}"),
            Self::Tcp(TcpSettings { streams, nodelay, wait }) => {
                format!("tcp x{streams}{}, {wait:?}", if nodelay { " nodelay" } else { "" })
            }
        };
        f.write_str(&name.to_lowercase())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, transport, tcp_congestion_control, .. } = self;
        let lanes = self.lanes.map(|lanes| format!(", lanes: {lanes}")).unwrap_or_default();
        writeln!(f, "{device} ({transport}{lanes}) beside TCP ({tcp_congestion_control})\n")?;
        let cells = |row: &Row| {
            let [first, second] = match row.figures {
                Figures::Bandwidth { bytes_per_second, messages_per_second } => {
                    [human::rate(bytes_per_second), format!("{messages_per_second:.0}")]
                }
                Figures::Latency { median_seconds, p99_seconds } => {
                    [median_seconds, p99_seconds].map(Duration::from_secs_f64).map(human::duration)
                }
            };
            let ratio = format!("{:.2}x", row.ratio_to_best_tcp);
            vec![row.way.to_string(), human::size(row.size_bytes), first, second, ratio]
        };
        let header = match self.rows.first().map(|row| row.figures) {
            Some(Figures::Latency { .. }) => {
                ["way", "size", "round trip", "99th percentile", "of best TCP"]
            }
            _ => ["way", "size", "bandwidth", "messages/s", "of best TCP"],
        };
        writeln!(f, "{}", table(&header, self.rows.iter().map(cells)))
    }
}
