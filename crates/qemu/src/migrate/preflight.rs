//! Finds, before anything is changed, what would make the migration fail later.

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::handover::Source;
use super::settings::Settings;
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
    ensure!(
        !workarounds::corrupts_its_heap(destination),
        "the destination is one of QEMU 8.2.0 to 8.2.2, which corrupt their heap when they listen on rdma:; \
         use 8.2.3 or later there"
    );
    Ok(())
}

/// Checks that this guest can go from the one to the other over `rdma:`.
pub(super) fn check_pair<'w>(
    source: &mut Side<'w>,
    destination: &mut Side<'w>,
) -> anyhow::Result<()> {
    let memory = inspect(source, |monitor| monitor.run("query-memory-devices"))?;
    ensure!(
        !types(&memory).any(|kind| kind == "virtio-mem"),
        "the guest has a virtio-mem device, with which QEMU refuses rdma:; migrate it over tcp:"
    );
    let jobs = inspect(source, |monitor| monitor.run("query-block-jobs"))?;
    if let Some(kind) = types(&jobs).next() {
        bail!(
            "a block job ({kind}) runs on the source; this command neither hands disks over nor encrypts their \
             copies, so complete or cancel the job first"
        );
    }
    if let Some(mismatch) = inspect(source, Shape::of)?.mismatch(&inspect(destination, Shape::of)?)
    {
        bail!(mismatch);
    }

    // A key works only if both sides have it, so to see it on one is enough.
    let has_key = [&source, &destination]
        .into_iter()
        .filter_map(|side| side.run_settings())
        .any(|settings| settings.key_file.is_some() && settings.device.as_deref() == Some("soft"));
    for side in [source, destination] {
        let (role, settings) = (side.role, inspect(side, Settings::read)?);
        ensure!(
            !settings.has("x-ignore-shared"),
            "the {role} has x-ignore-shared on, which does not work over rdma:; switch it off"
        );
        ensure!(
            has_key || !settings.expects_tls(),
            "the {role} has tls-creds set, but QEMU cannot encrypt rdma:, and no key was seen in its place; \
             start both QEMUs with `pageferry run --key`, or set tls-creds to \"\""
        );
        check_device(side)?;
    }
    Ok(())
}

fn check_device(side: &Side<'_>) -> anyhow::Result<()> {
    let (Some(local), role) = (&side.local, side.role) else { return Ok(()) };
    ensure!(
        !local.lacks_a_device(),
        "the {role} has no RDMA device; start its QEMU with `pageferry run`"
    );
    if let Some(key) = local.settings().and_then(|run| run.key_file).filter(|key| local.lacks(key))
    {
        bail!("the {role}'s key file {} is gone; put it back", key.display());
    }
    if let Some(spare) = local.spare_descriptors().filter(|&spare| spare < FEWEST_DESCRIPTORS) {
        bail!(
            "the {role}'s QEMU has only {spare} file descriptors left; raise its limit with `prlimit --nofile`"
        );
    }
    Ok(())
}

fn types(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(|entry| entry["type"].as_str())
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
    if says("migration protocol") {
        format!("the {role}'s QEMU was built without RDMA support")
    } else if says("RAM discard") {
        format!("the {role} has a device that discards memory, with which QEMU refuses rdma:")
    } else if device_error.is_some() {
        // The report gives the device's own words.
        format!("the {role} cannot {action} {uri}")
    } else if says("event channel") || says("CM channel") {
        format!(
            "the {role} cannot open an RDMA device; start its QEMU with `pageferry run`, or if you did, \
             read the cause on its standard error"
        )
    } else {
        format!("the {role} cannot {action} {uri}; check {suspects}")
    }
}
