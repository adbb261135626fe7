//! Making connections: `dial` on one end; a `port` and `answer` on the other.

mod answer;
mod by_hand;
mod dial;
mod endpoint;
mod handshake;
mod port;
mod socket;
mod terms;

pub(super) use self::by_hand::Rendezvous;
pub(super) use self::endpoint::Endpoint;
