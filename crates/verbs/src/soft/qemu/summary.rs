//! The line that each migration leaves in QEMU's log.

use std::net::SocketAddr;
use std::time::Duration;

use crate::soft::counters::{Counter, Counters};

pub(super) struct Summary<'a> {
    pub is_source: bool,
    /// Only a source can tell.
    pub is_unfinished: bool,
    pub peer: SocketAddr,
    pub is_encrypted: bool,
    pub lanes: usize,
    pub time: Duration,
    pub counters: &'a Counters,
}

impl Summary<'_> {
    pub(super) fn line(&self) -> String {
        let (way, traffic, verb) = match self.is_source {
            true => ("to", self.counters.sent(), "sent"),
            false => ("from", self.counters.received(), "received"),
        };
        let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
        format!(
            "migration {way} {}, {}: {} given and {} {verb} in {:.2} s; zeros saved {}, differences {} \
             and compression {}; {}",
            SocketAddr::new(self.peer.ip().to_canonical(), self.peer.port()),
            if self.is_encrypted { "encrypted" } else { "not encrypted" },
            mib(traffic.payload_bytes),
            mib(traffic.wire_bytes),
            self.time.as_secs_f64(),
            mib(traffic.zero_bytes),
            mib(traffic.unchanged_bytes),
            mib(traffic.compression_saved_bytes),
            if self.is_unfinished {
                "it did not finish".into()
            } else {
                format!("the limit was {}", self.limit())
            },
        )
    }

    fn limit(&self) -> &'static str {
        if !self.is_source {
            let placing = Duration::from_micros(self.counters.get(Counter::PlacingMicros));
            let is_busy =
                placing.as_secs_f64() > self.time.as_secs_f64() * self.lanes.max(1) as f64 / 2.0;
            return if is_busy {
                "a processor of this host"
            } else {
                "the link or the source, whose log tells which"
            };
        }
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
