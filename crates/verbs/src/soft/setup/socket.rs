//! The sockets of a handshake.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::Stream;

pub(super) fn bound_socket(addr: SocketAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&addr.into())?;
    Ok(socket)
}

pub(super) fn inet(addr: &SockAddr) -> SocketAddr {
    addr.as_socket().expect("the address of a TCP socket")
}

/// A standard peer sends no heartbeats, so TCP has to notice when its host is gone.
pub(super) fn keep_alive(stream: &Stream, timeout: Duration) -> Outcome {
    let interval = (timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600));
    let probes = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(3);
    stream.socket().set_tcp_keepalive(&probes).map_err(Fault::socket)
}
