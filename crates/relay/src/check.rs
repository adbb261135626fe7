//! Whether a migration through the relays would work. It touches no migration port.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use pageferry_units::human::as_milliseconds;
use pageferry_verbs::{ConnectionError, Error, Security};
use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use serde::Serialize;

use crate::devices::{Devices, Width};
use crate::probe::Probe;
use crate::stream::call;
use crate::wire::Purpose;
use crate::{CheckError, Ports, Settings, Status, StreamError};

/// How long [`check`] waits for a host that is silent.
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
/// Fills several packets of the largest MTU that a network has.
const LARGE_LEN: usize = 32 << 10;

/// How much a check finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// All but the rate, in about a dozen round trips.
    Quick,
    /// The rate too, for which it fills the link for just over a second.
    Rate,
}

/// A way on which a migration would work.
#[derive(Clone, Debug)]
pub struct Checked {
    /// This host's relay.
    pub relay: Status,
    /// The other's, and the link.
    pub path: Path,
}

/// Another host's relay, and the link to it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Path {
    /// The version of its pageferry.
    pub release: String,
    /// The version of the relays' protocol that both use.
    pub protocol: u8,
    /// The ports that it serves.
    pub ports: Ports,
    /// The name of the device that reached it.
    pub device: String,
    /// The path MTU, if the kernel tells it. Packets of that size have arrived.
    pub mtu: Option<u32>,
    /// The shortest of a few, from relay to relay.
    #[serde(rename = "round_trip_ms", serialize_with = "as_milliseconds")]
    pub round_trip: Duration,
    /// What one stream carried, of bytes that do not compress. Only with [`Depth::Rate`].
    pub bytes_per_second: Option<f64>,
}

impl Path {
    /// Fails unless the other relay serves all of the ports that this host's carries.
    pub fn serves(&self, here: Ports) -> Result<(), CheckError> {
        let there = self.ports;
        if there.covers(here) { Ok(()) } else { Err(CheckError::PortsDiffer { here, there }) }
    }
}

/// Succeeds if a TCP connection to the migration ports of `host` would go through both relays.
///
/// The port of `host` is ignored. `security` has to be that of this host's relay.
pub fn check(host: SocketAddr, security: &Security, depth: Depth) -> Result<Checked, CheckError> {
    let relay = Status::ask()?;
    relay.carries_to(host.ip())?;
    let path = check_path(host, &relay.settings_for_check(security)?, depth)?;
    path.serves(relay.rule.ports)?;
    Ok(Checked { relay, path })
}

impl Status {
    /// Settings with which [`check_path`] calls as this relay would.
    pub fn settings_for_check(&self, security: &Security) -> Result<Settings, CheckError> {
        let security = match (security, self.rule.keyed) {
            (Security::Key(_), true) => security.clone(),
            (Security::Key(_), false) => return Err(CheckError::HasNoKey),
            (_, true) => return Err(CheckError::NeedsKey),
            (_, false) => Security::Insecure,
        };
        let (device, port, ports) = (self.device, self.port, self.rule.ports);
        Ok(Settings { security, device, port, ports, stall_timeout: CHECK_TIMEOUT })
    }
}

/// Calls the relay of `host` as one with `settings` would. This host needs no relay.
pub fn check_path(host: SocketAddr, settings: &Settings, depth: Depth) -> Result<Path, CheckError> {
    let devices = Devices::open(settings.device, &settings.security, settings.stall_timeout)?;
    let devices: Vec<_> = devices.for_stream(Width::Wide).cloned().collect();
    let (link, answer, device) =
        call(host, &devices, Width::Wide, |ring| Purpose::Probe { ring }, settings)?;
    let ends = (link.connection().local_addr(), link.connection().peer_addr());
    let mut probe = Probe::new(link).map_err(StreamError::from)?;
    let round_trip = probe.round_trip(1)?.min(probe.round_trip(1)?).min(probe.round_trip(1)?);
    probe.round_trip(LARGE_LEN).map_err(|error| match error {
        StreamError::Device(Error::Connection(ConnectionError::Stalled(_))) => {
            Error::Connection(ConnectionError::PacketsLost).into()
        }
        error => error,
    })?;
    Ok(Path {
        release: answer.release.map(|number| number.to_string()).join("."),
        protocol: answer.version,
        ports: answer.ports,
        device: device.attributes().name.clone(),
        mtu: path_mtu(ends),
        round_trip,
        bytes_per_second: (depth == Depth::Rate)
            .then(|| probe.rate().map(f64::round))
            .transpose()?,
    })
}

/// What the kernel has learnt from the large packets. Connecting a UDP socket sends nothing.
fn path_mtu((mut local, peer): (SocketAddr, SocketAddr)) -> Option<u32> {
    local.set_port(0);
    let socket = UdpSocket::bind(local).ok()?;
    socket.connect(peer).ok()?;
    if peer.is_ipv4() { ip_mtu(&socket) } else { ipv6_mtu(&socket) }.ok()
}
