//! Copying large memory to a peer, registering it chunk by chunk.
//!
//! A [`Writer`] and a [`Target`] stand on the two ends of a [`Channel`], each with a list of
//! memories of the same lengths. A chunk is registered at both ends when it is first needed. One
//! that is all zero is never registered, and within a pin budget idle chunks make room for new
//! ones. No region is larger than a chunk, so the device's largest region is no limit.
//!
//! ```text
//! writer                                   target
//!   Offer             ───────▶ ◀───────    Offer       both work out the same Terms
//!   Zero, Copy        ───────▶             only for a chunk that is not registered or asked for
//!   Register          ───────▶
//!                              ◀───────    Grant
//!   RDMA Writes       ═══════▶
//!   Release           ───────▶             behind every Write, so the target may deregister
//!   Sync              ───────▶
//!                              ◀───────    Synced      everything earlier is in place
//! ```
//!
//! An offer starts with a version, and ends of unlike versions refuse each other.
//! `examples/chunked.rs` shows a whole transfer.

mod cancel;
mod channel;
mod credits;
mod error;
mod ledger;
mod queues;
mod record;
mod staging;
mod target;
mod terms;
mod writer;
mod zeros;

pub use cancel::Cancel;
pub use channel::{Channel, MAX_MESSAGE_LEN};
pub use error::ChunkError;
pub use record::{Chunk, Offer, Record};
pub use target::Target;
pub use terms::{Pinning, Terms};
pub use writer::{Counters, Writer};

type Result<T> = std::result::Result<T, ChunkError>;
