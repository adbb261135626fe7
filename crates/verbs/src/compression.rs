//! When a connection's Writes are compressed.

/// What a program that paces itself tells the soft device. A NIC never compresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Once the device has seen that the link is what limits it.
    #[default]
    OnFullLink,
    /// The link is known to be slow, though the program may keep too little queued to show it.
    Eager,
    /// Not for now.
    Off,
}
