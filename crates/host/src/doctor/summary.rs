//! A running relay, as `check` and `doctor` show it.

use pageferry_relay::Status;
use serde::Serialize;

/// Its release, its rule and its port.
#[derive(Debug, Serialize, derive_more::Display)]
#[display(
    "pageferry {release}, ports {ports} (peers: {peers}) through port {relay_port}, {}",
    if *encrypted { "encrypted" } else { "in clear text" }
)]
pub struct Summary {
    release: String,
    ports: String,
    peers: String,
    relay_port: u16,
    encrypted: bool,
}

impl From<&Status> for Summary {
    fn from(Status { release, port, rule, .. }: &Status) -> Self {
        Self {
            release: release.clone(),
            ports: rule.ports.to_string(),
            peers: rule.peers.to_string(),
            relay_port: *port,
            encrypted: rule.keyed,
        }
    }
}
