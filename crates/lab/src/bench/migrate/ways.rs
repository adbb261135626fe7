//! The contenders. Each moves the same memory once and says what that cost.

use std::fmt::{self, Display};

use serde::Serialize;

/// A way to move a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Way {
    /// QEMU's own migration over one TCP connection
    Tcp,
    /// The same, encrypted
    TcpTls,
    /// QEMU's own migration over several
    Multifd,
    /// The same, compressed
    MultifdZstd,
    /// The same, encrypted
    MultifdTls,
    /// QEMU's own migration over one connection, sending differences from a cache as large as the guest
    Xbzrle,
    /// The same connection, with the guest changing sides after the first pass; a failure then loses it
    Postcopy,
    /// pageferry's soft device, with QEMU registering chunk by chunk
    Rdma,
    /// pageferry's soft device, with all memory registered at once
    RdmaPinAll,
    /// pageferry's soft device, driven by `pageferry migrate --no-throttle`
    Command,
    /// QEMU's own migration over one connection, through two of pageferry's relays
    Relay,
    /// The same over several
    RelayMultifd,
    /// pageferry's engine for Rust VMMs, with a thread that writes as the guest does
    Engine,
    /// A limit: only the non-zero bytes, over plain sockets
    BareTcp,
    /// A limit: only the non-zero bytes, copied in memory
    Memcpy,
}

impl Way {
    pub(super) fn is_ours(self) -> bool {
        self.is_rdma() || self.is_relayed() || self == Self::Engine
    }

    pub(super) fn is_rdma(self) -> bool {
        matches!(self, Self::Rdma | Self::RdmaPinAll | Self::Command)
    }

    pub(super) fn is_relayed(self) -> bool {
        matches!(self, Self::Relay | Self::RelayMultifd)
    }

    pub(super) fn is_tls(self) -> bool {
        matches!(self, Self::TcpTls | Self::MultifdTls)
    }

    pub(super) fn is_multifd(self) -> bool {
        matches!(self, Self::Multifd | Self::MultifdZstd | Self::MultifdTls | Self::RelayMultifd)
    }

    pub(super) fn has_qemu(self) -> bool {
        self != Self::Engine && !self.is_limit()
    }

    pub(super) fn can_take_a_link(self) -> bool {
        !self.is_relayed() && !self.is_limit()
    }

    fn is_limit(self) -> bool {
        matches!(self, Self::BareTcp | Self::Memcpy)
    }
}

/// A way with its setting.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Contender {
    pub way: Way,
    /// For the ways that are told how many connections or threads to use.
    pub channels: Option<u8>,
}

impl Contender {
    /// Each of `ways` with each count of `channels` that applies to it.
    pub(super) fn all(ways: &[Way], channels: &[u8]) -> Vec<Self> {
        let processors = std::thread::available_parallelism().map_or(2, usize::from);
        let usual = [u8::try_from(processors).unwrap_or(u8::MAX).clamp(2, 8)];
        let counts = if channels.is_empty() { &usual } else { channels };
        let variants = |&way: &Way| {
            if way.is_multifd() || way.is_limit() {
                counts.iter().map(|&count| Self { way, channels: Some(count) }).collect()
            } else {
                vec![Self { way, channels: None }]
            }
        };
        ways.iter().flat_map(variants).collect()
    }
}

impl Display for Contender {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = match self.way {
            way if way.is_ours() => "pageferry",
            way if way.is_limit() => "limit:",
            _ => "QEMU",
        };
        write!(out, "{owner} {}", self.way)?;
        self.channels.map_or(Ok(()), |count| write!(out, " x{count}"))
    }
}
