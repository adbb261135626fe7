//! For the relay's ways: two relays on threads of this process. QEMU is told to connect to the
//! first, as no rule turns it there.

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;

use pageferry_relay::{DEFAULT_PORT, DeviceChoice, Intake, Ports, Relay, Settings};
use pageferry_verbs::SoftConfig;

use super::course::Course;
use crate::bench::device;

/// They end when this is dropped.
pub(super) struct Relays {
    /// Where the source has to connect.
    pub entrance: SocketAddr,
    _stops: Vec<UnixStream>,
}

impl Relays {
    pub(super) fn to(destination: SocketAddr, course: &Course) -> anyhow::Result<Self> {
        let settings = Settings {
            security: device::security(course.args.key.as_deref())?,
            device: DeviceChoice::Soft,
            port: DEFAULT_PORT,
            ports: Ports::new(destination.port(), destination.port()).unwrap_or(Ports::LIBVIRT),
            stall_timeout: SoftConfig::default().stall_timeout,
        };
        let (near, mut far) = (Relay::new(settings.clone())?, Relay::new(settings)?);
        far.listen(Some(destination.ip()))?;
        let intake = Intake::to(destination)?;
        let mut relays = Self { entrance: intake.local_addr()?, _stops: Vec::new() };
        for (relay, intakes) in [(near, vec![intake]), (far, Vec::new())] {
            let (stop, stopped) = UnixStream::pair()?;
            std::thread::spawn(move || {
                relay.run(&intakes, &stopped, |it| tracing::debug!("{it:?}"))
            });
            relays._stops.push(stop);
        }
        Ok(relays)
    }
}
