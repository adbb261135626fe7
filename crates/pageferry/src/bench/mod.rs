//! `pageferry bench`: one module per benchmark.

use crate::exit::Exit;

/// What to measure.
#[derive(Debug, clap::Subcommand)]
pub enum Benchmark {}

/// Runs one benchmark and prints its figures.
pub fn run(benchmark: Benchmark) -> anyhow::Result<Exit> {
    match benchmark {}
}
