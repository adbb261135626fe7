//! `pageferry bench migrate`: moves the same guest in several ways and compares them.

mod bare_tcp;
mod engine;
mod hosts;
mod standings;
mod ways;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};

pub use ways::Way;

use crate::exit::{Exit, UsageError};
use crate::input;
use crate::interrupt::Interrupt;
use crate::lab::{self, Backing, Block, Machine, Mix, Qemu};
use crate::output::{Format, human};
use standings::{Entry, Standings};
use ways::Course;

const MIB: u64 = 1 << 20;
const SMALLEST_GUEST: u64 = 16 * MIB;

/// The arguments of `pageferry bench migrate`.
#[derive(Debug, clap::Parser)]
pub struct Args {
    /// The ways to compare; speeds are relative to the first
    #[arg(value_name = "WAY", value_delimiter = ',', default_values = ["tcp", "multifd", "rdma", "rdma-pin-all", "engine"])]
    pub ways: Vec<Way>,
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", env = "PAGEFERRY_QEMU", default_value = lab::DEFAULT_QEMU)]
    pub qemu: PathBuf,
    /// The guest's RAM
    #[arg(long, visible_alias = "mem", default_value = "2GiB", value_parser = ram_size)]
    pub size: u64,
    /// The pages behind it [default: 2m if enough are free, else thp]
    #[arg(long, ignore_case = true)]
    pub backing: Option<Backing>,
    /// Do not fault RAM in beforehand
    #[arg(long)]
    pub cold: bool,
    /// The weights of its content
    #[arg(long, value_name = "ZERO:FILES:RANDOM", default_value = "1:1:1")]
    pub mix: Mix,
    /// How fast the guest dirties pages, such as 200MiB/s, rounded up to a MiB/s [default: it idles]
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    pub dirty: Option<u64>,
    /// The memory in which it does so, at most 3 GiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = working_set)]
    pub working_set: u64,
    /// QEMU's downtime limit
    #[arg(long, value_name = "TIME", default_value = "30ms", value_parser = crate::migrate::downtime)]
    pub max_downtime: Duration,
    /// When a migration counts as not converging
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = input::duration)]
    pub timeout: Duration,
    /// Connections for the multifd ways and bare-tcp [default: one for each processor, from 2 to 8]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..))]
    pub channels: Option<u8>,
    /// Migrations by each way, taken in turns
    #[arg(long, value_name = "COUNT", default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Encrypt the rdma ways and the engine with this key from `pageferry keygen`
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// How to print the result.
    #[command(flatten)]
    pub format: Format,
}

/// Runs the race and prints the standings. Fails if any way fails or changes a byte.
pub fn run(args: &Args) -> anyhow::Result<Exit> {
    let course = course(args)?;
    let smallest =
        Machine::new(course.machine.qemu.clone(), Block::new(SMALLEST_GUEST, Backing::Thp));
    let version = Qemu::source(&smallest, &[])?.monitor.version();

    let style = ProgressStyle::with_template("{bar:30} migration {pos} of {len}")?;
    let bar = ProgressBar::new(u64::from(args.rounds) * args.ways.len() as u64).with_style(style);
    let mut results: Vec<anyhow::Result<Vec<_>>> =
        args.ways.iter().map(|_| Ok(Vec::new())).collect();
    for _ in 0..args.rounds {
        for (way, result) in args.ways.iter().zip(&mut results) {
            bar.inc(1);
            if let Ok(laps) = result
                && let Err(error) = way.run(&course).map(|lap| laps.push(lap))
            {
                *result = Err(error);
            }
            if course.interrupt.happened() {
                return Ok(Exit::Interrupted);
            }
        }
    }
    bar.finish_and_clear();

    let standings = Standings {
        qemu: version.to_string(),
        ram_bytes: args.size,
        backing: course.machine.blocks[0].backing,
        cold: args.cold,
        mix: args.mix,
        dirty_bytes_per_second: course.machine.dirty_rate,
        encrypted: args.key.is_some(),
        rounds: args.rounds,
        ways: args.ways.iter().zip(results).map(|(&way, laps)| Entry::new(way, laps)).collect(),
    };
    args.format.print(&standings)?;
    Ok(if standings.ways.iter().all(Entry::succeeded) { Exit::Done } else { Exit::Failed })
}

fn course(args: &Args) -> anyhow::Result<Course> {
    let processors =
        std::thread::available_parallelism().map_or(2, |count| count.get().clamp(2, 8));
    let machine = Machine {
        preallocate: !args.cold,
        dirty_rate: args.dirty.unwrap_or(0).min(1 << 40).next_multiple_of(MIB),
        working_set: args.working_set,
        ..Machine::new(lab::find_qemu(&args.qemu)?, Block::new(args.size, backing(args)?))
    };
    Ok(Course {
        machine,
        mix: args.mix,
        max_downtime: args.max_downtime,
        timeout: args.timeout,
        channels: args.channels.unwrap_or(u8::try_from(processors)?),
        key: args.key.clone(),
        interrupt: Interrupt::catch()?,
    })
}

/// The backing that was asked for, or the best to be had, once it is sure to hold both guests.
fn backing(args: &Args) -> anyhow::Result<Backing> {
    let both = args.size.saturating_mul(2);
    let huge = args.size.is_multiple_of(2 * MIB) && Backing::Huge2M.has_room_for(both);
    let backing = args.backing.unwrap_or(if huge { Backing::Huge2M } else { Backing::Thp });
    let (needed, pages) = (human::size(both), backing.description());
    if let Some(page) = backing.huge_page_size() {
        ensure!(
            args.size.is_multiple_of(page),
            UsageError(format!("--size must be a whole number of {pages}"))
        );
        ensure!(
            backing.has_room_for(both),
            "two guests need {} free {pages}; add them to /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages",
            both / page,
            page >> 10
        );
    } else if let Some(available) = available_memory() {
        ensure!(
            both <= available,
            "two guests need {needed} of memory, and {} is available",
            human::size(available)
        );
    }
    Ok(backing)
}

/// What the kernel says can be allocated without swapping.
pub(crate) fn available_memory() -> Option<u64> {
    let table = std::fs::read_to_string("/proc/meminfo").ok()?;
    input::size(table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?).ok()
}

fn ram_size(text: &str) -> Result<u64, UsageError> {
    let size =
        Some(input::size(text)?).filter(|size| *size >= SMALLEST_GUEST && size.is_multiple_of(MIB));
    size.ok_or_else(|| {
        UsageError(
            "a guest needs a whole number of MiB, at least 16; write it like 512M or 2G".into(),
        )
    })
}

fn working_set(text: &str) -> Result<u64, UsageError> {
    let size = Some(input::size(text)?).filter(|size| (MIB..=3 << 30).contains(size));
    size.ok_or_else(|| UsageError("the working set must be from 1M to 3G".into()))
}
