//! How a relay works.

use std::time::Duration;

use pageferry_verbs::Security;

use crate::{DeviceChoice, INTAKE_PORT, Ports, StartError};

/// The port on which relays call each other.
pub const DEFAULT_PORT: u16 = 7477;

/// How a relay works.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whom it talks to, and how.
    pub security: Security,
    /// Which device carries the streams.
    pub device: DeviceChoice,
    /// The port on which it listens, and on which it calls other relays.
    pub port: u16,
    /// The ports of this host to which it connects for other relays.
    pub ports: Ports,
    /// A stream fails when the other relay has been silent for this long.
    pub stall_timeout: Duration,
}

impl Settings {
    /// Refuses settings with which no relay could work.
    pub fn check(&self) -> Result<(), StartError> {
        if let Some(port) = [self.port, INTAKE_PORT].into_iter().find(|&p| self.ports.contains(p)) {
            return Err(StartError::OwnPort { ports: self.ports, port });
        }
        match (self.device, &self.security) {
            (DeviceChoice::Nic, Security::Key(_)) => Err(StartError::KeyOnNic),
            _ => Ok(()),
        }
    }

    pub(crate) fn stall_ms(&self) -> u32 {
        self.stall_timeout.as_millis().try_into().unwrap_or(u32::MAX)
    }
}
