//! `pageferry evacuate`: its arguments, its progress and its exit status.

use indicatif::MultiProgress;
use pageferry_qemu::evacuate::{GuestReport, Options, evacuate, printable};
use pageferry_qemu::interrupt::Interrupt;

use crate::exit::Exit;
use crate::migrate::progress::{Progress, Style};
use crate::output::{Format, note};
use crate::security::SecurityArgs;

/// The arguments of `pageferry evacuate`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    security: SecurityArgs,
    /// How to show progress on standard error
    #[arg(long, value_name = "STYLE", default_value = "bar")]
    progress: Style,
    #[command(flatten)]
    format: Format,
}

/// Moves the guests and prints the report.
pub(crate) fn run(args: Args) -> anyhow::Result<Exit> {
    // `--insecure` never sets aside the key in the host's settings.
    let (given, host) = (args.security, crate::setup::relay::host_options(None)?.security);
    let insecure = given.insecure || host.insecure && given.key.is_none();
    let security = SecurityArgs { key: given.key.or(host.key), insecure }.load()?;
    let options = Options { security, insecure, ..args.options };
    let interrupt = if options.dry_run { Interrupt::default() } else { Interrupt::catch()? };

    // A bar for each guest that is moving, and a line for each that is done.
    let bars = MultiProgress::new();
    let watch = |name: &str| Progress::among(args.progress, &bars, name);
    let report = evacuate(&options, &interrupt, watch, |guest: &GuestReport| {
        if args.progress == Style::Bar {
            bars.suspend(|| note(format!("{}: {}", printable(&guest.name), guest.outcome_text())));
        }
    })?;
    // The exit status says where the guests are, whatever else goes wrong.
    if let Err(error) = args.format.print(&report) {
        note(format_args!("pageferry: {error:#}\n{report}"));
    }
    Ok(Exit::for_outcome(report.outcome(), &interrupt))
}
