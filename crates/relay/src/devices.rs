//! The devices on which a relay listens and dials.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use pageferry_verbs::{Device, Error, Listener, Security, SoftConfig, Transport};

use crate::StartError;

/// Which device carries the streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum DeviceChoice {
    /// Without a key, a NIC to the hosts that it reaches. Otherwise the soft device.
    Auto,
    /// The soft device alone.
    Soft,
    /// The first usable NIC alone.
    Nic,
}

/// How much a stream is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    /// The first stream to a port, which may be a whole migration.
    Wide,
    /// A further one, such as a multifd channel. Its program spreads the work already.
    Narrow,
}

impl Width {
    /// A ring has to outlast a full link's sockets, or the soft device would not start compressing.
    /// The pace then keeps most of it empty. It is a multiple of [`PIECE_LEN`](crate::wire::PIECE_LEN).
    pub(crate) fn ring_len(self) -> usize {
        match self {
            Self::Wide => 4 << 20,
            Self::Narrow => 1 << 20,
        }
    }

    /// A multiple of a piece too.
    pub(crate) fn staging_len(self) -> usize {
        match self {
            Self::Wide => 1 << 20,
            Self::Narrow => 512 << 10,
        }
    }

    /// Few, as each lane holds bytes back and, once it compresses, takes over 1 MiB.
    fn lanes(self) -> u8 {
        match self {
            Self::Wide => 2,
            Self::Narrow => 1,
        }
    }
}

/// A device that listens.
pub(crate) struct Port {
    pub device: Device,
    pub listener: Listener,
}

pub(crate) struct Devices {
    nic: Option<Device>,
    /// One for wide streams and one for narrow ones, as the number of lanes is a device's setting.
    soft: Option<[Device; 2]>,
}

impl Devices {
    pub(crate) fn open(
        choice: DeviceChoice,
        security: &Security,
        stall_timeout: Duration,
    ) -> Result<Self, StartError> {
        let nic = match (choice, security) {
            (DeviceChoice::Nic, _) => Some(Device::nic(None)?),
            (DeviceChoice::Auto, Security::Insecure) => Device::nic(None).ok(),
            _ => None,
        };
        let soft = |width: Width| {
            let (security, lanes) = (security.clone(), Some(width.lanes()));
            Device::soft(SoftConfig { security, stall_timeout, lanes, ..SoftConfig::default() })
        };
        let soft = (choice != DeviceChoice::Nic).then(|| [Width::Wide, Width::Narrow].map(soft));
        Ok(Self { nic, soft })
    }

    /// The devices to try for a stream, best first.
    pub(crate) fn for_stream(&self, width: Width) -> impl Iterator<Item = &Device> {
        self.nic.iter().chain(self.soft.as_ref().map(|soft| &soft[width as usize]))
    }

    /// Listens on `port` of `host`, or else of all addresses.
    pub(crate) fn listen(
        &mut self,
        host: Option<IpAddr>,
        port: u16,
    ) -> Result<Vec<Port>, StartError> {
        let mut ports = Vec::new();
        if let Some([wide, _]) = &self.soft {
            ports = listen_on(wide, host, port)?;
        }
        match self.nic.as_ref().map(|nic| listen_on(nic, host, port)).transpose() {
            Ok(more) => ports.extend(more.into_iter().flatten()),
            Err(error) if ports.is_empty() => return Err(error),
            // The kernel's siw wants the TCP port that the soft device has.
            Err(error) => {
                tracing::info!("using only the soft device: {error}");
                self.nic = None;
            }
        }
        Ok(ports)
    }
}

fn listen_on(device: &Device, host: Option<IpAddr>, port: u16) -> Result<Vec<Port>, StartError> {
    let listen = |host: IpAddr| {
        let listener = device.listen(SocketAddr::new(host, port)).map_err(|error| match error {
            Error::Socket { addr, source, .. } => StartError::Listen { addr, cause: source },
            error => error.into(),
        })?;
        Ok(Port { device: device.clone(), listener })
    };
    if let Some(host) = host {
        return Ok(vec![listen(host)?]);
    }
    // IPv6's wildcard usually takes IPv4 too, which then cannot listen by itself. On an iWARP NIC
    // it only keeps IPv4 out.
    let mut wildcards = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    if device.attributes().transport == Transport::Iwarp {
        wildcards.reverse();
    }
    match wildcards.map(listen) {
        [Err(_), Err(error)] => Err(error),
        outcomes => Ok(outcomes.into_iter().flatten().collect()),
    }
}
