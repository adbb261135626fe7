//! The line that each migration leaves in QEMU's log.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::soft::counters::{Counter, Counters};

pub(super) struct Summary {
    pub peer: SocketAddr,
    pub is_encrypted: bool,
    pub lanes: usize,
    pub counters: Arc<Counters>,
}

impl Summary {
    /// Only a source can tell whether it `is_unfinished`.
    pub(super) fn line(&self, is_source: bool, is_unfinished: bool, time: Duration) -> String {
        let ending = match (is_unfinished, is_source) {
            (true, _) => "it did not finish".into(),
            (false, true) => format!("the limit was {}", self.limit_at_source()),
            (false, false) => format!("the limit was {}", self.limit_at_destination(time)),
        };
        let (way, traffic, verb) = match is_source {
            true => ("to", self.counters.sent(), "sent"),
            false => ("from", self.counters.received(), "received"),
        };
        let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
        format!(
            "migration {way} {}, {}: {} given and {} {verb} in {:.2} s; zeros saved {}, differences {} \
             and compression {}; {ending}",
            SocketAddr::new(self.peer.ip().to_canonical(), self.peer.port()),
            if self.is_encrypted { "encrypted" } else { "not encrypted" },
            mib(traffic.payload_bytes),
            mib(traffic.wire_bytes),
            time.as_secs_f64(),
            mib(traffic.zero_bytes),
            mib(traffic.unchanged_bytes),
            mib(traffic.compression_saved_bytes),
        )
    }

    fn limit_at_destination(&self, time: Duration) -> &'static str {
        let placing = Duration::from_micros(self.counters.get(Counter::PlacingMicros));
        match placing.as_secs_f64() > time.as_secs_f64() * self.lanes.max(1) as f64 / 2.0 {
            true => "a processor of this host",
            false => "the link or the source, whose log tells which",
        }
    }

    fn limit_at_source(&self) -> &'static str {
        let was_paced = self.counters.get(Counter::WritesPaced) > 0;
        let limits = [
            (Counter::LinkMicros, "the link"),
            (Counter::ProcessorMicros, "a processor"),
            (
                Counter::ProgramMicros,
                if was_paced { "QEMU, as paced for its downtime limit" } else { "QEMU" },
            ),
        ];
        let times = limits.map(|(counter, name)| (self.counters.get(counter), name));
        times
            .into_iter()
            .max()
            .filter(|&(micros, _)| micros > 0)
            .map_or("not measured", |(_, name)| name)
    }
}
