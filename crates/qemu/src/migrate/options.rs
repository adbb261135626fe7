//! What the operator asks of a migration.

use std::time::Duration;

use pageferry_units::input::{Address, QmpAddress};

/// Which guest goes where, and within which limits.
#[derive(Clone, Debug)]
pub struct Options {
    /// The source's monitor.
    pub from: QmpAddress,
    /// The destination's monitor.
    pub to: QmpAddress,
    /// Where the source reaches the destination; `None` for where ssh does. Without a port, a free one is chosen.
    pub address: Option<Address>,
    /// Where the destination listens, if not on `address`.
    pub listen: Option<Address>,
    /// How the guest may travel.
    pub transport: Transport,
    /// Whether the ordinary stream may go beyond loopback in clear text.
    pub insecure: bool,
    /// The most time that the rest of memory may take while the guest is paused.
    pub max_downtime: Duration,
    /// In bytes a second.
    pub bandwidth: Option<u64>,
    /// How long a copy may stand still, or a monitor be silent.
    pub stall_timeout: Duration,
    /// How long the whole copy may take.
    pub timeout: Duration,
    /// Whether a guest that outruns the link may be slowed down.
    pub throttle: bool,
    /// QEMU's `rdma-pin-all`; `None` to have it chosen.
    pub pin_all: Option<bool>,
}

/// Which of QEMU's transports to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// `rdma:` if it can carry the guest, and else the ordinary stream.
    Auto,
    /// Only `rdma:`.
    Rdma,
    /// Only the ordinary stream, through the relay if there is one.
    Tcp,
}
