//! What a relay tells the programs of its own host about itself.
//!
//! It is one line, to which later releases may add words:
//!
//! ```text
//! pageferry-relay RELEASE RELAY-PORT auto|soft|nic keyed|clear PORTS PEERS
//! ```

use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::time::Duration;

use crate::intake::RULE_WITNESS;
use crate::{CheckError, DeviceChoice, INTAKE_PORT, Rule, Settings};

const MAGIC: &str = "pageferry-relay";
const MAX_LEN: u64 = 1 << 20;
/// A relay answers from its main loop, which never waits for a stream.
const PATIENCE: Duration = Duration::from_secs(2);

/// The settings of a running relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// The version of its pageferry.
    pub release: String,
    /// The port on which it calls other relays.
    pub port: u16,
    /// Which device carries its streams.
    pub device: DeviceChoice,
    /// Which connections it carries, and whether it has a key.
    pub rule: Rule,
}

impl Status {
    /// That of a relay in this process.
    pub fn new(rule: Rule, settings: &Settings) -> Self {
        let release = env!("CARGO_PKG_VERSION").into();
        Self { release, port: settings.port, device: settings.device, rule }
    }

    /// Asks the relay of this network namespace, and fails unless its rule is in force. Any user may,
    /// and can trust the answer, as only root may listen on that port.
    pub fn ask() -> Result<Self, CheckError> {
        match Self::read_from(RULE_WITNESS) {
            Err(CheckError::NotRunning) => {
                Self::read_from(Ipv4Addr::LOCALHOST).and(Err(CheckError::RuleLost))
            }
            status => status,
        }
    }

    fn read_from(host: Ipv4Addr) -> Result<Self, CheckError> {
        let read = || {
            let relay = TcpStream::connect_timeout(&(host, INTAKE_PORT).into(), PATIENCE)?;
            relay.set_read_timeout(Some(PATIENCE))?;
            let line = io::read_to_string(relay.take(MAX_LEN))?;
            Self::parse(&line).ok_or(ErrorKind::InvalidData.into())
        };
        read().map_err(|error: io::Error| match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NetworkUnreachable => CheckError::NotRunning,
            ErrorKind::WouldBlock => CheckError::Silent(ErrorKind::TimedOut.into()),
            _ => CheckError::Silent(error),
        })
    }

    /// `None` unless it is a whole line of a relay's.
    pub fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.strip_suffix('\n')?.split_whitespace().collect();
        let [MAGIC, release, port, device, security @ ("keyed" | "clear"), ports, peers, ..] =
            words[..]
        else {
            return None;
        };
        let (ports, peers) = (ports.parse().ok()?, peers.parse().ok()?);
        Some(Self {
            release: release.into(),
            port: port.parse().ok()?,
            device: device.parse().ok()?,
            rule: Rule { ports, peers, keyed: security == "keyed" },
        })
    }

    /// Fails unless connections to the migration ports of `host` are turned to this relay.
    pub fn carries_to(&self, host: IpAddr) -> Result<(), CheckError> {
        let peers = &self.rule.peers;
        if peers.contains(host) {
            return Ok(());
        }
        Err(CheckError::NotAPeer { host, peers: peers.clone() })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { release, port, device, rule: Rule { ports, peers, keyed } } = self;
        let security = if *keyed { "keyed" } else { "clear" };
        writeln!(f, "{MAGIC} {release} {port} {device} {security} {ports} {peers}")
    }
}
