//! `pageferry doctor`: its arguments.

use pageferry_host::doctor;

use crate::exit::Exit;
use crate::output::Format;

/// The arguments of `pageferry doctor`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Also examine the memory of this process, such as a running QEMU
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Leave out smaller mappings
    #[arg(long, value_name = "SIZE", default_value = "16MiB", requires = "pid", value_parser = pageferry_units::input::size)]
    min_size: u64,
    #[command(flatten)]
    format: Format,
}

/// Prints the findings. It changes nothing, and advice does not make it fail.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    args.format.print(&doctor::examine(args.pid, args.min_size)?)?;
    Ok(Exit::Done)
}
