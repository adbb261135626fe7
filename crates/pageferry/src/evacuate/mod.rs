//! `pageferry evacuate`: its arguments, its progress and its exit status.

mod args;

use std::io;

use indicatif::MultiProgress;
use pageferry_qemu::evacuate::{GuestReport, Observer, evacuate, printable, serve_as_guard};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::migrate::Watcher;

pub(crate) use self::args::Args;
use crate::exit::Exit;
use crate::migrate::progress::{Progress, Style};
use crate::output::note;

/// A bar for each guest that is moving, and a line for each that is done.
struct Board {
    style: Style,
    bars: MultiProgress,
}

impl Observer for Board {
    fn begin(&self, name: &str) -> impl Watcher {
        Progress::among(self.style, &self.bars, name)
    }

    fn ended(&self, guest: &GuestReport) {
        if self.style == Style::Bar {
            let line = format!("{}: {}", printable(&guest.name), guest.outcome_text());
            self.bars.suspend(|| note(line));
        }
    }
}

/// `pageferry guard`, which `evacuate` starts with a listener as its input and libvirt as its output.
pub(crate) fn guard(destination: &str, uuid: &str) -> anyhow::Result<Exit> {
    serve_as_guard(io::stdin(), io::stdout(), destination, uuid).map(|()| Exit::Done)
}

/// Moves the guests and prints the report.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    let options = args.options(crate::setup::relay::host_options(None)?.security)?;
    let interrupt = if options.dry_run { Interrupt::default() } else { Interrupt::catch()? };
    let board = Board { style: args.progress, bars: MultiProgress::new() };
    let report = evacuate(&options, &interrupt, &board)?;
    // The exit status says where the guests are, whatever else goes wrong.
    if let Err(error) = args.format.print(&report) {
        note(format_args!("pageferry: {error:#}\n{report}"));
    }
    Ok(Exit::for_outcome(report.outcome(), &interrupt))
}
