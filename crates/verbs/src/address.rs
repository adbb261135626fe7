//! Keys and addresses, each with a type of its own so that they cannot be mixed up.

/// Names a region in requests posted on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LocalKey(pub u32);

/// Names a region in requests posted by a peer. Never 0 on the soft device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteKey(pub u32);

/// An address under a key (an "iova"): the host address, unless the region was given another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceAddr(pub u64);

impl DeviceAddr {
    /// The address `bytes` further on. One that wraps is in no region, so the device refuses it.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }
}

/// Registered bytes on this host. The device checks them when it uses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalSlice {
    /// The first byte.
    pub addr: DeviceAddr,
    /// The number of bytes.
    pub len: usize,
    /// The region that holds them.
    pub key: LocalKey,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddr {
    /// The first byte.
    pub addr: DeviceAddr,
    /// The region that holds it.
    pub key: RemoteKey,
}

impl RemoteAddr {
    /// The place `bytes` further on in the same region.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self { addr: self.addr.offset(bytes), ..self }
    }
}

/// Names a queue pair on its device. It fits 24 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueuePairNumber(pub u32);

/// Names a device to a peer that connects queue pairs by hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

/// Narrows what a wildcard address stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// `[::]` leaves IPv4 and its port to others.
    pub ipv6_only: bool,
    /// Only the loopback interface counts. Before Linux 5.7 this has no effect without privilege.
    pub loopback_only: bool,
}
