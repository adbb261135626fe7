//! `pageferry bench bandwidth` and `bench latency`: one connection of the Rust API, beside bare TCP.
//!
//! Both ends are in this process. Every round makes a new connection, moves random bytes, and
//! checks what arrived. The ways take turns, so that a change of load hits them all.

mod rdma;
mod report;
mod round;
mod tcp;
mod ways;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use pageferry_units::human;
use pageferry_units::input::{self, UsageError};
use pageferry_verbs::{Device, SoftConfig};

use self::report::Figures;
pub use self::report::Report;
use self::round::Round;
use self::ways::{TcpSettings, Verb, Wait, Way};
use super::device;

const LARGEST_MESSAGE: usize = 256 << 20;
/// A stream of messages cycles through this much memory at each end, or through one message.
const WINDOW: usize = 4 << 20;

/// The arguments of `bench bandwidth` and `bench latency`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// auto, soft, nic, or a NIC's name
    #[arg(long, default_value = "auto")]
    device: String,
    /// An IP address of the NIC; the soft device uses loopback
    #[arg(long)]
    address: Option<IpAddr>,
    /// What to post
    #[arg(long, value_delimiter = ',', default_value = "write,read,send")]
    operations: Vec<Verb>,
    /// Sizes of message [default: 64,4K,64K,1M for bandwidth, 8,4K,64K for latency]
    #[arg(long, value_delimiter = ',', value_parser = message_size)]
    sizes: Vec<usize>,
    /// How an end waits for the other [default: sleep for bandwidth, both for latency]
    #[arg(long, value_delimiter = ',')]
    wait: Vec<Wait>,
    /// The soft device's lanes, and TCP's streams [default: by the number of cores]
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..=16))]
    lanes: Option<u8>,
    /// Encrypt the soft device's traffic with this key file; TCP stays in clear
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The length of one measurement
    #[arg(long, default_value = "250ms", value_parser = input::duration)]
    time: Duration,
    /// Measurements behind each median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
}

fn message_size(text: &str) -> Result<usize, UsageError> {
    let bytes = usize::try_from(input::size(text)?).ok();
    bytes.filter(|bytes| (1..=LARGEST_MESSAGE).contains(bytes)).ok_or_else(|| {
        UsageError(format!("a message has from 1 B to {}", human::size(LARGEST_MESSAGE as u64)))
    })
}

fn or_default<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}

/// Streams messages one way, and returns the rates.
pub fn bandwidth(args: &Args) -> anyhow::Result<Report> {
    let bench = Bench::new(args)?;
    let mut streams = vec![1, bench.lanes.max(1)];
    streams.dedup();
    let tcp = streams.into_iter().flat_map(|streams| {
        [true, false].map(|nodelay| Way::Tcp(TcpSettings { streams, nodelay, wait: Wait::Sleep }))
    });
    let ways: Vec<_> = bench.rdma_ways(&[Wait::Sleep]).chain(tcp).collect();
    let sizes = or_default(&args.sizes, &[64, 4 << 10, 64 << 10, 1 << 20]);
    bench.compare(&ways, sizes, WINDOW, |way, round| match way {
        Way::Rdma { operation, wait } => rdma::stream(operation, wait, round),
        Way::Tcp(settings) => tcp::stream(settings, round),
    })
}

/// Sends one message at a time there and back, and returns how long that takes.
pub fn latency(args: &Args) -> anyhow::Result<Report> {
    const BOTH: &[Wait] = &[Wait::Poll, Wait::Sleep];
    let bench = Bench::new(args)?;
    let tcp = |&wait| Way::Tcp(TcpSettings { streams: 1, nodelay: true, wait });
    // A Write wakes nobody, so its target can only poll.
    let possible =
        |way: &Way| !matches!(way, Way::Rdma { operation: Verb::Write, wait: Wait::Sleep });
    let mut ways: Vec<_> = bench.rdma_ways(BOTH).filter(possible).collect();
    if ways.is_empty() {
        return Err(UsageError("a Write wakes nobody: measure it with --wait poll".into()).into());
    }
    ways.extend(or_default(&args.wait, BOTH).iter().map(tcp));
    let sizes = or_default(&args.sizes, &[8, 4 << 10, 64 << 10]);
    bench.compare(&ways, sizes, 0, |way, round| match way {
        Way::Rdma { operation, wait } => rdma::ping_pong(operation, wait, round),
        Way::Tcp(settings) => tcp::ping_pong(settings, round),
    })
}

struct Bench<'a> {
    args: &'a Args,
    devices: [Device; 2],
    lanes: u8,
    ip: IpAddr,
}

impl<'a> Bench<'a> {
    fn new(args: &'a Args) -> anyhow::Result<Self> {
        let security = device::security(args.key.as_deref())?;
        let config = SoftConfig { security, lanes: args.lanes, ..SoftConfig::default() };
        let open = || device::open(&args.device, config.clone());
        let devices = [open()?, open()?];
        let device = devices[0].attributes();
        let refuse = |why| Err(UsageError(format!("{} is a NIC: {why}", device.name)).into());
        if device.pins() && args.key.is_some() {
            return refuse("it cannot encrypt, so drop --key or give --device soft");
        }
        if device.pins() && args.address.is_none() {
            return refuse("give its IP address with --address");
        }
        let ip = args.address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        Ok(Self { args, devices, lanes: config.lanes_wanted(), ip })
    }

    fn rdma_ways(&self, default: &'a [Wait]) -> impl Iterator<Item = Way> {
        let waits = or_default(&self.args.wait, default);
        let ways = move |&operation| waits.iter().map(move |&wait| Way::Rdma { operation, wait });
        self.args.operations.iter().flat_map(ways)
    }

    fn compare(
        &self,
        ways: &[Way],
        sizes: &[usize],
        window: usize,
        measure: impl Fn(Way, &Round<'_>) -> anyhow::Result<Figures>,
    ) -> anyhow::Result<Report> {
        let (time, ip, devices) = (self.args.time, self.ip, &self.devices);
        let device = devices[0].attributes();
        let mut report = Report {
            device: device.name.clone(),
            transport: device.transport.to_string(),
            lanes: (!device.pins()).then_some(self.lanes),
            tcp_congestion_control: tcp::congestion_control(ip)?,
            rows: Vec::new(),
        };
        for &size in sizes {
            // Every stream of TCP gets messages of its own.
            let streams = if window == 0 { 1 } else { self.lanes.max(1).into() };
            let mut content = vec![0; (window / size).max(streams) * size];
            fastrand::Rng::with_seed(1).fill(&mut content);
            let round = Round { content: &content, size, time, ip, devices };
            let mut results: Vec<_> = ways.iter().map(|&way| (way, Vec::new())).collect();
            for _ in 0..self.args.rounds {
                for (way, figures) in &mut results {
                    let what = || format!("{way} failed with {}", human::size(size as u64));
                    figures.push(measure(*way, &round).with_context(what)?);
                }
            }
            report.rows.extend(report::rows(size, results));
        }
        Ok(report)
    }
}
