//! `pageferry setup`: installs the relay, and makes libvirt start QEMU under `pageferry run`, by an
//! emulator wrapper.

mod apparmor;
mod args;
pub mod config;
pub mod emulator;
mod files;
mod install;
mod layout;
pub mod relay;
mod remaining;
mod report;
mod undo;

use anyhow::ensure;

pub use self::args::{Args, RelayArgs, Target};
use self::layout::Layout;
use self::report::Report;
use crate::exit::Exit;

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
