//! `pageferry migrate`: its arguments, its progress and its exit status.

mod args;
pub(crate) mod progress;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, ensure};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::migrate::migrate;
use pageferry_units::input::UsageError;

use crate::exit::Exit;
pub use args::Args;
use progress::Progress;

/// Migrates the guest and prints the report.
pub fn run(args: &Args) -> anyhow::Result<Exit> {
    ensure!(args.from != args.to, UsageError("--from and --to name the same monitor".into()));
    if let Some(path) = &args.plot {
        check_writable(path)
            .with_context(|| UsageError(format!("cannot write the plot to {}", path.display())))?;
    }
    let interrupt = Interrupt::catch()?;
    let progress = Progress::new(args.progress);
    let (mut report, samples) = migrate(&args.options(), &interrupt, &progress);
    progress.finish();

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
