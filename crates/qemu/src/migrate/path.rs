//! Tries the path from the source to the destination before QEMU does.
//!
//! QEMU connects over `rdma:` with the guest's devices blocked, and a destination can be told only once where to
//! listen. So the destination first holds the port with a character device, and we call that:
//!
//! - from the source's own network, with packets of full size, if we or our agent are on its host;
//! - else through such a device in the source, which connects in the background but cannot send.
//!
//! A NIC does not use TCP, so `rdma:` is tried only if the soft device is known to be in use.

use std::time::{Duration, Instant};

use anyhow::bail;
use pageferry_units::input::Address;
use serde_json::json;

use super::chardev;
use super::local::Question;
use super::port::{Port, TRIAL};
use super::probe::{Fault, PATIENCE};
use super::route::{Route, Way};
use super::side::Side;
use crate::qmp::{Monitor, Version};

const FIRST_WITH_RECONNECT_MS: Version = Version::new(9, 2);
/// From this release a destination that has failed to listen may refuse a second try.
const FIRST_TO_LISTEN_ONCE: Version = Version::new(8, 2);

/// Fails, with the cause, if the source could not send along `route` once the destination listens on `port`.
pub(super) fn check(
    source: &mut Side<'_>,
    destination: &mut Side<'_>,
    route: &Route,
    port: Port,
) -> anyhow::Result<()> {
    let [address, listen] = route.endpoints(port.number);
    if route.way == Way::Rdma && !is_soft(source, destination) {
        return Ok(());
    }
    // Earlier releases do not say whether they listen. If they do not, their own try costs nothing.
    let may_listen = destination.seen.migration.status == "setup"
        || destination.monitor.version() < FIRST_TO_LISTEN_ONCE;
    let greets = match chardev::listen(&mut destination.monitor, TRIAL, chardev::inet(&listen)) {
        Ok(()) => true,
        // The soft device turns a stranger's call away. A QEMU that listens on `tcp:` would take it for the guest.
        Err(error) if may_listen && chardev::is_taken(&error) => {
            if !port.is_inherited || destination.seen.migration.listens_on_tcp() {
                return Ok(());
            }
            false
        }
        Err(error) => bail!("the destination cannot listen on {}: {error}", route.uri(&listen)),
    };
    let target = address.resolve().ok().and_then(|found| found.first().copied());
    let result = target.and_then(|target| source.inquire(Question::Call { target, greets }));
    let result = result.unwrap_or_else(|| {
        call_through(&mut source.monitor, &address, greets.then_some(&mut destination.monitor))
    });
    chardev::remove(&mut destination.monitor, TRIAL);
    match result {
        Ok(()) => Ok(()),
        Err(Fault::NotGreeted) if route.way == Way::Relay => bail!(
            "the source's relay does not get through to {address}; `pageferry check {}` on the source names the cause",
            address.host
        ),
        Err(fault) => bail!("the source cannot connect to {}: {fault}", route.uri(&address)),
    }
}

fn is_soft(source: &mut Side<'_>, destination: &Side<'_>) -> bool {
    match source.situation.as_ref().or(destination.situation.as_ref()) {
        Some(situation) => situation.device.as_deref() == Some("soft"),
        None => host_lacks_rdma(&mut source.monitor),
    }
}

/// QMP cannot ask whether a file exists, but says so if a `secret` object cannot be read from it.
fn host_lacks_rdma(monitor: &mut Monitor) -> bool {
    let file = "/sys/class/misc/rdma_cm/abi_version";
    match monitor.call("object-add", json!({"qom-type": "secret", "id": TRIAL, "file": file})) {
        Ok(_) => {
            let _ = monitor.call("object-del", json!({"id": TRIAL}));
            false
        }
        Err(error) => error.to_string().contains("No such file"),
    }
}

/// Has the QEMU behind `source` call `address`. The call counts once it has reached the `listener`, if we have one.
fn call_through(
    source: &mut Monitor,
    address: &Address,
    listener: Option<&mut Monitor>,
) -> Result<(), Fault> {
    // QEMU holds on to the name until a connect that gets no answer has timed out.
    let id = format!("{TRIAL}-{}", fastrand::u32(..));
    // Only a device that is to reconnect connects in the background.
    let mut socket = match source.version() {
        version if version < FIRST_WITH_RECONNECT_MS => json!({"server": false, "reconnect": 60}),
        _ => json!({"server": false, "reconnect-ms": 60_000}),
    };
    socket["addr"] = chardev::inet(address);
    if chardev::add(source, &id, socket).is_err() {
        return Ok(());
    }
    let (witness, device) = listener.map_or((&mut *source, &*id), |listener| (listener, TRIAL));
    let property = json!({"path": format!("/chardevs/{device}"), "property": "connected"});
    let deadline = Instant::now() + PATIENCE;
    let result = loop {
        let overdue = Instant::now() >= deadline;
        if !witness.call("qom-get", property.clone()).is_ok_and(|connected| connected == false) {
            break Ok(());
        } else if overdue {
            break Err(Fault::NoConnection);
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    chardev::remove(source, &id);
    result
}
