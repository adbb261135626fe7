//! `pageferry setup libvirt`: makes libvirt start QEMU under `pageferry run`, by an emulator wrapper.

mod apparmor;
pub mod config;
pub mod emulator;
mod files;
mod install;
mod layout;
mod remaining;
mod report;
mod undo;
mod virsh;
pub mod xml;

use std::path::PathBuf;

use anyhow::ensure;

use self::layout::Layout;
use self::report::Report;
use crate::exit::Exit;
use crate::output::Format;
use crate::security::SecurityArgs;

/// What `pageferry setup` can set up.
#[derive(Debug, clap::Subcommand)]
pub enum Target {
    /// Let this host's libvirt guests migrate with `virsh migrate --migrateuri rdma://HOST`
    Libvirt(Args),
}

/// The arguments of `pageferry setup libvirt`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    security: SecurityArgs,
    /// Switch only this guest to pageferry; may be repeated [default: every defined guest]
    #[arg(long, value_name = "NAME")]
    guest: Vec<String>,
    /// Also wrap this QEMU, for guests that will arrive from other hosts; may be repeated
    #[arg(long, value_name = "PATH")]
    emulator: Vec<PathBuf>,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Give guests their own emulators back, and remove all that was installed
    #[arg(long, conflicts_with_all = ["key", "insecure", "guest", "emulator"])]
    undo: bool,
    /// Install below this folder instead of /, for tests
    #[arg(long, hide = true, default_value = "/")]
    root: PathBuf,
    #[command(flatten)]
    format: Format,
}

/// Makes or takes back the changes, and prints them with what is left to do.
pub fn run(Target::Libvirt(args): Target) -> anyhow::Result<Exit> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root || args.root.parent().is_some(), "setting up libvirt needs root: use sudo");
    let layout = Layout::below(&args.root)?;
    let mut report = Report::new(args.dry_run);
    let result = if args.undo {
        undo::undo(&layout, &mut report)
    } else {
        install::install(&args, &layout, &mut report)
    };
    // After a failure too, the operator must see what was changed before it.
    if result.is_ok() || !report.changes.is_empty() {
        args.format.print(&report)?;
    }
    result.map(|()| Exit::Done)
}

/// `text` as one word for a POSIX shell.
fn quoted(text: &str) -> String {
    // Only a NUL cannot be quoted, and neither paths nor XML can hold one.
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
