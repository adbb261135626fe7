//! How both ends cut their memory into chunks, and how many may be registered at once.

use std::ops::Range;
use std::sync::Arc;

use super::{Channel, Chunk, ChunkError, Offer, Record, Result};
use crate::memory::{Memory, PageSize, Process};
use crate::{Access, Device, Domain, Region};

pub(super) const TARGET_ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

/// Chunks grow with the memory, to keep round trips few, between these sizes.
const USUAL_LENS: Range<u64> = 2 << 20..64 << 20;
const USUAL_COUNT: u64 = 128;
/// With everything registered, a chunk bounds how long one registration takes. It is also the most
/// that some versions of rxe take, though they do not say so.
const PIN_ALL_LEN: u64 = 1 << 30;
const LEAST_LEN: u64 = 64 << 10;
/// A budget holds at least this many chunks, so that registration can run ahead of the transfer.
const LEAST_SLOTS: u64 = 8;

/// When memory is registered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pinning {
    /// [`All`](Self::All) on the soft device, where it is free. On a NIC,
    /// [`OnFirstUse`](Self::OnFirstUse).
    #[default]
    Auto,
    /// Everything, before the first byte moves. It binds the peer too.
    All,
    /// Each chunk when it is first needed, within the memlock limit.
    OnFirstUse,
    /// Likewise, and never more than this many bytes at once. It binds the peer too.
    Within(u64),
}

impl Offer {
    fn new(device: &Device, parts: &[Arc<Memory>], pinning: Pinning, zeroed: bool) -> Self {
        let limits = device.attributes();
        let pages = parts.iter().flat_map(|part| part.layout().mappings()).map(|m| m.page_size);
        // Where the device has on-demand paging, the planner turns to it at the memlock limit.
        let memlock = (limits.pins() && !limits.on_demand.serves(TARGET_ACCESS))
            .then(|| Process::Current.memlock().ok()?.available_bytes())
            .flatten();
        // Leave some to the rest of the process.
        let free = memlock.map_or(u64::MAX, |bytes| (bytes / 4 * 3).max(LEAST_LEN * LEAST_SLOTS));
        let budget = match pinning {
            Pinning::Within(bytes) => bytes.min(free),
            // The planner's refusal names the limit and the cure.
            Pinning::All => u64::MAX,
            Pinning::Auto | Pinning::OnFirstUse => free,
        };
        Self {
            lens: parts.iter().map(|part| part.len()).collect(),
            page_len: pages.max().unwrap_or_else(PageSize::base).bytes() as u64,
            max_region_len: limits.max_region_len,
            max_regions: (limits.max_regions / 2).into(),
            budget,
            pin_all: pinning == Pinning::All,
            lazy: limits.pins() || pinning != Pinning::Auto,
            zeroed,
        }
    }
}

/// What both ends conclude from the two offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    lens: Vec<usize>,
    /// The length of every chunk but a memory's last: a power of two, and whole pages unless a
    /// page is too large for the budget or the device.
    pub chunk_len: usize,
    /// Chunks that may be registered at once.
    pub slots: usize,
    /// Whether all are registered before the first byte moves.
    pub pin_all: bool,
    /// Whether the target's memory starts as zeros, so that zeros need not be sent at first.
    pub zeroed: bool,
}

impl Terms {
    /// The terms of two offers, in either order.
    pub fn agree(one: &Offer, other: &Offer) -> Result<Self> {
        if one.lens != other.lens {
            return Err(ChunkError::Lengths);
        }
        let bytes = one.lens.iter().fold(0_u64, |sum, &len| sum.saturating_add(len as u64));
        let budget = one.budget.min(other.budget);
        let least = LEAST_LEN * LEAST_SLOTS;
        if budget < least.min(bytes) {
            return Err(ChunkError::BudgetTooSmall { budget, least });
        }
        let insists = one.pin_all || other.pin_all;
        let wants_all = insists || !(one.lazy || other.lazy);
        let wanted = if wants_all {
            PIN_ALL_LEN
        } else {
            (bytes / USUAL_COUNT).clamp(USUAL_LENS.start, USUAL_LENS.end)
        };
        let affordable = if bytes <= budget { u64::MAX } else { budget / LEAST_SLOTS };
        let largest = one.max_region_len.min(other.max_region_len).min(affordable);
        let len = wanted.max(one.page_len).max(other.page_len).min(largest).max(LEAST_LEN);
        let chunk_len = 1 << len.ilog2();

        let count =
            one.lens.iter().map(|len| len.div_ceil(chunk_len)).fold(0, usize::saturating_add);
        let within_budget = if bytes <= budget { u64::MAX } else { budget / chunk_len as u64 };
        let slots = one.max_regions.min(other.max_regions).min(within_budget).max(1);
        let all_fit = count as u64 <= slots;
        if insists && !all_fit {
            let allowed = slots.saturating_mul(chunk_len as u64);
            return Err(ChunkError::CannotPinAll { bytes, allowed });
        }
        let slots = usize::try_from(slots).unwrap_or(usize::MAX);
        let (pin_all, zeroed) = (wants_all && all_fit, one.zeroed || other.zeroed);
        Ok(Self { lens: one.lens.clone(), chunk_len, slots, pin_all, zeroed })
    }

    /// Exchanges offers with the peer.
    pub(super) fn negotiate(
        channel: &mut Channel,
        parts: &[Arc<Memory>],
        pinning: Pinning,
        zeroed: bool,
    ) -> Result<Self> {
        let own = Offer::new(channel.domain().device(), parts, pinning, zeroed);
        channel.send(&Record::Offer(own.clone()).to_bytes())?;
        match Record::parse(&channel.receive()?)? {
            (Record::Offer(peers), []) => Self::agree(&own, &peers),
            _ => Err(ChunkError::Protocol("no offer came first")),
        }
    }

    /// Every chunk, in order.
    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk> + use<> {
        let chunk_len = self.chunk_len;
        self.lens.clone().into_iter().enumerate().flat_map(move |(part, len)| {
            (0..len.div_ceil(chunk_len)).map(move |index| Chunk { part, index })
        })
    }

    /// Refuses a `range` that is not inside memory `part`.
    pub(super) fn check(&self, part: usize, &Range { start, end }: &Range<usize>) -> Result<()> {
        if start > end || self.lens.get(part).is_none_or(|&limit| end > limit) {
            return Err(ChunkError::OutOfBounds { part, start, end });
        }
        Ok(())
    }

    /// Cuts `range` of memory `part` at the chunks' boundaries.
    pub(super) fn split(
        &self,
        part: usize,
        range: Range<usize>,
    ) -> Result<impl Iterator<Item = (Chunk, Range<usize>)> + use<>> {
        self.check(part, &range)?;
        let (Range { start, end }, len) = (range, self.chunk_len);
        let indices = if start < end { start / len..end.div_ceil(len) } else { 0..0 };
        Ok(indices.map(move |index| {
            (Chunk { part, index }, start.max(index * len)..end.min((index + 1) * len))
        }))
    }

    /// Registers `chunk` of `parts`.
    pub(super) fn register(
        &self,
        domain: &Domain,
        parts: &[Arc<Memory>],
        chunk: Chunk,
        access: Access,
    ) -> Result<Region> {
        let start = chunk.index.saturating_mul(self.chunk_len);
        let part = parts.get(chunk.part).filter(|part| start < part.len());
        let part = part.ok_or(ChunkError::Protocol("a chunk outside the memory"))?;
        let slice = Memory::slice(part, start, self.chunk_len.min(part.len() - start));
        Ok(domain.register(slice.map_err(crate::Error::from)?, access)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const GIB: usize = 1 << 30;

    fn offer(len: usize) -> Offer {
        Offer {
            lens: vec![len],
            page_len: 4096,
            max_region_len: u64::MAX,
            max_regions: 1 << 16,
            budget: u64::MAX,
            pin_all: false,
            lazy: true,
            zeroed: false,
        }
    }

    fn agree(len: usize, change: impl Fn(&mut Offer)) -> std::result::Result<Terms, String> {
        let mut changed = offer(len);
        change(&mut changed);
        let terms = Terms::agree(&offer(len), &changed).map_err(|error| error.to_string());
        assert_eq!(terms, Terms::agree(&changed, &offer(len)).map_err(|error| error.to_string()));
        terms
    }

    #[test]
    fn chunks_grow_with_the_memory() {
        let lens = [MIB, GIB, 8 * GIB, 1024 * GIB].map(|len| agree(len, |_| {}).unwrap().chunk_len);
        assert_eq!(lens, [2 * MIB, 8 * MIB, 64 * MIB, 64 * MIB]);
    }

    #[test]
    fn a_chunk_is_whole_pages_of_either_end_unless_the_budget_forbids() {
        assert_eq!(agree(GIB, |o| o.page_len = 512 << 20).unwrap().chunk_len, 512 * MIB);
        let tight = agree(4 * GIB, |o| (o.page_len, o.budget) = (1 << 30, 1 << 30)).unwrap();
        assert_eq!((tight.chunk_len, tight.slots), (128 * MIB, 8));
    }

    #[test]
    fn the_slots_never_exceed_the_budget() {
        for budget in [512 << 10, 3_000_000, 100 << 20, (1 << 30) - 1] {
            let terms = agree(GIB, |o| o.budget = budget).unwrap();
            assert!((terms.slots * terms.chunk_len) as u64 <= budget && terms.slots >= 8);
        }
        assert!(agree(GIB, |o| o.budget = 4096).unwrap_err().contains("at least 524288"));
    }

    #[test]
    fn a_range_beyond_the_largest_region_is_covered_to_its_last_byte() {
        let terms = agree(3 * GIB + 1, |o| (o.max_region_len, o.pin_all) = (1000 << 20, true));
        let terms = terms.unwrap();
        let pieces: Vec<_> = terms.split(0, 0..3 * GIB + 1).unwrap().collect();
        assert!(terms.pin_all && terms.chunk_len == 512 * MIB);
        assert!(terms.chunks().eq(pieces.iter().map(|(chunk, _)| *chunk)));
        assert_eq!(pieces.last().unwrap().1, 3 * GIB..3 * GIB + 1);
        assert!(terms.split(0, 0..3 * GIB + 2).is_err() && terms.split(1, 0..0).is_err());
    }

    #[test]
    fn ends_that_cannot_agree_say_why() {
        assert!(agree(GIB, |o| o.lens.push(1)).unwrap_err().contains("same layout"));
        let refusal = agree(GIB, |o| (o.pin_all, o.budget) = (true, 64 << 20)).unwrap_err();
        assert!(refusal.contains("only 67108864"), "{refusal}");
    }
}
