//! `pageferry bench` and `pageferry demo`: runs a benchmark of the lab, and prints its figures.

use std::path::PathBuf;

use pageferry_lab::bench::{link, migrate, reg};
use pageferry_lab::{DEFAULT_QEMU, plot};

use crate::exit::Exit;
use crate::output::{Format, note};

/// What to measure.
#[derive(Debug, clap::Subcommand)]
pub(crate) enum Benchmark {
    /// Bytes and messages a second through the Rust API, beside bare TCP
    Bandwidth(Printed<link::Args>),
    /// Round trips through the Rust API, beside bare TCP
    Latency(Printed<link::Args>),
    /// Race pageferry against QEMU's own ways of migrating a guest
    Migrate(Printed<migrate::Args>),
    /// Registering and releasing memory, beside plain ibv_reg_mr
    Reg(Printed<reg::Args>),
}

/// A benchmark's settings, and how its figures are printed.
#[derive(Debug, clap::Args)]
pub(crate) struct Printed<A: clap::Args> {
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    format: Format,
}

/// The arguments of `pageferry demo`.
#[derive(Debug, clap::Args)]
pub(crate) struct Demo {
    /// The QEMU to run
    #[arg(long, value_name = "PROGRAM", env = "PAGEFERRY_QEMU", default_value = DEFAULT_QEMU)]
    qemu: PathBuf,
    #[command(flatten)]
    format: Format,
}

/// Runs one benchmark and prints its figures.
pub(crate) fn run(benchmark: Benchmark) -> anyhow::Result<Exit> {
    let succeeded = match benchmark {
        Benchmark::Bandwidth(it) => it.format.print(&link::bandwidth(&it.args)?).map(|()| true)?,
        Benchmark::Latency(it) => it.format.print(&link::latency(&it.args)?).map(|()| true)?,
        Benchmark::Migrate(it) => {
            let Some(standings) = migrate::run(&it.args)? else { return Ok(Exit::Interrupted) };
            it.format.print(&standings)?;
            standings.succeeded()
        }
        Benchmark::Reg(mut it) => {
            let (path, report) = (it.args.plot.take(), reg::run(it.args)?);
            it.format.print(&report)?;
            path.map(|path| plot::save(&path, &report.panels())).transpose()?;
            report.has_figures()
        }
    };
    Ok(if succeeded { Exit::Done } else { Exit::Failed })
}

/// Migrates a running guest by QEMU's TCP, by its multifd and by pageferry, and prints the comparison.
/// Then does the like with a busy guest on a slow link.
pub(crate) fn demo(Demo { qemu, format }: Demo) -> anyhow::Result<Exit> {
    note(
        "Migrating a running guest between two QEMUs on this host, in three ways, three times each.",
    );
    let race = |args| run(Benchmark::Migrate(Printed { args, format }));
    let exit = race(migrate::Args::demo(qemu.clone()))?;
    // The JSON report is one object, of one race.
    if exit != Exit::Done || format.json {
        return Ok(exit);
    }
    note("\nNow a guest that dirties memory faster than its link can carry it, once in each way.");
    race(migrate::Args::busy_demo(qemu))
}
