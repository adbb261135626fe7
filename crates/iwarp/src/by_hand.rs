//! Connecting queue pairs from exchanged GIDs and numbers, which iWARP does not define.
//!
//! A GID holds the address at which its device listens, and a random token. Of two queue pairs the
//! one with the lower [`QueuePairName`] dials, with an [`Introduction`] as private data.

use std::net::{Ipv4Addr, SocketAddrV4};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Tells a device from all others. Only those who were given its GID know it.
pub type Token = [u8; 9];

/// Makes a GID look like a unique local IPv6 address.
const MARK: u8 = 0xfd;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Gid {
    mark: u8,
    token: Token,
    port: U16,
    ip: [u8; 4],
}

/// The GID of the device that listens at `addr`.
pub fn encode_gid(token: Token, addr: SocketAddrV4) -> [u8; 16] {
    zerocopy::transmute!(Gid {
        mark: MARK,
        token,
        port: addr.port().into(),
        ip: addr.ip().octets()
    })
}

/// `None` if it is no GID of a soft device.
pub fn decode_gid(gid: [u8; 16]) -> Option<(Token, SocketAddrV4)> {
    let Gid { mark, token, port, ip } = zerocopy::transmute!(gid);
    (mark == MARK).then(|| (token, SocketAddrV4::new(Ipv4Addr::from(ip), port.get())))
}

/// One queue pair of one device.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct QueuePairName {
    token: Token,
    number: [u8; 4],
}

impl QueuePairName {
    /// Queue pair `number` of the device with `token`.
    pub fn new(token: Token, number: u32) -> Self {
        Self { token, number: U32::new(number).to_bytes() }
    }
}

/// Who calls whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    /// The end that dials.
    pub from: QueuePairName,
    /// The end that answers.
    pub to: QueuePairName,
}

impl Introduction {
    /// The private data.
    pub fn encode(&self) -> Vec<u8> {
        self.as_bytes().to_vec()
    }

    /// `None` if the private data is something else.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok()
    }
}
