//! The arguments of `pageferry setup`.

use std::path::PathBuf;

use crate::output::Format;
use crate::security::SecurityArgs;

/// What `pageferry setup` can set up.
#[derive(Debug, clap::Subcommand)]
pub(crate) enum Target {
    /// Run the relay as a service, so that every migration from or to this host goes through it
    Relay(RelayArgs),
    /// The same, and let libvirt's guests migrate with `virsh migrate --migrateuri rdma://HOST`
    Libvirt(Args),
}

/// The arguments of `pageferry setup libvirt`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) security: SecurityArgs,
    /// Switch only this guest to pageferry; may be repeated [default: every defined guest]
    #[arg(long, value_name = "NAME")]
    pub(super) guest: Vec<String>,
    /// Also wrap this QEMU, for guests that will arrive from other hosts; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(super) emulator: Vec<PathBuf>,
    /// Give guests their own emulators back, and remove all that was installed
    #[arg(long, conflicts_with_all = ["key", "insecure", "guest", "emulator"])]
    pub(super) undo: bool,
    #[command(flatten)]
    pub(super) common: Common,
}

/// The arguments of `pageferry setup relay`.
#[derive(Debug, clap::Args)]
pub(crate) struct RelayArgs {
    #[command(flatten)]
    pub(super) options: crate::relay::Options,
    /// Stop the relay, and remove its rule and its files
    #[arg(long, conflicts_with_all = ["key", "insecure", "ports", "peers", "device", "relay_port", "stall_timeout"])]
    pub(super) undo: bool,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Debug, clap::Args)]
pub(super) struct Common {
    /// Show the changes, and make none
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Install below this folder instead of /, for tests
    #[arg(long, hide = true, default_value = "/")]
    pub(super) root: PathBuf,
    #[command(flatten)]
    pub(super) format: Format,
}
