//! Why a stream is terminated (RFC 5040 section 4.8).

use std::fmt;

/// Why an access to a region is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("its key names no region of this domain")]
    Key,
    #[error("it lies outside the region")]
    Bounds,
    #[error("the region does not grant that access")]
    Rights,
}

/// Something a peer did that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Violation {
    #[error("a frame's CRC is wrong")]
    Crc,
    #[error("a frame has an unknown version")]
    Version,
    #[error("a frame has an unexpected opcode")]
    Opcode,
    #[error("a message is on the wrong queue")]
    Queue,
    #[error("a message is out of sequence")]
    Sequence,
    #[error("a segment is at the wrong offset")]
    Offset,
    #[error("a Send is longer than its receive buffer")]
    TooLong,
    #[error("more Reads are in flight than agreed")]
    TooManyReads,
    #[error("an atomic is not aligned to 8 bytes")]
    Misaligned,
    #[error("a Write is refused, as {0}")]
    Write(Refusal),
    #[error("a Read or an atomic is refused, as {0}")]
    Read(Refusal),
    #[error("{0}")]
    Malformed(&'static str),
}

/// The cause in a Terminate message: layer and error type in one byte, then the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Termination(pub [u8; 2]);

impl Termination {
    /// The fault is the sender's own.
    pub const LOCAL: Self = Self([0x00, 0]);
    /// The sender's memory cannot be backed. RFC 5040 leaves the code of a local fault open.
    pub const MEMORY: Self = Self([0x00, 1]);

    /// Whether it refuses the key, range or rights of a Read or an atomic.
    pub fn refuses_read(self) -> bool {
        self.0[0] == 0x01
    }

    /// Whether it refuses the key, range or rights of a Write.
    pub fn refuses_write(self) -> bool {
        self.0[0] == 0x11
    }

    /// Whether it refuses a request as invalid.
    pub fn refuses_operation(self) -> bool {
        self.0[0] == 0x02
    }
}

impl From<Violation> for Termination {
    fn from(violation: Violation) -> Self {
        Self(match violation {
            Violation::Crc => [0x20, 2],
            Violation::Version => [0x02, 5],
            Violation::Opcode => [0x02, 6],
            Violation::Queue => [0x12, 1],
            Violation::Sequence => [0x12, 3],
            Violation::Offset => [0x12, 4],
            Violation::TooLong => [0x12, 5],
            Violation::TooManyReads | Violation::Misaligned => [0x02, 7],
            Violation::Write(Refusal::Key | Refusal::Rights) => [0x11, 0],
            Violation::Write(Refusal::Bounds) => [0x11, 1],
            Violation::Read(Refusal::Key) => [0x01, 0],
            Violation::Read(Refusal::Bounds) => [0x01, 1],
            Violation::Read(Refusal::Rights) => [0x01, 2],
            Violation::Malformed(_) => [0x02, 0xff],
        })
    }
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [kind, code] = self.0;
        let meaning = match (kind, code) {
            (0x00, 1) => {
                "its memory cannot be backed: its file system is full, or its huge-page pool empty"
            }
            (0x00, _) => "a fault on its own host, see its log",
            (0x11, _) => "it refused the key, range or rights of a Write",
            (0x01, _) => "it refused the key, range or rights of a Read or an atomic",
            (0x12, 2 | 5) => "it had no receive buffer large enough for a Send",
            (0x20, 2) => "it found a wrong CRC",
            _ => "it found a message invalid",
        };
        write!(f, "{meaning} (iWARP layer {}, type {}, code {code})", kind >> 4, kind & 0xf)
    }
}
