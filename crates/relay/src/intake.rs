//! Where this host's programs hand their connections to the relay.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Domain, Socket, Type};

use crate::StartError;

/// The loopback port to which the [`Rule`](crate::Rule) turns connections. Only root may listen on
/// it, so no user gets a guest's memory while the relay is down.
pub const INTAKE_PORT: u16 = 297;
const BACKLOG: i32 = 1024;
/// The program's send buffer grows with this, and what both hold at switchover is downtime.
const RECEIVE_BUFFER_LEN: usize = 64 << 10;
/// Linux also sizes that send buffer by the segment, and loopback's 64 KiB make it up to 4 MiB.
/// It counts each segment with its headers as the next power of two, so this is just below one.
const SEGMENT_LEN: u32 = 15_000;

/// A socket on loopback whose connections the relay carries.
pub struct Intake {
    socket: Socket,
    /// `None` if it is where each connection was going before the rule turned it.
    destination: Option<SocketAddr>,
}

impl Intake {
    /// Those for the rule: IPv4, and IPv6 if the host has it.
    pub fn for_rule() -> Result<Vec<Self>, StartError> {
        let four = Self::listen((Ipv4Addr::LOCALHOST, INTAKE_PORT).into(), None)?;
        match Self::listen((Ipv6Addr::LOCALHOST, INTAKE_PORT).into(), None) {
            Err(StartError::Listen { cause, .. }) if cause.kind() != io::ErrorKind::AddrInUse => {
                tracing::info!("carrying no IPv6: {cause}");
                Ok(vec![four])
            }
            six => Ok(vec![four, six?]),
        }
    }

    /// One on a free port, whose connections all go to `destination`. It needs no rule and no root.
    pub fn to(destination: SocketAddr) -> Result<Self, StartError> {
        Self::listen((Ipv4Addr::LOCALHOST, 0).into(), Some(destination))
    }

    fn listen(addr: SocketAddr, destination: Option<SocketAddr>) -> Result<Self, StartError> {
        let listen = || {
            let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            socket.set_recv_buffer_size(RECEIVE_BUFFER_LEN)?;
            socket.set_tcp_mss(SEGMENT_LEN)?;
            socket.bind(&addr.into())?;
            socket.listen(BACKLOG)?;
            Ok(Self { socket, destination })
        };
        listen().map_err(|cause| StartError::Listen { addr, cause })
    }

    /// Where it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// The next connection, and where it is meant to go. `None` if it came here by itself.
    pub(crate) fn accept(&self) -> io::Result<Option<(Socket, SocketAddr)>> {
        let (socket, caller) = self.socket.accept()?;
        let original = || {
            let known =
                if caller.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
            known.ok()?.as_socket().filter(|destination| !destination.ip().is_loopback())
        };
        Ok(self.destination.or_else(original).map(|destination| (socket, destination)))
    }
}

impl AsFd for Intake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
