//! What both halves of the handshake ask for and agree on.

use std::sync::LazyLock;
use std::time::Duration;

use pageferry_iwarp::lane::MAX_LANES_OF_VERSION_1;
use pageferry_iwarp::{Inbound, Outbound, setup};

use crate::soft::config::{MAX_CONNECTIONS_WITH_LANES, SoftConfig};
use crate::soft::core::Terms;
use crate::soft::fault::Fault;
use crate::soft::link::Parts;
use crate::soft::quota::{Quota, Share};
use crate::soft::shared::MAX_READS;
use crate::{ConnectionError, Greeting};

static CONNECTIONS_WITH_LANES: LazyLock<Quota> =
    LazyLock::new(|| Quota::new("connections with lanes", MAX_CONNECTIONS_WITH_LANES));

/// The most lanes that this end takes for a new connection.
pub(super) fn claim_lanes(
    config: &SoftConfig,
    crc: bool,
    is_version_1: bool,
) -> (u8, Option<Share>) {
    let most = if is_version_1 { MAX_LANES_OF_VERSION_1 } else { u8::MAX };
    let wanted = if crc { 0 } else { config.lanes_wanted().min(most) };
    let share = (wanted > 0).then(|| CONNECTIONS_WITH_LANES.take().ok()).flatten();
    (if share.is_some() { wanted } else { 0 }, share)
}

/// The parts of a link as far as MPA settles them. An `extended` handshake goes on to the rest.
pub(super) fn parts(
    config: &SoftConfig,
    is_initiator: bool,
    crc: bool,
    extended: bool,
    max_reads: u8,
) -> Parts {
    Parts {
        terms: Terms { version: 0, lanes: 0, max_reads, confirms_writes: false },
        peer_timeout: config.patience(),
        is_initiator,
        secret: Default::default(),
        streams: Vec::new(),
        inbound: Inbound::new(crc, extended),
        outbound: Outbound::new(crc),
        lanes_share: None,
    }
}

pub(super) fn greeting(terms: &setup::Terms) -> Greeting {
    let (responder_resources, initiator_depth) = terms.read_depths(MAX_READS);
    Greeting { private_data: terms.private_data.clone(), responder_resources, initiator_depth }
}

pub(super) fn key_at_one_end(here: bool) -> Fault {
    let (with, without) = if here { ("this end", "the peer") } else { ("the peer", "this end") };
    let message =
        format!("{with} has a key, but {without} has none: give both ends the same key file");
    ConnectionError::Security(message).into()
}

pub(super) fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().try_into().unwrap_or(u32::MAX)
}
