//! The options that `pageferry relay`, `pageferry setup relay` and the host's settings share.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use pageferry_relay::{DEFAULT_PORT, DeviceChoice, Peers, Ports, Rule, Settings};
use pageferry_units::input::{self, UsageError};
use pageferry_verbs::{Security, SoftConfig};

use crate::security::SecurityArgs;

/// Under this, a busy host would look like a frozen one.
const LEAST_STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// How a relay works. What is left out comes from the host's settings, or else is the default.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "relay-options")]
pub(crate) struct Options {
    /// The key, or its absence.
    #[command(flatten)]
    pub security: SecurityArgs,
    /// The migration ports, on this host and the others [default: 49152-49215]
    #[arg(long, value_name = "RANGE")]
    pub ports: Option<Ports>,
    /// The hosts to which connections are carried: all, none (only receive), or a list like
    /// 10.0.0.0/24,fd00::/64. Connections to other hosts stay in clear text [default: all]
    #[arg(long, value_name = "NETWORKS")]
    pub peers: Option<Peers>,
    /// The device between the relays: soft is iWARP over TCP, which encrypts and compresses; nic is
    /// only an RDMA NIC; auto is soft, but without a key a NIC to the hosts that it reaches [default: auto]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["auto", "soft", "nic"]).try_map(|name| name.parse::<DeviceChoice>()))]
    pub device: Option<DeviceChoice>,
    /// The port on which relays call each other, the same on every host [default: 7477]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..))]
    pub relay_port: Option<u16>,
    /// Fail a stream when the other relay is silent for this long [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = stall_timeout)]
    pub stall_timeout: Option<Duration>,
}

impl Options {
    /// These options, with those of `others` where they have none.
    #[must_use]
    pub(crate) fn or(self, others: Self) -> Self {
        Self {
            security: if self.security.is_given() { self.security } else { others.security },
            ports: self.ports.or(others.ports),
            peers: self.peers.or(others.peers),
            device: self.device.or(others.device),
            relay_port: self.relay_port.or(others.relay_port),
            stall_timeout: self.stall_timeout.or(others.stall_timeout),
        }
    }

    /// Fills in the defaults, and checks the key file and the options against each other.
    pub(crate) fn resolve(&self) -> anyhow::Result<(Settings, Rule)> {
        let security = self.security.load()?;
        if matches!(security, Security::LoopbackOnly) {
            let advice = "give --key FILE to encrypt (`pageferry keygen FILE` makes one), or --insecure for clear text";
            return Err(UsageError(advice.into()).into());
        }
        let ports = self.ports.unwrap_or(Ports::LIBVIRT);
        let peers = self.peers.clone().unwrap_or(Peers::All);
        let rule = Rule { ports, peers, keyed: matches!(security, Security::Key(_)) };
        let settings = Settings {
            security,
            device: self.device.unwrap_or(DeviceChoice::Auto),
            port: self.relay_port.unwrap_or(DEFAULT_PORT),
            ports,
            stall_timeout: self.stall_timeout.unwrap_or(SoftConfig::default().stall_timeout),
        };
        settings.check().map_err(|error| UsageError(error.to_string()))?;
        Ok((settings, rule))
    }
}

fn stall_timeout(text: &str) -> Result<Duration, UsageError> {
    let timeout = Some(input::duration(text)?).filter(|&time| time >= LEAST_STALL_TIMEOUT);
    timeout.ok_or_else(|| UsageError("a relay needs at least 1s".into()))
}
