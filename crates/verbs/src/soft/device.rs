//! What all objects of one device share.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::config::SoftConfig;
use super::counters::Counters;
use super::quirks::HandshakeOrder;
use super::quota::Quota;
use super::shared::{MAX_QUEUE_PAIRS, MAX_REGIONS};

pub(super) struct Shared {
    pub config: SoftConfig,
    pub counters: Arc<Counters>,
    pub regions: Quota,
    pub queue_pairs: Quota,
    pub last_queue_pair: AtomicU32,
    pub dials: Arc<HandshakeOrder>,
}

impl Shared {
    pub(super) fn new(config: SoftConfig) -> Arc<Self> {
        Arc::new(Self {
            config,
            counters: Arc::default(),
            regions: Quota::new("regions", MAX_REGIONS),
            queue_pairs: Quota::new("queue pairs", MAX_QUEUE_PAIRS),
            last_queue_pair: AtomicU32::new(0),
            dials: Arc::default(),
        })
    }
}
