//! `pageferry bench`: one module per benchmark.

pub mod migrate;
pub mod reg;

use crate::exit::Exit;

/// What to measure.
#[derive(Debug, clap::Subcommand)]
pub enum Benchmark {
    /// Race pageferry against QEMU's own ways of migrating a guest
    Migrate(migrate::Args),
    /// Registering and releasing memory, beside plain ibv_reg_mr
    Reg(reg::Args),
}

/// Runs one benchmark and prints its figures.
pub fn run(benchmark: Benchmark) -> anyhow::Result<Exit> {
    match benchmark {
        Benchmark::Migrate(args) => migrate::run(&args),
        Benchmark::Reg(args) => reg::run(args),
    }
}
