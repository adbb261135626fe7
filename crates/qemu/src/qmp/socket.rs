//! Opening a monitor's socket within a time limit.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use pageferry_units::input::QmpAddress;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_domain, socket_peercred};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Pid;

use super::ssh::{self, Ssh};
use crate::interrupt::Interrupt;

/// The process at the other end, if this is a Unix socket.
pub(crate) fn peer_of(socket: impl AsFd) -> Option<Pid> {
    socket_domain(&socket).ok().filter(|&domain| domain == AddressFamily::UNIX)?;
    socket_peercred(&socket).ok().map(|credentials| credentials.pid)
}

pub(super) fn open(
    address: &QmpAddress,
    patience: Duration,
    interrupt: &Interrupt,
) -> io::Result<(OwnedFd, Option<Ssh>)> {
    let socket = match address {
        QmpAddress::Ssh(address) => {
            return ssh::open(address, patience, interrupt)
                .map(|(socket, ssh)| (socket, Some(ssh)));
        }
        QmpAddress::Unix(path) => {
            let socket = rustix::net::socket_with(
                AddressFamily::UNIX,
                SocketType::STREAM,
                SocketFlags::CLOEXEC,
                None,
            )?;
            // Also bounds `connect`, which waits while the backlog of a busy monitor is full.
            set_socket_timeout(&socket, Timeout::Send, Some(patience))?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
            socket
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
