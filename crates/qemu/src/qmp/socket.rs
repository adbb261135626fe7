//! Opening a monitor's socket within a time limit.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use pageferry_units::input::QmpAddress;
use rustix::net::AddressFamily;
use rustix::net::sockopt::{socket_domain, socket_peercred};
use rustix::process::Pid;
use socket2::{Domain, SockAddr, Socket, Type};

use super::ssh;
use crate::interrupt::Interrupt;
use crate::process::Owned;

/// The process at the other end, if this is a Unix socket.
pub(crate) fn peer_of(socket: impl AsFd) -> Option<Pid> {
    socket_domain(&socket).ok().filter(|&domain| domain == AddressFamily::UNIX)?;
    socket_peercred(&socket).ok().map(|credentials| credentials.pid)
}

pub(super) fn open(
    address: &QmpAddress,
    patience: Duration,
    interrupt: &Interrupt,
) -> io::Result<(OwnedFd, Option<Owned>)> {
    let socket = match address {
        QmpAddress::Ssh(address) => {
            return ssh::open(address, patience, interrupt)
                .map(|(socket, ssh)| (socket, Some(ssh)));
        }
        QmpAddress::Unix(path) => {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            // Also bounds `connect`, which waits while the backlog of a busy monitor is full.
            socket.set_write_timeout(Some(patience))?;
            socket.connect(&SockAddr::unix(path)?)?;
            socket.into()
        }
        QmpAddress::Tcp(address) => {
            let mut outcome = Err(io::ErrorKind::NotFound.into());
            for candidate in address.resolve()? {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(&candidate, patience));
            }
            let stream = outcome?;
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(patience))?;
            stream.into()
        }
    };
    Ok((socket, None))
}
