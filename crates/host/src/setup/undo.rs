//! Undoing: first the guests, so that none is left with an emulator that is gone.

use std::path::Path;

use pageferry_qemu::virsh::Virsh;

use super::files::Manifest;
use super::layout::Layout;
use super::report::Report;
use super::{relay, remaining};

/// Takes back all that was set up.
pub fn undo(layout: &Layout, report: &mut Report) -> anyhow::Result<()> {
    let mut manifest = Manifest::load(layout)?;
    let guests = if which::which("virsh").is_ok() { Virsh::local().guests()? } else { Vec::new() };
    for guest in &guests {
        if let Some(defined) = &guest.defined
            && let Some(emulator) = layout.wrapped(&defined.emulator)
        {
            report.set_emulator(defined, emulator)?;
        }
    }
    report.left_to_do.extend(remaining::for_orphans(layout, &guests));
    if manifest.paths().any(|path| path == Path::new(&layout.config())) {
        report.left_to_do.extend(remaining::after_undo(layout));
    }
    relay::remove(&mut manifest, |_| true, layout, report)
}
