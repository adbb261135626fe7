//! The log's line for a stream.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pageferry_relay::{Direction, Report};
use pageferry_units::human::{self, as_milliseconds};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(super) struct Line {
    /// `to` or `from` the peer.
    direction: &'static str,
    peer: IpAddr,
    port: u16,
    device: Option<String>,
    sent_bytes: u64,
    received_bytes: u64,
    wire_bytes: u64,
    #[serde(rename = "duration_ms", serialize_with = "as_milliseconds")]
    duration: Duration,
    error: Option<String>,
}

impl From<Report> for Line {
    fn from(report: Report) -> Self {
        Self {
            direction: if report.direction == Direction::Outgoing { "to" } else { "from" },
            peer: report.peer,
            port: report.port,
            device: report.device,
            sent_bytes: report.sent_bytes,
            received_bytes: report.received_bytes,
            wire_bytes: report.wire_bytes,
            duration: report.duration,
            error: report.error.map(|error| error.to_string()),
        }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.direction {
            _ if self.port == 0 => write!(f, "a check from {}", self.peer)?,
            "to" => write!(f, "to {}", SocketAddr::new(self.peer, self.port))?,
            _ => write!(f, "from {} to port {}", self.peer, self.port)?,
        }
        if let Some(device) = self.device.as_ref().filter(|_| self.port != 0) {
            write!(f, " on {device}: sent {}", human::size(self.sent_bytes))?;
            if self.wire_bytes > 0 {
                write!(f, " ({} on the wire)", human::size(self.wire_bytes))?;
            }
            let (received, time) =
                (human::size(self.received_bytes), human::duration(self.duration));
            write!(f, ", received {received}, in {time}")?;
        }
        self.error.as_ref().map_or(Ok(()), |error| write!(f, ": failed: {error}"))
    }
}
