//! Opening a monitor's socket within a time limit.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::time::Duration;

use pageferry_units::input::QmpAddress;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub(super) fn open(address: &QmpAddress, patience: Duration) -> io::Result<OwnedFd> {
    let socket = match address {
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
    Ok(socket)
}
