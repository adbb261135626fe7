//! `pageferry setup`: installs the relay, and makes libvirt start QEMU under `pageferry run`, by an
//! emulator wrapper.

mod apparmor;
pub mod config;
pub mod emulator;
mod files;
mod install;
mod layout;
pub mod relay;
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
    /// Run the relay as a service, so that every migration from or to this host goes through it
    Relay(RelayArgs),
    /// The same, and let libvirt's guests migrate with `virsh migrate --migrateuri rdma://HOST`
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
    /// Give guests their own emulators back, and remove all that was installed
    #[arg(long, conflicts_with_all = ["key", "insecure", "guest", "emulator"])]
    undo: bool,
    #[command(flatten)]
    common: Common,
}

/// The arguments of `pageferry setup relay`.
#[derive(Debug, clap::Args)]
pub struct RelayArgs {
    #[command(flatten)]
    options: crate::relay::Options,
    /// Stop the relay, and remove its rule and its files
    #[arg(long, conflicts_with_all = ["key", "insecure", "ports", "peers", "device", "relay_port", "stall_timeout"])]
    undo: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
struct Common {
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Install below this folder instead of /, for tests
    #[arg(long, hide = true, default_value = "/")]
    root: PathBuf,
    #[command(flatten)]
    format: Format,
}

/// Makes or takes back the changes, and prints them with what is left to do.
pub fn run(target: Target) -> anyhow::Result<Exit> {
    let (Target::Libvirt(Args { common, .. }) | Target::Relay(RelayArgs { common, .. })) = &target;
    let layout = Layout::below(&common.root)?;
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root || !layout.is_this_host(), "setting up needs root: use sudo");
    let mut report = Report::new(common.dry_run);
    let result = match &target {
        Target::Libvirt(args) if args.undo => undo::undo(&layout, &mut report),
        Target::Libvirt(args) => install::install(args, &layout, &mut report),
        Target::Relay(args) if args.undo => relay::undo(&layout, &mut report),
        Target::Relay(args) => relay::install(args.options.clone(), &layout, &mut report),
    };
    // After a failure too, the operator must see what was changed before it.
    if result.is_ok() || !report.changes.is_empty() {
        common.format.print(&report)?;
    }
    result.map(|()| Exit::Done)
}

/// `text` as one word for a POSIX shell.
fn quoted(text: &str) -> String {
    // Only a NUL cannot be quoted, and neither paths nor XML can hold one.
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
