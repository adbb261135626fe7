//! `pageferry migrate`: its arguments, its progress and its exit status.

pub(crate) mod progress;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::migrate::{Options, migrate};
use pageferry_units::input::{QmpAddress, UsageError};

use crate::exit::Exit;
use crate::output::Format;
use progress::{Progress, Style};

/// The arguments of `pageferry migrate`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    options: Options,
    /// How to show progress on standard error
    #[arg(long, value_name = "STYLE", default_value = "bar")]
    progress: Style,
    /// Plot remaining memory and throughput over time
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// Migrates the guest and prints the report.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    let options = &args.options;
    ensure!(options.from != options.to, UsageError("--from and --to name the same monitor".into()));
    ensure!(
        options.address.is_some() || matches!(options.to, QmpAddress::Ssh(_)),
        UsageError("give --address HOST, where the source reaches the destination".into())
    );
    if let Some(path) = &args.plot {
        check_writable(path)
            .with_context(|| UsageError(format!("cannot write the plot to {}", path.display())))?;
    }
    let interrupt = Interrupt::catch()?;
    let (mut report, samples) = migrate(options, &interrupt, &Progress::new(args.progress));

    // From here on the exit status says where the guest is, whatever else goes wrong.
    let plot = args.plot.as_ref().filter(|_| !samples.is_empty());
    if let Some(Err(error)) = plot.map(|path| progress::save_plot(path, &samples)) {
        report.warnings.push(format!("{error:#}"));
    }
    if let Err(error) = args.format.print(&report) {
        crate::output::note(format_args!("pageferry: {error:#}\n{report}"));
    }
    Ok(Exit::for_outcome(report.outcome, &interrupt))
}

/// Leaves no trace, and an earlier file as it is.
fn check_writable(path: &Path) -> io::Result<()> {
    match File::options().append(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            tempfile::tempfile_in(std::path::absolute(path)?.parent().ok_or(error)?).map(drop)
        }
        result => result.map(drop),
    }
}
