//! `pageferry bench migrate`: moves the same guest in several ways and compares them.

mod course;
mod engine;
mod heat;
mod hosts;
mod limits;
mod qemu;
mod relay;
mod standings;
mod ways;

use std::path::PathBuf;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::exit::{Exit, UsageError};
use crate::input;
use crate::lab::guest::{PAGE, Pattern};
use crate::lab::{self, Backing, Mix};
use crate::output::Format;
use course::{Course, MIB};
use standings::{Entry, Standings};
use ways::{Contender, Way};

/// The arguments of `pageferry bench migrate`.
#[derive(Debug, clap::Parser)]
pub struct Args {
    /// The ways to compare; speeds are relative to the first
    #[arg(value_name = "WAY", value_delimiter = ',', default_values = ["tcp", "multifd", "rdma", "rdma-pin-all", "engine"])]
    ways: Vec<Way>,
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", env = "PAGEFERRY_QEMU", default_value = lab::DEFAULT_QEMU)]
    qemu: PathBuf,
    /// The guest's RAM
    #[arg(long, visible_alias = "mem", default_value = "2GiB", value_parser = ram_size)]
    size: u64,
    /// The pages behind it [default: 2m if enough are free, else thp]
    #[arg(long, ignore_case = true)]
    backing: Option<Backing>,
    /// Do not fault RAM in beforehand
    #[arg(long)]
    cold: bool,
    /// The weights of its content
    #[arg(long, value_name = "ZERO:FILES:RANDOM", default_value = "1:1:1")]
    mix: Mix,
    /// Take its size and content from this dump of a guest's RAM, as by QEMU's `pmemsave`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["size", "mix"])]
    image: Option<PathBuf>,
    /// How fast the guest dirties pages, such as 200MiB/s, rounded up to a MiB/s [default: it idles]
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    dirty: Option<u64>,
    /// The memory in which it does so, at most 3 GiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = working_set)]
    working_set: u64,
    /// The order in which it does so
    #[arg(long, default_value = "scattered", ignore_case = true)]
    pattern: Pattern,
    /// How much of each such page it rewrites: a power of two from 4B to 4K
    #[arg(long, value_name = "SIZE", default_value = "4B", value_parser = write_len)]
    write_size: u64,
    /// Run this guest of --size in place of ours: a stream that the same QEMU has saved, of a PC with one serial
    /// port and the memory backend `ram0`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "mix", "dirty", "working_set", "pattern", "write_size"])]
    saved: Option<PathBuf>,
    /// Migrate over a simulated link of this speed, such as 500Mbit
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    link_rate: Option<u64>,
    /// Migrate over a simulated link with this round trip, such as 30ms
    #[arg(long, value_name = "TIME", value_parser = input::duration)]
    round_trip: Option<Duration>,
    /// The downtime limit; `command` keeps its default of 30ms unless this is longer
    #[arg(long, value_name = "TIME", default_value = "30ms", value_parser = crate::migrate::downtime)]
    max_downtime: Duration,
    /// When a migration counts as not converging
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = input::duration)]
    timeout: Duration,
    /// Connections or threads of the multifd ways and the limits; each count is a way of its own
    /// [default: one for each processor, from 2 to 8]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..))]
    channels: Vec<u8>,
    /// Move this many guests at the same time, and report the slowest
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=64))]
    at_once: u8,
    /// Migrations by each way, taken in turns
    #[arg(long, value_name = "COUNT", default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Compare the two RAMs in the first round only
    #[arg(long)]
    compare_once: bool,
    /// Encrypt pageferry's ways with this key from `pageferry keygen`
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// How to print the result.
    #[command(flatten)]
    format: Format,
}

impl Args {
    /// A race of `pageferry demo`, with the arguments in `line`.
    pub(crate) fn demo(line: &str, qemu: PathBuf, size: u64, format: Format) -> Self {
        let words = ["demo"].into_iter().chain(line.split(' '));
        Self { qemu, size, format, ..clap::Parser::parse_from(words) }
    }
}

/// Runs the race and prints the standings. Fails if any way fails or changes a byte, or one of ours does not finish.
pub fn run(args: &Args) -> anyhow::Result<Exit> {
    let course = Course::new(args)?;
    let contenders = Contender::all(&args.ways, &args.channels);
    let style = ProgressStyle::with_template("{bar:30} migration {pos} of {len}")?;
    let bar = ProgressBar::new(u64::from(args.rounds) * contenders.len() as u64).with_style(style);
    let mut results: Vec<anyhow::Result<Vec<_>>> =
        contenders.iter().map(|_| Ok(Vec::new())).collect();
    for round in 0..args.rounds {
        let compare = round == 0 || !args.compare_once;
        for (contender, result) in contenders.iter().zip(&mut results) {
            bar.inc(1);
            if let Ok(laps) = result {
                match heat::run(args.at_once, compare, |track| contender.run(&course, track)) {
                    Ok(lap) => laps.push(lap),
                    Err(error) => *result = Err(error),
                }
            }
            if course.interrupt.happened() {
                return Ok(Exit::Interrupted);
            }
        }
    }
    bar.finish_and_clear();

    let standings = Standings {
        qemu: course.qemu_version.to_string(),
        ram_bytes: course.machine.ram_size(),
        backing: course.machine.blocks[0].backing,
        cold: args.cold,
        mix: (args.image.is_none() && args.saved.is_none()).then_some(args.mix),
        saved: args.saved.is_some(),
        dirty_bytes_per_second: course.machine.dirty_rate,
        pattern: args.pattern,
        write_bytes: args.write_size,
        link_bytes_per_second: args.link_rate,
        round_trip_ms: args.round_trip.map(crate::output::milliseconds),
        at_once: args.at_once,
        encrypted: args.key.is_some(),
        rounds: args.rounds,
        ways: contenders
            .into_iter()
            .zip(results)
            .map(|(who, laps)| Entry::new(who, laps))
            .collect(),
    };
    args.format.print(&standings)?;
    Ok(if standings.ways.iter().all(Entry::succeeded) { Exit::Done } else { Exit::Failed })
}

fn ram_size(text: &str) -> Result<u64, UsageError> {
    let advice = "a guest needs a whole number of MiB, at least 16; write it like 512M or 2G";
    Some(input::size(text)?).filter(course::is_ram_size).ok_or_else(|| UsageError(advice.into()))
}

fn write_len(text: &str) -> Result<u64, UsageError> {
    let size =
        Some(input::size(text)?).filter(|size| (4..=PAGE).contains(size) && size.is_power_of_two());
    size.ok_or_else(|| UsageError("a write must be a power of two from 4B to 4K".into()))
}

fn working_set(text: &str) -> Result<u64, UsageError> {
    let size = Some(input::size(text)?).filter(|size| (MIB..=3 << 30).contains(size));
    size.ok_or_else(|| UsageError("the working set must be from 1M to 3G".into()))
}
