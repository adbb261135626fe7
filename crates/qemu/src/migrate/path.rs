//! Tries the path from the source to the destination before QEMU does.
//!
//! QEMU connects with the guest's devices blocked, and a destination can be told only once where to listen. So the
//! destination first holds the port with a socket character device that nothing reads, and we call that:
//!
//! - from the source's own network, with packets of full size, if the source is on this host;
//! - else through such a device in the source, which connects in the background but cannot send.
//!
//! A NIC does not use TCP, so nothing is tried unless the soft device is known to be in use.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::bail;
use pageferry_units::input::Address;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::side::Side;
use crate::qmp::{self, Monitor, Version};

/// Long enough for TCP to repeat a lost first packet.
const PATIENCE: Duration = Duration::from_millis(2500);
/// Three times what [`SEND_BUFFER`] holds, so it can be written only if the peer acknowledges it. It fits the peer's
/// receive buffer unread.
const PROBE_LEN: usize = 48 << 10;
/// The kernel doubles it, which leaves room for a jumbo frame.
const SEND_BUFFER: usize = 8 << 10;
const LISTENER: &str = "pageferry-probe";
const FIRST_WITH_RECONNECT_MS: Version = Version::new(9, 2);
/// From this release a destination that has failed to listen may refuse a second try.
const FIRST_TO_LISTEN_ONCE: Version = Version::new(8, 2);

/// Fails, with the cause, if the source could not send to `address` once the destination listens on `listen`.
pub(super) fn check(
    source: &mut Side<'_>,
    destination: &mut Side<'_>,
    address: &Address,
    listen: &Address,
) -> anyhow::Result<()> {
    if !uses_tcp(source, destination) {
        return Ok(());
    }
    // A command that was killed may have left one.
    remove(&mut destination.monitor, LISTENER);
    let role = json!({"server": true, "wait": false});
    match add_socket(&mut destination.monitor, LISTENER, listen, role) {
        Ok(()) => {}
        // It listens there itself since an earlier try, and will turn our call away as a stranger's.
        Err(_) if destination.seen.migration.status == "setup" => {}
        // That may be so here too, but these releases do not say. If it is not, QEMU's own try costs nothing.
        Err(qmp::Error::Refused(reason))
            if destination.monitor.version() < FIRST_TO_LISTEN_ONCE =>
        {
            if !reason.contains("in use") {
                bail!("the destination cannot listen on rdma:{listen}: {reason}");
            }
        }
        Err(error) => bail!("the destination cannot listen on rdma:{listen}: {error}"),
    }
    let target = address.resolve().ok().and_then(|found| found.first().copied());
    let direct = source.local.as_ref().zip(target);
    let fault = direct
        .and_then(|(local, target)| local.in_its_network(|| call(target)))
        .unwrap_or_else(|| call_through(&mut source.monitor, address));
    remove(&mut destination.monitor, LISTENER);
    match fault {
        Some(fault) => bail!("the source cannot connect to rdma:{address}: {fault}"),
        None => Ok(()),
    }
}

fn uses_tcp(source: &mut Side<'_>, destination: &Side<'_>) -> bool {
    match source.run_settings().or_else(|| destination.run_settings()) {
        Some(settings) => settings.device.as_deref() == Some("soft"),
        None => host_lacks_rdma(&mut source.monitor),
    }
}

/// QMP cannot ask whether a file exists, but says so if a `secret` object cannot be read from it.
fn host_lacks_rdma(monitor: &mut Monitor) -> bool {
    let file = "/sys/class/misc/rdma_cm/abi_version";
    match monitor.call("object-add", json!({"qom-type": "secret", "id": LISTENER, "file": file})) {
        Ok(_) => {
            let _ = monitor.call("object-del", json!({"id": LISTENER}));
            false
        }
        Err(error) => error.to_string().contains("No such file"),
    }
}

/// What is wrong with the path from this thread's network to `target`, if anything.
fn call(target: SocketAddr) -> Option<String> {
    let socket = Socket::new(Domain::for_address(target), Type::STREAM, None).ok()?;
    socket.set_send_buffer_size(SEND_BUFFER).ok()?;
    socket.set_write_timeout(Some(PATIENCE / 2)).ok()?;
    // Closing resets the connection, so nothing lingers on the port.
    socket.set_linger(Some(Duration::ZERO)).ok()?;
    if let Err(error) = socket.connect_timeout(&target.into(), PATIENCE) {
        return Some(match error.kind() {
            ErrorKind::TimedOut => "no answer; a firewall drops that port, or the host is down".into(),
            ErrorKind::ConnectionRefused => {
                "nothing listens there; the address is not the destination's, or a firewall rejects it".into()
            }
            _ => error.to_string(),
        });
    }
    // A listener that hangs up on us has received what we sent.
    let timed_out = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
    (&socket).write_all(&[0; PROBE_LEN]).is_err_and(timed_out).then(|| {
        "small packets arrive and large ones do not; the MTU is smaller somewhere on the path than on these \
         hosts, so lower theirs or let ICMP through"
            .into()
    })
}

/// The same for the network of the QEMU behind `monitor`.
fn call_through(monitor: &mut Monitor, address: &Address) -> Option<String> {
    // QEMU holds on to the name until a connect that gets no answer has timed out.
    let id = format!("{LISTENER}-{}", fastrand::u32(..));
    // Only a device that is to reconnect connects in the background.
    let role = match monitor.version() {
        version if version < FIRST_WITH_RECONNECT_MS => json!({"server": false, "reconnect": 60}),
        _ => json!({"server": false, "reconnect-ms": 60_000}),
    };
    add_socket(monitor, &id, address, role).ok()?;
    let deadline = Instant::now() + PATIENCE;
    let fault = loop {
        let overdue = Instant::now() >= deadline;
        let property = json!({"path": format!("/chardevs/{id}"), "property": "connected"});
        if !monitor.call("qom-get", property).is_ok_and(|connected| connected == false) {
            break None;
        } else if overdue {
            break Some(
                "no connection; the address is wrong, or a firewall blocks that port".into(),
            );
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    remove(monitor, &id);
    fault
}

fn add_socket(
    monitor: &mut Monitor,
    id: &str,
    address: &Address,
    mut socket: Value,
) -> Result<(), qmp::Error> {
    let port = address.port.unwrap_or(0).to_string();
    socket["addr"] = json!({"type": "inet", "data": {"host": address.host, "port": port}});
    let device = json!({"id": id, "backend": {"type": "socket", "data": socket}});
    monitor.call("chardev-add", device).map(drop)
}

fn remove(monitor: &mut Monitor, id: &str) {
    let _ = monitor.call("chardev-remove", json!({"id": id}));
}
