//! `pageferry doctor`: what this host offers for RDMA, and what a process's memory costs to register.

mod advice;
mod costs;
mod host;
mod process;
mod report;
mod ring;
mod ways;

use pageferry_verbs::Device;

use self::host::Host;
use self::process::Examined;
use self::report::Report;
use self::ways::Ways;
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
    let nics = Device::nics();
    let host = Host::examine(&nics)?;
    let nic = nics.iter().flatten().find(|nic| nic.attributes().active);
    let process = args.pid.map(|pid| Examined::of(pid, args.min_size, nic)).transpose()?;
    let ways = Ways::examine();
    let advice = ways.advice().into_iter().chain(advice::advise(&host, process.as_ref())).collect();
    args.format.print(&Report { host, ways, process, advice })?;
    Ok(Exit::Done)
}
