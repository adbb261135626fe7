//! What both `migrate` and `evacuate` ask of this host's network.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use pageferry_units::input::Address;
use socket2::{Domain, Socket, Type};

/// Looks a host up. IPv4 comes first, as QEMU refuses IPv6 on a RoCE NIC.
pub(crate) fn resolve(address: &Address) -> io::Result<SocketAddr> {
    address.resolve()?.into_iter().min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::NotFound.into())
}

/// Connecting a UDP socket sends nothing, but shows the address that the kernel would send from.
pub(crate) fn is_own(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let target = SocketAddr::new(address, 9);
    let socket = Socket::new(Domain::for_address(target), Type::DGRAM, None).map(UdpSocket::from);
    let sender = socket.and_then(|it| it.connect(target).and(it.local_addr()));
    address.is_loopback() || address.is_unspecified() || sender.is_ok_and(|it| it.ip() == address)
}
