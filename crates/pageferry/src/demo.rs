//! `pageferry demo`: the migration benchmark, with settings that suit any machine.

use std::path::PathBuf;

use crate::bench::migrate;
use crate::exit::Exit;
use crate::output::{self, Format};

const LARGEST_GUEST: u64 = 1 << 30;
const SMALLEST_GUEST: u64 = 64 << 20;
const QUIET: &str = "--dirty=16MiB/s --max-downtime=5ms tcp multifd rdma-pin-all";
const BUSY: &str = "--dirty=100MiB/s --write-size=64B --working-set=32M --link-rate=300Mbit --max-downtime=100ms \
    --timeout=12s --rounds=1 multifd-zstd xbzrle rdma-pin-all";

/// The arguments of `pageferry demo`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", env = "PAGEFERRY_QEMU", default_value = crate::lab::DEFAULT_QEMU)]
    qemu: PathBuf,
    #[command(flatten)]
    format: Format,
}

/// Migrates a running guest by QEMU's TCP, by its multifd and by pageferry, and prints the comparison.
/// Then does the like with a busy guest on a slow link.
pub fn run(args: Args) -> anyhow::Result<Exit> {
    // Two guests, and as much again for everything else.
    let room = crate::lab::available_memory().map_or(LARGEST_GUEST, |bytes| bytes / 4);
    let size = 1 << room.clamp(SMALLEST_GUEST, LARGEST_GUEST).ilog2();
    output::note(
        "Migrating a running guest between two QEMUs on this host, in three ways, three times each.",
    );
    let exit = migrate::run(&migrate::Args::demo(QUIET, args.qemu.clone(), size, args.format))?;
    // The JSON report is one object, of one race.
    if exit != Exit::Done || args.format.json {
        return Ok(exit);
    }
    output::note(
        "\nNow a guest that dirties memory faster than its link can carry it, once in each way.",
    );
    migrate::run(&migrate::Args::demo(BUSY, args.qemu, SMALLEST_GUEST, args.format))
}
