//! Keeps compression from making QEMU pause a guest for longer than its limit.
//!
//! QEMU pauses the guest once what is left would fit into the downtime limit, at the rate of its last
//! 100 ms. Compression raises that rate, but the pages that are left may not compress at all.
//!
//! | QEMU | the relay |
//! |---|---|
//! | waits for a `switchover-ack` | holds that back until the rate is the link's own, or that of the busy pages |
//! | does not, or may turn to postcopy | sends the end of the first pass uncompressed |
//! | sends pages again | lets none go much faster than their average |

mod guard;
mod reader;
#[cfg(test)]
mod simulation;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use pageferry_verbs::memory::Memory;
use pageferry_verbs::{Compression, Connection, Traffic};
use parking_lot::Mutex;

use self::guard::{Bytes, Cursor, Guard};
pub use self::reader::{Reader, Sight, has_switchover_ack};

/// More than a destination says before the switchover, unless it fails.
const MAX_HELD: usize = 256;

/// What the streams to one port of one host share.
#[derive(Clone, Default)]
pub(crate) struct Migration(Arc<Mutex<Guard>>);

/// One stream's part. A stream that is not QEMU's is only measured.
pub(crate) struct Watch {
    migration: Migration,
    reader: Reader,
    cursor: Cursor,
    /// The return path so far, while it is held.
    held: Option<Vec<u8>>,
    counted: Traffic,
    compression: Compression,
}

impl Watch {
    pub(crate) fn new(migration: Migration) -> Self {
        let (reader, cursor, counted, compression) = Default::default();
        Self { migration, reader, cursor, held: None, counted, compression }
    }

    /// The program's next bytes are in `range` of `memory`, and about to be sent on `connection`.
    pub(crate) fn handle_outbound(
        &mut self,
        memory: &Memory,
        mut range: Range<usize>,
        connection: &Connection,
    ) -> io::Result<()> {
        let (mut guard, now, mut buffer) = (self.migration.0.lock(), Instant::now(), [0; 256]);
        let len = range.len();
        loop {
            range.start += self.reader.skip(range.len());
            let bytes = &mut buffer[..range.len().min(256)];
            if bytes.is_empty() {
                break;
            }
            memory.read_at(range.start, bytes)?;
            range.start += bytes.len();
            self.reader.read(bytes, |sight| {
                if !matches!(sight, Sight::Iteration | Sight::Block(_) | Sight::Page(_)) {
                    tracing::debug!(?sight, "in QEMU's stream");
                }
                if sight == Sight::Main {
                    // A cancelled migration's channels may still be open when the next one starts.
                    (*guard, self.held) = (Guard::default(), Some(Vec::new()));
                }
                guard.handle_sight(now, &mut self.cursor, sight);
            });
        }
        let traffic = connection.traffic();
        let before = std::mem::replace(&mut self.counted, traffic);
        let saved = |all: Traffic| all.zero_bytes + all.compression_saved_bytes;
        // A NIC counts nothing, and saves nothing.
        let taken = match traffic.wire_bytes {
            0 => len as f64,
            _ => (traffic.payload_bytes - before.payload_bytes) as f64,
        };
        let sent = taken - (saved(traffic) - saved(before)) as f64;
        guard.handle_sent(now, Bytes { taken, sent }, self.compression);
        self.compression = guard.compression(now);
        connection.set_compression(self.compression);
        Ok(())
    }

    /// Whether the streams together have shown that the link is fast.
    pub(crate) fn is_link_fast(&self) -> bool {
        self.migration.0.lock().is_link_fast()
    }

    /// Takes the peer's bytes in `range` of `memory` if the program is not to get them yet.
    pub(crate) fn hold(&mut self, memory: &Memory, range: Range<usize>) -> io::Result<bool> {
        let Some(held) = self.held.as_mut().filter(|held| held.len() + range.len() <= MAX_HELD)
        else {
            return Ok(false);
        };
        memory.append_to(range.start, range.len(), held)?;
        if has_switchover_ack(held) {
            self.migration.0.lock().handle_ack();
        }
        Ok(true)
    }

    /// Ends the holding if it is time, or if it `must`, and returns what was held.
    pub(crate) fn release(&mut self, must: bool) -> Option<Vec<u8>> {
        self.held.take_if(|_| {
            let mut guard = self.migration.0.lock();
            if must {
                guard.open();
            }
            guard.is_open(Instant::now())
        })
    }
}
