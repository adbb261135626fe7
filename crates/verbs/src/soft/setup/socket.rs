//! The sockets of a handshake.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::Stream;

/// `select` takes no descriptor from this number up.
const FD_SETSIZE: RawFd = 1024;

pub(super) fn new_socket(addr: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    Ok(make_way(socket))
}

pub(super) fn bound_socket(addr: SocketAddr) -> io::Result<Socket> {
    let socket = new_socket(addr)?;
    socket.bind(&addr.into())?;
    Ok(socket)
}

/// Leaves half of the descriptors that `select` takes to the program, if the limit allows higher ones.
pub(super) fn make_way(socket: Socket) -> Socket {
    if !(FD_SETSIZE / 2..FD_SETSIZE).contains(&socket.as_raw_fd()) {
        return socket;
    }
    rustix::io::fcntl_dupfd_cloexec(&socket, FD_SETSIZE).map_or(socket, Socket::from)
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
