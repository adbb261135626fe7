//! `pageferry run`: becomes a program, with our RDMA library loaded into it.

mod device;
mod library;
mod program;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use pageferry_qemu::environment;
use pageferry_units::input;
use pageferry_verbs::{Policy, Security};

use self::device::Choice;
use self::library::Library;
use crate::exit::Exit;
use crate::security::SecurityArgs;

/// Replaces libibverbs and librdmacm with the soft device.
static SOFT_DEVICE: Library = Library::new("soft", pageferry_embed::cdylib!(pageferry_preload));
/// Wraps registration in the real libibverbs.
static TUNER: Library = Library::new("tuner", pageferry_embed::cdylib!(pageferry_tuner));

/// The libraries, with the names under which [`run`] finds them beside this program.
pub(crate) fn libraries() -> [(String, &'static [u8]); 2] {
    [&SOFT_DEVICE, &TUNER].map(|library| (library.file_name(), library.bytes))
}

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
    security: SecurityArgs,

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
    let (name, arguments) = args.command.split_first().context("no program was named")?;
    let path = program::find(name)?;
    program::check_preloadable(&path)?;
    let mut command = Command::new(&path);
    command.arg0(name).args(arguments);

    pass_settings(&args, &mut command)?;
    let (device, library) = if args.device.is_nic(args.security.key.is_some())? {
        ("nic", &TUNER)
    } else {
        ("soft", &SOFT_DEVICE)
    };
    command.env(environment::DEVICE, device);
    let library = library.install()?;
    // Ours goes last, since sanitizers must come first and tracers want to see the calls before us.
    command
        .env("LD_PRELOAD", joined([env::var_os("LD_PRELOAD"), Some(library.path.clone().into())]));
    // A linked sanitizer does come after us. That is harmless, as we replace no allocator.
    let sanitizer = [Some("verify_asan_link_order=0".into()), env::var_os("ASAN_OPTIONS")];
    command.env("ASAN_OPTIONS", joined(sanitizer));
    Err(command.exec()).with_context(|| format!("cannot run {}", path.display()))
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

/// A list with colons between its parts.
fn joined(parts: [Option<OsString>; 2]) -> OsString {
    let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}
