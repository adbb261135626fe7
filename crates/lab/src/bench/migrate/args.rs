//! The settings of a race.

use std::path::PathBuf;
use std::time::Duration;

use pageferry_units::input::{self, UsageError};

use super::ways::Way;
use crate::guest::{PAGE, Pattern};
use crate::{Backing, DEFAULT_QEMU, Mix, available_memory};

pub(super) const MIB: u64 = 1 << 20;
pub(super) const SMALLEST_GUEST: u64 = 16 * MIB;

/// The arguments of `pageferry bench migrate`.
#[derive(Debug, clap::Parser)]
pub struct Args {
    /// The ways to compare; speeds are relative to the first
    #[arg(value_name = "WAY", value_delimiter = ',', default_values = ["tcp", "multifd", "rdma", "rdma-pin-all", "engine"])]
    pub(super) ways: Vec<Way>,
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", env = "PAGEFERRY_QEMU", default_value = DEFAULT_QEMU)]
    pub(super) qemu: PathBuf,
    /// The guest's RAM
    #[arg(long, visible_alias = "mem", default_value = "2GiB", value_parser = ram_size)]
    pub(super) size: u64,
    /// The pages behind it [default: 2m if enough are free, else thp]
    #[arg(long, ignore_case = true)]
    pub(super) backing: Option<Backing>,
    /// Do not fault RAM in beforehand
    #[arg(long)]
    pub(super) cold: bool,
    /// The weights of its content
    #[arg(long, value_name = "ZERO:FILES:RANDOM", default_value = "1:1:1")]
    pub(super) mix: Mix,
    /// Take its size and content from this dump of a guest's RAM, as by QEMU's `pmemsave`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["size", "mix"])]
    pub(super) image: Option<PathBuf>,
    /// How fast the guest dirties pages, such as 200MiB/s, rounded up to a MiB/s [default: it idles]
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    pub(super) dirty: Option<u64>,
    /// The memory in which it does so, at most 3 GiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = working_set)]
    pub(super) working_set: u64,
    /// The order in which it does so
    #[arg(long, default_value = "scattered", ignore_case = true)]
    pub(super) pattern: Pattern,
    /// How much of each such page it rewrites: a power of two from 4B to 4K
    #[arg(long, value_name = "SIZE", default_value = "4B", value_parser = write_len)]
    pub(super) write_size: u64,
    /// Run this guest of --size in place of ours: a stream that the same QEMU has saved, of a PC with one serial
    /// port and the memory backend `ram0`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "mix", "dirty", "working_set", "pattern", "write_size"])]
    pub(super) saved: Option<PathBuf>,
    /// Migrate over a simulated link of this speed, such as 500Mbit
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    pub(super) link_rate: Option<u64>,
    /// Migrate over a simulated link with this round trip, such as 30ms
    #[arg(long, value_name = "TIME", value_parser = input::duration)]
    pub(super) round_trip: Option<Duration>,
    /// The downtime limit; `command` keeps its default of 30ms unless this is longer
    #[arg(long, value_name = "TIME", default_value = "30ms", value_parser = pageferry_qemu::migrate::downtime)]
    pub(super) max_downtime: Duration,
    /// When a migration counts as not converging
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = input::duration)]
    pub(super) timeout: Duration,
    /// Connections or threads of the multifd ways and the limits; each count is a way of its own
    /// [default: one for each processor, from 2 to 8]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..))]
    pub(super) channels: Vec<u8>,
    /// Move this many guests at the same time, and report the slowest
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub(super) at_once: u8,
    /// Migrations by each way, taken in turns
    #[arg(long, value_name = "COUNT", default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) rounds: u32,
    /// Compare the two RAMs in the first round only
    #[arg(long)]
    pub(super) compare_once: bool,
    /// Encrypt pageferry's ways with this key from `pageferry keygen`
    #[arg(long, value_name = "FILE")]
    pub(super) key: Option<PathBuf>,
}

impl Args {
    /// The race that `pageferry demo` runs, with a guest that suits this host.
    pub fn demo(qemu: PathBuf) -> Self {
        // Two guests, and as much again for everything else.
        let room = available_memory().map_or(u64::MAX, |bytes| bytes / 4);
        let size = 1 << room.clamp(64 * MIB, 1024 * MIB).ilog2();
        let line = "demo --dirty=16MiB/s --max-downtime=5ms tcp multifd rdma-pin-all";
        Self { qemu, size, ..clap::Parser::parse_from(line.split(' ')) }
    }

    /// The demo's second race: a guest that dirties memory faster than its link can carry it.
    pub fn busy_demo(qemu: PathBuf) -> Self {
        let line = "demo --size=64M --dirty=100MiB/s --write-size=64B --working-set=32M --link-rate=300Mbit \
            --max-downtime=100ms --timeout=12s --rounds=1 multifd-zstd xbzrle rdma-pin-all";
        Self { qemu, ..clap::Parser::parse_from(line.split(' ')) }
    }
}

pub(super) fn is_ram_size(size: &u64) -> bool {
    *size >= SMALLEST_GUEST && size.is_multiple_of(MIB)
}

fn ram_size(text: &str) -> Result<u64, UsageError> {
    let advice = "a guest needs a whole number of MiB, at least 16; write it like 512M or 2G";
    Some(input::size(text)?).filter(is_ram_size).ok_or_else(|| UsageError(advice.into()))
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
