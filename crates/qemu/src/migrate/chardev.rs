//! Socket character devices that nothing reads, with which QMP can hold or call a socket in a QEMU's own network.

use pageferry_units::input::Address;
use serde_json::{Value, json};

use crate::qmp::{self, Monitor};

pub(super) fn inet(address: &Address) -> Value {
    let port = address.port.unwrap_or(0).to_string();
    json!({"type": "inet", "data": {"host": address.host, "port": port}})
}

/// A Unix socket with no file.
pub(super) fn named(name: &str) -> Value {
    json!({"type": "unix", "data": {"path": name, "abstract": true}})
}

/// On TCP it greets its caller, as a telnet server does.
pub(super) fn listen(monitor: &mut Monitor, id: &str, address: Value) -> Result<(), qmp::Error> {
    let greets = address["type"] == "inet";
    add(monitor, id, json!({"addr": address, "server": true, "wait": false, "telnet": greets}))
}

pub(super) fn add(monitor: &mut Monitor, id: &str, socket: Value) -> Result<(), qmp::Error> {
    let device = json!({"id": id, "backend": {"type": "socket", "data": socket}});
    monitor.call("chardev-add", device).map(drop)
}

pub(super) fn remove(monitor: &mut Monitor, id: &str) {
    let _ = monitor.call("chardev-remove", json!({"id": id}));
}

/// Whether listening failed because another socket has that address.
pub(super) fn is_taken(error: &qmp::Error) -> bool {
    matches!(error, qmp::Error::Refused(reason) if reason.contains("in use"))
}
