//! Faults of QEMU that a migration by us would lead into, and the way around each.

use std::time::{Duration, Instant};

use serde_json::json;

use super::chardev;
use super::look::Look;
use super::side::{Role, Side};
use crate::qmp::{self, Version};

const FIRST_WITH_RDMA_FLAG: Version = Version::new(8, 2);
const FIRST_TO_MOVE_SUSPENDED_GUESTS: Version = Version::new(9, 0);
const FIRST_WITH_SET_ACTIVE: Version = Version::new(10, 0);
const FIRST_TO_REFUSE_CAPABILITIES: Version = Version::new(10, 1);
const POLL: Duration = Duration::from_millis(2);
/// NBD refuses an export whose name is longer than this.
const LONGEST_NBD_NAME: usize = 4096;

pub(super) const SUSPENDED: &str = "the guest is suspended, and QEMU before 9.0 wakes such a guest without the \
    reset that it needs when it migrates it; wake it first with system_wakeup";

pub(super) fn moves_suspended_guests(source: &Side<'_>) -> bool {
    source.monitor.version() >= FIRST_TO_MOVE_SUSPENDED_GUESTS
}

/// Waits until QEMU has cleaned up after its last migration. It reports the end earlier, and can crash if the next
/// one begins in between.
pub(super) fn await_cleanup(side: &mut Side<'_>) -> bool {
    let deadline = Instant::now() + side.max_silence.min(qmp::PATIENCE_WHEN_INTERRUPTED);
    while let Some(instances) = side.ask("query-yank", json!({})) {
        if !instances.as_array().into_iter().flatten().any(|it| it["type"] == "migration") {
            return true;
        } else if Instant::now() >= deadline {
            break;
        }
        std::thread::sleep(POLL);
    }
    false
}

/// From 8.2 QEMU remembers that its last migration used `rdma:`. It then aborts in `loadvm`, and from 10.1 refuses
/// some capabilities. Only `savevm` or the next outgoing migration makes it forget, so we begin one where that matters.
pub(super) fn forget_rdma(side: &mut Side<'_>) -> Result<(), qmp::Error> {
    let version = side.monitor.version();
    if version < FIRST_WITH_RDMA_FLAG {
        return Ok(());
    }
    let disks = side.monitor.run("query-block")?;
    let has_snapshot = disks.as_array().into_iter().flatten().any(|disk| {
        disk["inserted"]["image"]["snapshots"].as_array().is_some_and(|list| !list.is_empty())
    });
    if !(has_snapshot || version >= FIRST_TO_REFUSE_CAPABILITIES) || !await_cleanup(side) {
        return Ok(());
    }
    // Other clients should not hear of it, and it must never complete.
    let capabilities =
        [("events", false), ("return-path", false), ("pause-before-switchover", true)];
    side.monitor.call("migrate-set-capabilities", qmp::capabilities(capabilities))?;
    if has_snapshot {
        return begin_and_cancel(side);
    }
    // This one fails before it does anything. Its error would fail a `loadvm`, but the `savevm` before that clears it.
    match side.monitor.call("migrate", json!({"uri": format!("fd:{}", mark(side.role))})) {
        Err(qmp::Error::Refused(_)) => Ok(()),
        result => result.map(drop),
    }
}

/// Begins a very slow migration into a socket of the same QEMU that nothing reads, and cancels it.
fn begin_and_cancel(side: &mut Side<'_>) -> Result<(), qmp::Error> {
    let (name, monitor) = (format!("pageferry-sink-{}", fastrand::u64(..)), &mut side.monitor);
    chardev::listen(monitor, &name, chardev::named(&name))?;
    let bandwidth = monitor.run("query-migrate-parameters")?["max-bandwidth"].take();
    monitor.call("migrate-set-parameters", json!({"max-bandwidth": 1000}))?;
    let sink = json!({"transport": "socket", "type": "unix", "path": name, "abstract": true});
    let begun =
        monitor.call("migrate", json!({"channels": [{"channel-type": "main", "addr": sink}]}));
    if begun.is_ok() {
        // A migration that is cancelled while it connects ends with an error too.
        let deadline = Instant::now() + qmp::PATIENCE_WHEN_INTERRUPTED;
        while monitor.run("query-migrate")?["status"] == "setup" && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        monitor.run("migrate_cancel")?;
        await_cleanup(side);
    }
    side.monitor.call("migrate-set-parameters", json!({"max-bandwidth": bandwidth}))?;
    side.monitor.call("chardev-remove", json!({"id": name})).and(begun).map(drop)
}

/// The name of the missing descriptor, which `query-migrate` repeats in its error from then on.
fn mark(role: Role) -> &'static str {
    match role {
        Role::Source => "pageferry-kept-this-guest",
        Role::Destination => "pageferry-delivered-this-guest",
    }
}

/// Whether an error of `query-migrate` is only what [`forget_rdma`] left behind.
pub(super) fn is_mark(error: &str) -> bool {
    [Role::Source, Role::Destination].into_iter().any(|role| error.contains(mark(role)))
}

/// Whether the last thing that this QEMU did was to receive a guest.
pub(super) fn has_received(look: &Look) -> bool {
    let migration = &look.migration;
    // Only a QEMU that has sent a guest reports on its RAM.
    migration.status == "completed" && migration.ram.total == 0
        || migration.error_desc.as_ref().is_some_and(|text| text.contains(mark(Role::Destination)))
}

/// Makes QEMU take over the disks of a guest that is not running, as only `cont` would. Until then they cannot be
/// written to, and QEMU 7.2 aborts if the guest is migrated again.
pub(super) fn activate_disks(side: &mut Side<'_>) -> Result<(), qmp::Error> {
    let monitor = &mut side.monitor;
    if monitor.version() >= FIRST_WITH_SET_ACTIVE {
        return monitor.call("blockdev-set-active", json!({"active": true})).map(drop);
    }
    // Earlier releases activate a node before they try to export it. The name makes sure that nothing is exported.
    let name = "x".repeat(LONGEST_NBD_NAME + 1);
    let nodes = monitor.call("query-named-block-nodes", json!({"flat": true}))?;
    for node in nodes.as_array().into_iter().flatten() {
        let export =
            json!({"type": "nbd", "id": "pageferry", "node-name": node["node-name"], "name": name});
        match monitor.call("block-export-add", export) {
            Ok(_) | Err(qmp::Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
