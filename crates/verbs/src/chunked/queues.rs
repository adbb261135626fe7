//! The verbs objects behind a channel.

use std::ops::Range;

use super::credits::SLOTS;
use crate::memory::{Memory, Pages};
use crate::{Access, CompletionQueue, Device, Domain, QueuePair, QueuePairConfig, Region};

/// The longest Send.
pub(super) const FRAME_LEN: usize = 32 << 10;
/// Writes in flight at once.
pub(super) const MAX_WRITES: usize = 512;

/// A queue pair whose receives are posted.
pub(super) struct Queues {
    pub queue_pair: QueuePair,
    pub completions: CompletionQueue,
    /// The receive slots, then the send slots.
    pub frames: Region,
    pub domain: Domain,
}

impl Queues {
    pub(super) fn new(device: &Device) -> crate::Result<Self> {
        let (slots, domain) = (u32::from(SLOTS), device.domain()?);
        let send_depth = slots + u32::try_from(MAX_WRITES).unwrap_or(u32::MAX);
        let completions = device.completion_queue(send_depth + slots)?;
        let mut config = QueuePairConfig::new(&completions);
        (config.send_depth, config.receive_depth, config.max_inline) = (send_depth, slots, 0);
        let memory = Memory::allocate(2 * usize::from(SLOTS) * FRAME_LEN, Pages::Plain)?;
        let frames = domain.register(memory, Access::LOCAL_WRITE)?;
        let queues = Self { queue_pair: domain.queue_pair(config)?, completions, frames, domain };
        (0..SLOTS).try_for_each(|slot| queues.post_receive(slot))?;
        Ok(queues)
    }

    pub(super) fn post_receive(&self, slot: u8) -> crate::Result<()> {
        self.queue_pair.receive(slot.into(), self.frames.slice(slot_range(slot, FRAME_LEN)))
    }
}

pub(super) fn slot_range(slot: u8, len: usize) -> Range<usize> {
    let start = usize::from(slot) * FRAME_LEN;
    start..start + len
}
