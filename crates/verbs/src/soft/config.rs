//! How the soft device is set up.

use std::net::SocketAddr;
use std::time::Duration;

use pageferry_iwarp::lane::MAX_LANES;

use super::qemu_host::QemuHost;
use super::reactor;
use super::secure::KeyFile;
use crate::{Error, Result};

/// Lanes cost descriptors, and a process with many connections has its cores busy without them.
pub(super) const MAX_CONNECTIONS_WITH_LANES: u32 = 64;

/// Whom the soft device talks to, and how.
#[derive(Clone, Debug, Default)]
pub enum Security {
    /// Clear text, on loopback only.
    #[default]
    LoopbackOnly,
    /// Clear text, to anyone.
    Insecure,
    /// Encrypted, to anyone who has a key of this file. It never falls back to clear text.
    Key(KeyFile),
}

impl Security {
    /// The `SO_PRIORITY` with which a device that has a key opens its TCP connections, so that a
    /// firewall rule can tell them from others. Any user may set it, it never leaves the host, and
    /// no type of service maps to it.
    pub const KEYED_PRIORITY: u32 = 5;
    /// The same for a device without a key.
    pub const CLEAR_PRIORITY: u32 = 3;

    pub(super) fn dial_priority(&self) -> u32 {
        if self.key().is_some() { Self::KEYED_PRIORITY } else { Self::CLEAR_PRIORITY }
    }

    pub(super) fn key(&self) -> Option<&KeyFile> {
        if let Self::Key(key) = self { Some(key) } else { None }
    }
    /// Checks what can be known before any packet is sent.
    pub(super) fn permit(&self, action: &'static str, addr: SocketAddr) -> Result<()> {
        match self {
            Self::LoopbackOnly if !addr.ip().to_canonical().is_loopback() => {
                Err(Error::BeyondLoopback { action, addr })
            }
            Self::Key(key) => Ok(key.read().map(drop)?),
            _ => Ok(()),
        }
    }
}

/// Settings of the soft device. The defaults suit almost everyone.
#[derive(Clone, Debug)]
pub struct SoftConfig {
    /// Whom it talks to, and how.
    pub security: Security,
    /// A connection fails when its peer has been silent or stuck for this long.
    pub stall_timeout: Duration,
    /// Extra TCP connections for bulk writes, up to 16. `None` follows the number of cores.
    /// The smaller wish of the two ends counts.
    pub lanes: Option<u8>,
    /// Offers and accepts pageferry's extensions. Without them the wire is plain iWARP.
    pub extensions: bool,
    /// Asks for a CRC on every frame, which also turns lanes off. A peer's wish is always followed.
    pub crc: bool,
    /// Follows and speeds up a migration, on each connection that begins with QEMU's handshake.
    pub qemu_aware: bool,
    /// What lets such a migration keep its downtime limit at full speed. Without it the device has
    /// to allow for any limit up to two seconds, and for any amount of dirty memory.
    pub qemu_host: Option<&'static dyn QemuHost>,
}

impl Default for SoftConfig {
    fn default() -> Self {
        Self {
            security: Security::default(),
            stall_timeout: Duration::from_secs(10),
            lanes: None,
            extensions: true,
            crc: false,
            qemu_aware: false,
            qemu_host: None,
        }
    }
}

impl SoftConfig {
    /// The number that [`lanes`](Self::lanes) comes to on this host. It is 0 without the feature
    /// `compression`, since any peer may compress on a lane.
    pub fn lanes_wanted(&self) -> u8 {
        let most = if cfg!(feature = "compression") { MAX_LANES } else { 0 };
        self.lanes.unwrap_or_else(reactor::width).min(most)
    }

    /// The most sockets that this many connections take.
    pub fn sockets_for(&self, connections: u64) -> u64 {
        connections
            + connections.min(MAX_CONNECTIONS_WITH_LANES.into()) * u64::from(self.lanes_wanted())
    }

    /// The stall timeout, within what a timer and the wire can hold.
    pub(super) fn patience(&self) -> Duration {
        self.stall_timeout.clamp(Duration::from_millis(10), Duration::from_millis(u32::MAX.into()))
    }
}
