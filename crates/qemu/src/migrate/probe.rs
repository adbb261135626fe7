//! What the network of the calling thread has between it and a destination: a relay, a firewall, a smaller MTU.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use pageferry_relay::Status;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

/// Long enough for TCP to repeat a lost first packet.
pub(super) const PATIENCE: Duration = Duration::from_millis(2500);
/// Three times what [`SEND_BUFFER`] holds, so it can be written only if the peer acknowledges it. It fits the peer's
/// receive buffer unread.
const PROBE_LEN: usize = 48 << 10;
/// The kernel doubles it, which leaves room for a jumbo frame.
const SEND_BUFFER: usize = 8 << 10;

/// A relay that carries connections to some host.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Relay {
    pub ports: RangeInclusive<u16>,
    pub has_key: bool,
}

/// The relay that carries connections to the host of `target`, or why none does.
pub(super) fn relay_to(target: SocketAddr) -> Result<Relay, String> {
    let status = Status::ask().map_err(|error| error.to_string())?;
    status.carries_to(target.ip()).map_err(|error| error.to_string())?;
    if crate::network::is_own(target.ip()) {
        return Err("it carries nothing to an address of the source's own; use 127.0.0.1".into());
    }
    let ports = status.rule.ports;
    Ok(Relay { ports: ports.first()..=ports.last(), has_key: status.rule.keyed })
}

/// What is wrong with a path.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
pub(super) enum Fault {
    #[error("no answer; a firewall drops that port, or the host is down")]
    Dropped,
    #[error(
        "nothing listens there; the address is not the destination's, or a firewall rejects it"
    )]
    Refused,
    #[error("something other than the destination answers there")]
    NotGreeted,
    #[error(
        "small packets arrive and large ones do not; the MTU is smaller somewhere on the path than on these \
         hosts, so lower theirs or let ICMP through"
    )]
    BlackHole,
    #[error("no connection; the address is wrong, or a firewall blocks that port")]
    NoConnection,
    #[error("{0}")]
    Other(String),
}

/// Calls `target`. If the destination `greets`, that tells it from a stranger or a relay that gets no further.
pub(super) fn call(target: SocketAddr, greets: bool) -> Result<(), Fault> {
    let socket = connect(target).map_err(|error| match error.kind() {
        ErrorKind::TimedOut => Fault::Dropped,
        ErrorKind::ConnectionRefused => Fault::Refused,
        ErrorKind::ConnectionReset => Fault::NotGreeted,
        _ => Fault::Other(error.to_string()),
    })?;
    if greets && (&socket).read_exact(&mut [0]).is_err() {
        return Err(Fault::NotGreeted);
    }
    // A listener that hangs up on us has received what we sent.
    match (&socket).write_all(&[0; PROBE_LEN]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(Fault::BlackHole),
        _ => Ok(()),
    }
}

fn connect(target: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
    socket.set_send_buffer_size(SEND_BUFFER)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE / 2))?;
    // Closing resets the connection, so nothing lingers on the port.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.connect_timeout(&target.into(), PATIENCE)?;
    Ok(socket)
}
