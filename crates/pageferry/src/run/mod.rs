//! `pageferry run`: becomes a program, with our RDMA library loaded into it.

mod device;

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use pageferry_host::run;
use pageferry_qemu::environment;
use pageferry_units::input;
use pageferry_verbs::{Policy, Security};

use self::device::Choice;
use crate::exit::Exit;
use crate::security::SecurityArgs;

/// Arguments of `pageferry run`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The RDMA device that the program gets
    #[arg(long, value_enum, ignore_case = true, default_value_t = Choice::Auto)]
    device: Choice,

    /// How to register memory: auto (pin, else on demand), pinned, or on-demand (else pin)
    #[arg(long, value_name = "POLICY", env = Policy::VARIABLE, default_value_t)]
    registration: Policy,

    #[command(flatten)]
    pub(crate) security: SecurityArgs,

    /// Fail a connection whose peer makes no progress for this long [default: 10s]
    #[arg(long, value_name = "TIME", env = environment::STALL_TIMEOUT, value_parser = input::duration)]
    stall_timeout: Option<Duration>,

    /// Extra TCP connections for bulk writes, up to 16 [default: by the number of cores]
    #[arg(long, value_name = "N", env = "PAGEFERRY_LANES", value_parser = clap::value_parser!(u8).range(..=16))]
    lanes: Option<u8>,

    /// Starts the program even if the key file cannot be used. Its connections fail until it can.
    #[arg(skip)]
    pub(crate) key_may_be_missing: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Replaces this process with the program, and so returns only an error.
pub(crate) fn run(args: Args) -> anyhow::Result<Exit> {
    let mut command = run::command(&args.command)?;
    pass_settings(&args, &mut command)?;
    run::exec(command, args.device.is_nic(args.security.key.is_some())?)
}

fn pass_settings(args: &Args, command: &mut Command) -> anyhow::Result<()> {
    command.env(Policy::VARIABLE, args.registration.to_string());
    // Only the command line decides on security, never an inherited variable.
    command.env("PAGEFERRY_INSECURE", if args.security.insecure { "1" } else { "0" });
    match (args.security.load(), &args.security.key) {
        (Ok(Security::Key(key)), _) => command.env(environment::KEY_FILE, key.path()),
        (Ok(_), _) => command.env_remove(environment::KEY_FILE),
        (Err(error), Some(path)) if args.key_may_be_missing => {
            crate::output::note(format_args!("pageferry: rdma: will fail for now: {error}"));
            command.env(environment::KEY_FILE, path)
        }
        (Err(error), _) => return Err(error.into()),
    };
    if let Some(timeout) = args.stall_timeout {
        command.env(environment::STALL_TIMEOUT, humantime::format_duration(timeout).to_string());
    }
    if let Some(lanes) = args.lanes {
        command.env("PAGEFERRY_LANES", lanes.to_string());
    }
    Ok(())
}
