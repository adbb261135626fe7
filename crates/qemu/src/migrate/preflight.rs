//! Finds, before anything is changed, what would make the migration fail later.

use anyhow::{Context, bail, ensure};

use super::handover::Source;
use super::shape::Shape;
use super::side::{Role, Side};
use super::workarounds;
use crate::qmp;

/// A connection of the soft device needs at least this many file descriptors.
const FEWEST_DESCRIPTORS: usize = 16;

/// Checks that the source, as last seen, is free to send its guest.
pub(super) fn check_source(source: &Side<'_>) -> anyhow::Result<()> {
    let seen = &source.seen;
    match seen.as_source() {
        _ if seen.is_incoming() => {
            bail!("the source is waiting for a guest itself; are --from and --to swapped?")
        }
        Source::Sending => bail!("the source is already migrating"),
        Source::Sent => bail!("the source has already sent its guest"),
        Source::Stranded => {
            bail!(
                "a failed migration left the source in `postmigrate`; resume it with `cont` first"
            )
        }
        _ => {}
    }
    let blocked = &seen.migration.blocked_reasons;
    ensure!(blocked.is_empty(), "the source cannot migrate: {}", blocked.join("; "));
    ensure!(
        seen.run_state != "suspended" || workarounds::moves_suspended_guests(source),
        workarounds::SUSPENDED
    );
    Ok(())
}

/// Checks that the destination, as last seen, is free to take a guest.
pub(super) fn check_destination(destination: &Side<'_>) -> anyhow::Result<()> {
    ensure!(
        destination.seen.is_incoming(),
        "the destination is not waiting for a guest, it is {}; start it with -incoming defer",
        destination.seen.run_state
    );
    match destination.seen.migration.status.as_str() {
        "" | "none" | "setup" => {}
        "failed" => bail!("the destination has already failed to load a guest; start it again"),
        _ => bail!("the destination is already receiving a guest"),
    }
    Ok(())
}

/// Checks that the source's disks can simply be opened on the destination.
pub(super) fn check_disks(source: &mut Side<'_>) -> anyhow::Result<()> {
    if let Some(kind) =
        inspect(source, |monitor| monitor.run("query-block-jobs"))?[0]["type"].as_str()
    {
        bail!(
            "a block job ({kind}) runs on the source; this command neither hands disks over nor encrypts their \
             copies, so complete or cancel the job first"
        );
    }
    Ok(())
}

/// Checks that its device has what it needs.
pub(super) fn check_device(side: &Side<'_>) -> anyhow::Result<()> {
    let (Some(situation), role) = (&side.situation, side.role) else { return Ok(()) };
    if let Some(key) = &situation.lost_key_file {
        bail!("the {role}'s key file {} is gone; put it back", key.display());
    }
    if let Some(spare) = situation.spare_descriptors.filter(|&spare| spare < FEWEST_DESCRIPTORS) {
        bail!(
            "the {role}'s QEMU has only {spare} file descriptors left; raise its limit with `prlimit --nofile`"
        );
    }
    Ok(())
}

pub(super) fn inspect<T>(
    side: &mut Side<'_>,
    read: impl FnOnce(&mut qmp::Monitor) -> Result<T, qmp::Error>,
) -> anyhow::Result<T> {
    read(&mut side.monitor).with_context(|| format!("cannot inspect the {}", side.role))
}

/// Whether the destination runs a guest that it has received, and that is just like the source's.
pub(super) fn has_arrived(source: &mut Side<'_>, destination: &mut Side<'_>) -> bool {
    let identity = |monitor: &mut qmp::Monitor| -> Result<_, qmp::Error> {
        Ok((monitor.run("query-uuid")?, monitor.run("query-name")?, Shape::of(monitor)?))
    };
    destination.look().is_some_and(|look| look.is_live() && workarounds::has_received(look))
        && identity(&mut source.monitor)
            .is_ok_and(|ours| identity(&mut destination.monitor).is_ok_and(|theirs| ours == theirs))
}

/// Names the cause behind QEMU's refusal to listen on, or connect to, `uri`.
pub(super) fn explain_refusal(side: &mut Side<'_>, uri: &str) -> String {
    let (role, device_error) =
        (side.role, side.device_status().and_then(|status| status.last_error));
    let says = |words: &str| side.error.as_ref().is_some_and(|refusal| refusal.contains(words));
    let (action, suspects) = match role {
        Role::Source => (
            "connect to",
            "the address, the firewall, the MTU, and --key or --insecure on both sides",
        ),
        Role::Destination => (
            "listen on",
            "that the port is free, that the address is its own, and --key or --insecure",
        ),
    };
    if side.uses_device && says("RAM discard") {
        format!(
            "the {role} has a device that discards memory, with which QEMU refuses rdma:; use --way tcp"
        )
    } else if !side.uses_device || device_error.is_some() {
        // The report gives QEMU's or the device's own words.
        format!("the {role} cannot {action} {uri}")
    } else if says("event channel") || says("CM channel") {
        format!(
            "the {role} cannot open an RDMA device; use --way tcp, or if `pageferry run` started its QEMU, \
             read the cause on its standard error"
        )
    } else {
        format!("the {role} cannot {action} {uri}; check {suspects}")
    }
}
