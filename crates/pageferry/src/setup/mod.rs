//! `pageferry setup`: its arguments, and those that it keeps in the host's settings.

mod args;
pub(crate) mod emulator;
pub(crate) mod relay;
mod saved;

use anyhow::{Context, ensure};
use pageferry_host::setup::{self, Layout, Report, Request};

pub(crate) use self::args::{Args, RelayArgs, Target};
use crate::exit::Exit;

/// Makes or takes back the changes, and prints them with what is left to do.
pub(crate) fn run(target: Target) -> anyhow::Result<Exit> {
    let (Target::Libvirt(Args { common, .. }) | Target::Relay(RelayArgs { common, .. })) = &target;
    let layout = Layout::below(&common.root)?;
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root || !layout.is_this_host(), "setting up needs root: use sudo");
    let mut report = Report::new(common.dry_run);
    let result = match &target {
        Target::Libvirt(args) if args.undo => setup::undo(&layout, &mut report),
        Target::Libvirt(args) => setup::install(request(args, &layout)?, &layout, &mut report),
        Target::Relay(args) if args.undo => setup::relay::undo(&layout, &mut report),
        Target::Relay(args) => setup::relay::install(
            &relay::plan(args.options.clone(), &layout)?,
            &layout,
            &mut report,
        ),
    };
    // After a failure too, the operator must see what was changed before it.
    if result.is_ok() || report.has_changes() {
        common.format.print(&report)?;
    }
    result.map(|()| Exit::Done)
}

fn request<'a>(args: &'a Args, layout: &Layout) -> anyhow::Result<Request<'a>> {
    let security = args.security.load()?;
    let config = setup::configuration(&security, layout)?;
    let guests = emulator::settings(&config, vec!["qemu".into()])
        .with_context(|| format!("cannot use {}", layout.config()))?;
    let relay = relay::plan_for_libvirt(&args.security, guests.security, layout)?;
    Ok(Request { security, config, guests: &args.guest, emulators: &args.emulator, relay })
}
