//! What the operator asks of a migration.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use pageferry_units::input::{Address, QmpAddress};

use super::limits::SAFE_WITHOUT_PIN_ALL;

/// Which guest goes where, and within which limits.
#[derive(Clone, Debug)]
pub struct Options {
    /// The source's monitor.
    pub from: QmpAddress,
    /// The destination's monitor.
    pub to: QmpAddress,
    /// Where the source reaches the destination, with a port.
    pub address: Address,
    /// Where the destination listens, with a port.
    pub listen: Address,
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

impl Options {
    /// Pin-all is faster, but QEMU then counts zero pages against the bandwidth, although they hardly use the link.
    pub(super) fn pin_all(&self) -> bool {
        self.pin_all.unwrap_or(self.bandwidth.is_none() || self.max_downtime < SAFE_WITHOUT_PIN_ALL)
    }

    /// `address` and `listen` in numbers. Names are looked up here, once: on the destination its own name often
    /// means 127.0.1.1.
    pub(super) fn endpoints(&self) -> anyhow::Result<[Address; 2]> {
        let address = numeric(&self.address)?;
        let listen =
            if self.listen == self.address { address.clone() } else { numeric(&self.listen)? };
        Ok([address, listen])
    }
}

fn numeric(address: &Address) -> anyhow::Result<Address> {
    if address.host.contains(':') {
        return Ok(address.clone());
    }
    let unknown = || format!("cannot find the host {}", address.host);
    // IPv4 first: QEMU refuses IPv6 on a RoCE NIC.
    let found =
        address.resolve().with_context(unknown)?.into_iter().min_by_key(SocketAddr::is_ipv6);
    Ok(Address { host: found.with_context(unknown)?.ip().to_string(), port: address.port })
}
