//! What the two ends of a connection tell each other, and what they are told of it.

use crate::{ConnectionError, DeviceAttributes, Error, Result};

/// What one end tells the other when it connects or accepts.
#[derive(Clone, Copy, Debug)]
pub struct ConnectParams<'a> {
    /// Anything the program wants to say, up to the device's `max_private_data`.
    pub private_data: &'a [u8],
    /// Reads and atomics that this end serves at once; cut to the device's `max_reads`.
    pub responder_resources: u8,
    /// Reads and atomics that this end has in flight at once; cut likewise.
    pub initiator_depth: u8,
}

impl<'a> ConnectParams<'a> {
    /// `private_data`, and as many Reads as the device allows.
    pub fn new(private_data: &'a [u8]) -> Self {
        Self { private_data, responder_resources: u8::MAX, initiator_depth: u8::MAX }
    }

    /// The same within `limits`, in the form that a device keeps.
    pub(crate) fn fit(&self, limits: &DeviceAttributes) -> Result<Greeting> {
        check_private_data(self.private_data, limits.max_private_data)?;
        Ok(Greeting {
            private_data: self.private_data.to_vec(),
            responder_resources: self.responder_resources.min(limits.max_reads),
            initiator_depth: self.initiator_depth.min(limits.max_reads),
        })
    }
}

pub(crate) fn check_private_data(data: &[u8], limit: u8) -> Result<()> {
    Error::check_limit("the private data's length", data.len() as u64, limit.into())
}

/// What the peer said when it connected or accepted, turned around as librdmacm reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Greeting {
    /// The peer's private data.
    pub private_data: Vec<u8>,
    /// Reads that the peer wants this end to serve at once.
    pub responder_resources: u8,
    /// Reads that this end may have in flight at once.
    pub initiator_depth: u8,
}

/// A connection gives either `Failed`, or `Established` and later `Ended`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConnectionEvent {
    /// It is up. Only the end that connected gets private data here.
    Established(Greeting),
    /// It never came up.
    Failed(ConnectionError),
    /// It is over, after every delivery: by a disconnect of either end, or for this reason.
    Ended(Option<ConnectionError>),
}
