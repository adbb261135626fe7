//! `pageferry migrate`: drives two QEMUs over QMP and says where the guest is afterwards.

mod args;
mod doubt;
mod driver;
mod evidence;
mod handover;
mod limits;
mod local;
#[cfg(test)]
mod model;
mod options;
mod path;
mod preflight;
mod progress;
mod report;
mod sample;
mod session;
mod settings;
mod shape;
mod side;
mod workarounds;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, ensure};

pub use args::Args;
pub(crate) use args::downtime;
pub use shape::{RamBlock, parse_ram_blocks};

use crate::exit::{Exit, UsageError};
use crate::interrupt::Interrupt;
use progress::Progress;
use report::Outcome;

/// Migrates the guest and prints the report.
pub fn run(args: &Args) -> anyhow::Result<Exit> {
    ensure!(args.from != args.to, UsageError("--from and --to name the same monitor".into()));
    if let Some(path) = &args.plot {
        check_writable(path)
            .with_context(|| UsageError(format!("cannot write the plot to {}", path.display())))?;
    }
    let interrupt = Interrupt::catch()?;
    let progress = Progress::new(args.progress);
    let (mut report, samples) = session::migrate(&args.options(), &interrupt, &progress);
    progress.finish();

    // From here on the exit status says where the guest is, whatever else goes wrong.
    let plot = args.plot.as_ref().filter(|_| !samples.is_empty());
    if let Some(Err(error)) = plot.map(|path| progress::save_plot(path, &samples)) {
        report.warnings.push(format!("{error:#}"));
    }
    if let Err(error) = args.format.print(&report) {
        crate::output::note(format_args!("pageferry: {error:#}\n{report}"));
    }
    Ok(match report.outcome {
        Outcome::Moved => Exit::Done,
        Outcome::Stayed if interrupt.happened() => Exit::Interrupted,
        Outcome::Stayed => Exit::Failed,
        Outcome::InDoubt => Exit::InDoubt,
    })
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
