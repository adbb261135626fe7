//! The command line: which subcommands exist, logging, and how errors are shown.

use std::io;
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use pageferry_host::doctor;
use pageferry_qemu::evacuate::serve_as_guard;
use pageferry_qemu::migrate::serve_as_agent;
use pageferry_units::input::{self, UsageError};
use pageferry_verbs::KeyFile;
use tracing_subscriber::filter::LevelFilter;

use crate::exit::Exit;
use crate::output::{Format, note};

const LOG_VARIABLE: &str = "PAGEFERRY_LOG";

const AFTER_HELP: &str = "\
Exit status: 0 done; 1 failed (a guest stayed on its source); 2 wrong usage; 3 in doubt; 130 interrupted.
Set PAGEFERRY_LOG to error, warn, info, debug or trace to log to standard error.";

/// Move running virtual machines over RDMA, with or without an RDMA NIC.
#[derive(Debug, Parser)]
#[command(name = "pageferry", version, after_help = AFTER_HELP)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Migrate a running guest between two local QEMUs, beside QEMU's own TCP
    Demo(crate::bench::Demo),
    /// Run a program, such as QEMU, with an RDMA device that needs no hardware
    Run(crate::run::Args),
    /// Move a guest from one QEMU to another, and say where it runs afterwards
    Migrate(crate::migrate::Args),
    /// Move libvirt's guests to another host: those that are named, or all
    Evacuate(crate::evacuate::Args),
    /// Carry this host's ordinary migrations, under any manager: encrypted, compressed, or by RDMA
    Relay(crate::relay::Args),
    /// Say whether a migration through the relays to another host would work, and how fast the link is
    Check(crate::check::Args),
    /// Write a new key file, for encrypted migration
    Keygen {
        /// The file to create, readable by you alone. An existing one is never overwritten
        file: PathBuf,
    },
    /// Send a memory file to `pageferry receive`, holes kept
    Send(crate::transfer::send::Args),
    /// Wait for a memory file from `pageferry send`
    Receive(crate::transfer::receive::Args),
    /// Show this host's relay, guests, RDMA devices, limits and pages, and what a process costs to register
    Doctor {
        /// Also examine the memory of this process, such as a running QEMU
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        pid: Option<u32>,
        /// Leave out smaller mappings
        #[arg(long, value_name = "SIZE", default_value = "16MiB", requires = "pid", value_parser = input::size)]
        min_size: u64,
        #[command(flatten)]
        format: Format,
    },
    /// Set up other software to use pageferry
    #[command(subcommand)]
    Setup(crate::setup::Target),
    /// Start QEMU for libvirt
    #[command(hide = true)]
    Emulator(crate::setup::emulator::Args),
    /// Serve an ssh:// monitor for `pageferry migrate`
    #[command(hide = true)]
    Agent,
    /// Guard a handover for `pageferry evacuate`
    #[command(hide = true)]
    Guard { destination: String, uuid: String },
    /// Measure pageferry on this host
    #[command(subcommand)]
    Bench(crate::bench::Benchmark),
    /// Print a shell's completion script
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    ManPages {
        /// Where to, such as /usr/local/share/man/man1
        folder: PathBuf,
    },
}

impl Command {
    fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Demo(args) => crate::bench::demo(args),
            Self::Run(args) => crate::run::run(args),
            Self::Migrate(args) => crate::migrate::run(&args),
            Self::Evacuate(args) => crate::evacuate::run(args),
            Self::Relay(args) => {
                let host = crate::setup::relay::host_options(args.config.as_deref())?;
                crate::relay::run(args, host)
            }
            Self::Check(args) => crate::check::run(&args),
            Self::Keygen { file } => {
                KeyFile::generate(&file)?;
                let file = file.display();
                note(format_args!(
                    "Wrote {file}. Copy it to the other hosts (scp -p), and pass it as --key."
                ));
                Ok(Exit::Done)
            }
            Self::Send(args) => crate::transfer::send::run(&args),
            Self::Receive(args) => crate::transfer::receive::run(&args),
            // It changes nothing, and advice does not make it fail.
            Self::Doctor { pid, min_size, format } => {
                format.print(&doctor::examine(pid, min_size)?).map(|()| Exit::Done)
            }
            Self::Setup(target) => crate::setup::run(target),
            Self::Emulator(args) => crate::setup::emulator::run(args),
            Self::Agent => serve_as_agent(io::stdin(), io::stdout()).map(|()| Exit::Done),
            // `evacuate` starts it with a listener as its input and libvirt as its output.
            Self::Guard { destination, uuid } => {
                serve_as_guard(io::stdin(), io::stdout(), &destination, &uuid).map(|()| Exit::Done)
            }
            Self::Bench(benchmark) => crate::bench::run(benchmark),
            Self::Completions { shell } => crate::manual::completions(Cli::command(), shell),
            Self::ManPages { folder } => crate::manual::man_pages(Cli::command(), &folder),
        }
    }
}

/// Runs the command given by this process's arguments.
pub(crate) fn main() -> Exit {
    let cli = Cli::parse();
    start_logging().and_then(|()| cli.command.run()).unwrap_or_else(|error| {
        note(format_args!("pageferry: {error:#}"));
        if error.is::<UsageError>() { Exit::Usage } else { Exit::Failed }
    })
}

fn start_logging() -> anyhow::Result<()> {
    let setting = std::env::var(LOG_VARIABLE).unwrap_or_default();
    let log = tracing_subscriber::fmt().with_writer(io::stderr);
    match setting.trim() {
        "" => log
            .with_max_level(LevelFilter::WARN)
            .without_time()
            .with_level(false)
            .with_target(false)
            .init(),
        name => {
            let advice =
                format!("{LOG_VARIABLE} is {name:?}; use off, error, warn, info, debug or trace");
            log.with_max_level(name.parse::<LevelFilter>().map_err(|_| UsageError(advice))?).init();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
