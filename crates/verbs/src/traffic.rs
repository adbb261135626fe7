//! Counts of bytes.

/// What has been sent. Only the soft device counts; a NIC reports zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes that the program asked to move.
    pub payload_bytes: u64,
    /// Bytes handed to TCP, with all framing.
    pub wire_bytes: u64,
    /// Payload that travelled as zero runs.
    pub zero_bytes: u64,
    /// Bytes that compression saved.
    pub compression_saved_bytes: u64,
    /// Payload of a migration that was left out, as its target held it already.
    pub unchanged_bytes: u64,
}
