//! `pageferry bench`: one module per benchmark.

pub mod link;
pub mod migrate;
pub mod reg;

use pageferry_verbs::{Device, SoftConfig};

use crate::exit::Exit;

/// What to measure.
#[derive(Debug, clap::Subcommand)]
pub enum Benchmark {
    /// Bytes and messages a second through the Rust API, beside bare TCP
    Bandwidth(link::Args),
    /// Round trips through the Rust API, beside bare TCP
    Latency(link::Args),
    /// Race pageferry against QEMU's own ways of migrating a guest
    Migrate(migrate::Args),
    /// Registering and releasing memory, beside plain ibv_reg_mr
    Reg(reg::Args),
}

/// Runs one benchmark and prints its figures.
pub fn run(benchmark: Benchmark) -> anyhow::Result<Exit> {
    match benchmark {
        Benchmark::Bandwidth(args) => link::bandwidth(&args),
        Benchmark::Latency(args) => link::latency(&args),
        Benchmark::Migrate(args) => migrate::run(&args),
        Benchmark::Reg(args) => reg::run(args),
    }
}

/// Opens what `--device` names.
fn open(device: &str, config: SoftConfig) -> pageferry_verbs::Result<Device> {
    match device.trim() {
        "auto" => Ok(Device::auto(config)),
        "soft" => Ok(Device::soft(config)),
        "nic" => Device::nic(None),
        name => Device::nic(Some(name)),
    }
}
