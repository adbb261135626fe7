//! The figures as a table and as JSON.

use std::fmt;
use std::time::Duration;

use pageferry_units::human::{self, table};
use pageferry_verbs::DeviceAttributes;
use serde::Serialize;

use super::ways::{TcpSettings, Way};

/// What one round gives.
pub(super) trait Figures: Copy + Serialize {
    const HEADER: [&str; 2];
    /// Whether a way is compared only with TCP that waits as it does.
    const BY_WAIT: bool;

    /// The figure by which rounds and ways are compared.
    fn headline(&self) -> f64;
    fn better(a: f64, b: f64) -> f64;
    fn cells(&self) -> [String; 2];
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Bandwidth {
    bytes_per_second: f64,
    messages_per_second: f64,
}

impl Bandwidth {
    pub(super) fn of(messages: usize, size: usize, took: Duration) -> Self {
        let messages_per_second = messages as f64 / took.as_secs_f64();
        Self { bytes_per_second: messages_per_second * size as f64, messages_per_second }
    }
}

impl Figures for Bandwidth {
    const HEADER: [&str; 2] = ["bandwidth", "messages/s"];
    const BY_WAIT: bool = false;

    fn headline(&self) -> f64 {
        self.bytes_per_second
    }

    fn better(a: f64, b: f64) -> f64 {
        a.max(b)
    }

    fn cells(&self) -> [String; 2] {
        [human::rate(self.bytes_per_second), format!("{:.0}", self.messages_per_second)]
    }
}

/// Of whole round trips. perftest prints half of one for Writes and Sends.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Latency {
    median_seconds: f64,
    p99_seconds: f64,
}

impl Latency {
    pub(super) fn of(mut trips: Vec<Duration>) -> Self {
        trips.sort_unstable();
        let percentile = |percent: usize| trips[trips.len() * percent / 100].as_secs_f64();
        Self { median_seconds: percentile(50), p99_seconds: percentile(99) }
    }
}

impl Figures for Latency {
    const HEADER: [&str; 2] = ["round trip", "99th percentile"];
    const BY_WAIT: bool = true;

    fn headline(&self) -> f64 {
        self.median_seconds
    }

    fn better(a: f64, b: f64) -> f64 {
        a.min(b)
    }

    fn cells(&self) -> [String; 2] {
        [self.median_seconds, self.p99_seconds].map(Duration::from_secs_f64).map(human::duration)
    }
}

#[derive(Serialize)]
pub(super) struct Report<F> {
    device: String,
    transport: String,
    /// Only the soft device has them.
    lanes: Option<u8>,
    tcp_congestion_control: String,
    rows: Vec<Row<F>>,
}

#[derive(Serialize)]
struct Row<F> {
    size_bytes: u64,
    #[serde(flatten)]
    way: Way,
    /// Of the median round.
    #[serde(flatten)]
    figures: F,
    ratio_to_best_tcp: f64,
}

impl<F: Figures> Report<F> {
    pub(super) fn new(device: &DeviceAttributes, lanes: u8, congestion_control: String) -> Self {
        Self {
            device: device.name.clone(),
            transport: device.transport.to_string(),
            lanes: (!device.pins()).then_some(lanes),
            tcp_congestion_control: congestion_control,
            rows: Vec::new(),
        }
    }

    /// Takes the rounds of every way at one size.
    pub(super) fn add(&mut self, size: usize, results: Vec<(Way, Vec<F>)>) {
        let median = |(way, mut rounds): (Way, Vec<F>)| {
            rounds.sort_by(|a, b| a.headline().total_cmp(&b.headline()));
            (way, rounds[rounds.len() / 2])
        };
        let medians: Vec<_> = results.into_iter().map(median).collect();
        for &(way, figures) in &medians {
            let (Way::Rdma { wait, .. } | Way::Tcp(TcpSettings { wait, .. })) = way;
            let rivals = medians.iter().filter(
                |(rival, _)| matches!(rival, Way::Tcp(tcp) if !F::BY_WAIT || tcp.wait == wait),
            );
            let best = rivals.map(|(_, rival)| rival.headline()).fold(f64::NAN, F::better);
            let ratio_to_best_tcp = figures.headline() / best;
            self.rows.push(Row { size_bytes: size as u64, way, figures, ratio_to_best_tcp });
        }
    }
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

impl<F: Figures> fmt::Display for Report<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, transport, tcp_congestion_control, .. } = self;
        let lanes = self.lanes.map(|lanes| format!(", lanes: {lanes}")).unwrap_or_default();
        writeln!(f, "{device} ({transport}{lanes}) beside TCP ({tcp_congestion_control})\n")?;
        let cells = |row: &Row<F>| {
            let ([first, second], ratio) = (row.figures.cells(), row.ratio_to_best_tcp);
            let size = human::size(row.size_bytes);
            vec![row.way.to_string(), size, first, second, format!("{ratio:.2}x")]
        };
        let header = ["way", "size", F::HEADER[0], F::HEADER[1], "of best TCP"];
        writeln!(f, "{}", table(&header, self.rows.iter().map(cells)))
    }
}
