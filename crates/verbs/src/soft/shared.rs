//! What all objects of one device share.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::config::SoftConfig;
use super::counters::Counters;
use super::quirks::HandshakeOrder;
use super::quota::Quota;

pub(super) const MAX_READS: u8 = 128;
/// The most that the kernel's siw handles.
pub(super) const MAX_PRIVATE_DATA: u8 = 251;
pub(super) const MAX_REGIONS: u32 = 1 << 22;
pub(super) const MAX_QUEUE_PAIRS: u32 = 1 << 16;

pub(super) struct Shared {
    pub config: SoftConfig,
    pub counters: Arc<Counters>,
    pub regions: Arc<Quota>,
    pub queue_pairs: Arc<Quota>,
    pub last_queue_pair: AtomicU32,
    pub dials: Arc<HandshakeOrder>,
}

impl Shared {
    pub(super) fn new(config: SoftConfig) -> Arc<Self> {
        Arc::new(Self {
            config,
            counters: Counters::new(None),
            regions: Quota::new("regions", MAX_REGIONS),
            queue_pairs: Quota::new("queue pairs", MAX_QUEUE_PAIRS),
            last_queue_pair: AtomicU32::new(0),
            dials: Arc::default(),
        })
    }
}

/// Unguessable bytes.
pub(super) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
