//! The log's line for a stream.

use std::fmt;
use std::net::SocketAddr;

use pageferry_relay::{Direction, Report};
use pageferry_units::human;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(super) struct Line(pub Report);

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(report) = self;
        match report.direction {
            _ if report.port == 0 => write!(f, "a check from {}", report.peer)?,
            Direction::Outgoing => write!(f, "to {}", SocketAddr::new(report.peer, report.port))?,
            Direction::Incoming => write!(f, "from {} to port {}", report.peer, report.port)?,
        }
        if let Some(device) = report.device.as_ref().filter(|_| report.port != 0) {
            write!(f, " on {device}: sent {}", human::size(report.sent_bytes))?;
            if report.wire_bytes > 0 {
                write!(f, " ({} on the wire)", human::size(report.wire_bytes))?;
            }
            let (received, time) =
                (human::size(report.received_bytes), human::duration(report.duration));
            write!(f, ", received {received}, in {time}")?;
        }
        report.error.as_ref().map_or(Ok(()), |error| write!(f, ": failed: {error}"))
    }
}
