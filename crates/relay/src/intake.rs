//! Where this host's programs hand their connections to the relay.

use std::fmt::Display;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{SendFlags, send};
use socket2::{Domain, Socket, Type};

use crate::StartError;
use crate::buffer::Buffer;

/// The loopback port to which the [`Rule`](crate::Rule) turns connections. Only root may listen on
/// it, so no user gets a guest's memory while the relay is down.
pub const INTAKE_PORT: u16 = 297;
/// Nothing listens on this address, and the rule turns its [`INTAKE_PORT`] to the relay too. So an
/// answer from there shows that the rule is in force.
pub(crate) const RULE_WITNESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const BACKLOG: i32 = 1024;
/// Linux sizes a program's send buffer by the segment, and loopback's 64 KiB make it up to 4 MiB.
/// It counts each segment with its headers as the next power of two, so this is just below one.
const SEGMENT_LEN: u32 = 3_500;

/// A socket on loopback whose connections the relay carries.
pub struct Intake {
    socket: Socket,
    destination: Destination,
}

/// Where the connections of an intake go.
#[derive(Clone)]
enum Destination {
    Fixed(SocketAddr),
    /// Where each was going before the rule turned it. One that was meant for the relay itself is
    /// told this line.
    Original {
        status: String,
    },
}

impl Intake {
    /// Those for the rule: IPv4, and IPv6 if the host has it. They tell `status` to whoever asks.
    pub fn for_rule(status: &impl Display) -> Result<Vec<Self>, StartError> {
        let original = Destination::Original { status: status.to_string() };
        let four = Self::listen((Ipv4Addr::LOCALHOST, INTAKE_PORT).into(), original.clone())?;
        match Self::listen((Ipv6Addr::LOCALHOST, INTAKE_PORT).into(), original) {
            Err(StartError::Listen { cause, .. }) if cause.kind() != io::ErrorKind::AddrInUse => {
                tracing::info!("carrying no IPv6: {cause}");
                Ok(vec![four])
            }
            six => Ok(vec![four, six?]),
        }
    }

    /// One on a free port, whose connections all go to `destination`. It needs no rule and no root.
    pub fn to(destination: SocketAddr) -> Result<Self, StartError> {
        Self::listen((Ipv4Addr::LOCALHOST, 0).into(), Destination::Fixed(destination))
    }

    fn listen(addr: SocketAddr, destination: Destination) -> Result<Self, StartError> {
        let listen = || {
            let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            Buffer::start_small(&socket)?;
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
        let status = match &self.destination {
            Destination::Fixed(destination) => return Ok(Some((socket, *destination))),
            Destination::Original { status } => status,
        };
        let original =
            if caller.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
        match original.ok().and_then(|original| original.as_socket()) {
            Some(original) if !original.ip().is_loopback() => Ok(Some((socket, original))),
            _ => {
                // Whoever has asked may have gone.
                let _ = send(&socket, status.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
                Ok(None)
            }
        }
    }
}

impl AsFd for Intake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
