//! The writer's decisions: how each piece travels, and which chunk makes room.

use std::collections::{BTreeMap, HashMap};

use super::Chunk;
use crate::RemoteAddr;

/// A chunk is registered once one in this many of its bytes has had to be sent. Copying a few pages through
/// the channel is cheaper than pinning all around them, and keeps a tight budget from thrashing.
const REGISTER_AFTER_ONE_IN: usize = 8;

/// How a piece of a chunk gets to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// By a Write, once the chunk is granted.
    Write,
    /// Likewise, after releasing `evict` and asking for the chunk.
    Register { evict: Option<Chunk> },
    /// In a message. No Write to the chunk can overtake it, as none can precede the next grant.
    Copy,
    /// Not yet: every slot is busy.
    Wait,
}

#[derive(Debug)]
struct Slot {
    grant: Option<RemoteAddr>,
    /// Pieces that are queued or in flight.
    pieces: usize,
    /// Its key in `idle`, while it has no pieces.
    idle_since: Option<u64>,
}

/// Which chunks are registered or asked for, and what is in flight to each.
#[derive(Debug)]
pub(super) struct Ledger {
    capacity: usize,
    chunk_len: usize,
    slots: HashMap<Chunk, Slot>,
    idle: BTreeMap<u64, Chunk>,
    clock: u64,
    copied: HashMap<Chunk, usize>,
    frozen: bool,
}

impl Ledger {
    pub(super) fn new(capacity: usize, chunk_len: usize) -> Self {
        let (slots, idle, copied) = Default::default();
        Self { capacity, chunk_len, slots, idle, clock: 0, copied, frozen: false }
    }

    /// Whether `chunk` is registered or asked for.
    pub(super) fn holds(&self, chunk: Chunk) -> bool {
        self.slots.contains_key(&chunk)
    }

    /// Where `chunk` is at the target.
    pub(super) fn grant(&self, chunk: Chunk) -> Option<RemoteAddr> {
        self.slots.get(&chunk)?.grant
    }

    /// From now on, nothing is registered or released.
    pub(super) fn freeze(&mut self) {
        self.frozen = true;
    }

    /// Routes `len` bytes of `chunk`, which `more` are about to follow. A piece that goes by a
    /// Write is [`finish`](Self::finish)ed.
    pub(super) fn admit(&mut self, chunk: Chunk, len: usize, more: usize) -> Route {
        if let Some(slot) = self.slots.get_mut(&chunk) {
            slot.idle_since.take().and_then(|since| self.idle.remove(&since));
            slot.pieces += 1;
            return Route::Write;
        }
        let copied = self.copied.entry(chunk).or_default();
        if self.frozen || *copied + len + more < self.chunk_len / REGISTER_AFTER_ONE_IN {
            *copied += len;
            return Route::Copy;
        }
        let mut evict = None;
        if self.slots.len() >= self.capacity {
            let Some((_, oldest)) = self.idle.pop_first() else { return Route::Wait };
            self.slots.remove(&oldest);
            evict = Some(oldest);
        }
        self.copied.remove(&chunk);
        self.slots.insert(chunk, Slot { grant: None, pieces: 1, idle_since: None });
        Route::Register { evict }
    }

    /// Takes a slot for `chunk` ahead of any piece. There is room for every chunk.
    pub(super) fn reserve(&mut self, chunk: Chunk) {
        self.slots.insert(chunk, Slot { grant: None, pieces: 0, idle_since: None });
    }

    /// Notes the target's answer; `None` if nobody asked.
    pub(super) fn granted(&mut self, chunk: Chunk, at: RemoteAddr) -> Option<()> {
        self.slots.get_mut(&chunk).filter(|slot| slot.grant.is_none())?.grant = Some(at);
        Some(())
    }

    /// Notes that the Writes of a piece have completed.
    pub(super) fn finish(&mut self, chunk: Chunk) {
        let Some(slot) = self.slots.get_mut(&chunk) else { return };
        slot.pieces -= 1;
        if slot.pieces == 0 {
            self.clock += 1;
            slot.idle_since = Some(self.clock);
            self.idle.insert(self.clock, chunk);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashSet, VecDeque};

    use proptest::prelude::*;

    use super::*;
    use crate::{DeviceAddr, RemoteKey};

    const LEN: usize = 800;
    const AT: RemoteAddr = RemoteAddr { addr: DeviceAddr(0), key: RemoteKey(1) };

    fn chunk(index: usize) -> Chunk {
        Chunk { part: 0, index }
    }

    #[test]
    fn the_chunk_idle_for_longest_makes_room() {
        let mut ledger = Ledger::new(2, LEN);
        for index in [0, 1] {
            assert_eq!(ledger.admit(chunk(index), LEN, 0), Route::Register { evict: None });
        }
        assert_eq!(ledger.admit(chunk(2), LEN, 0), Route::Wait);
        [1, 0].into_iter().for_each(|index| ledger.finish(chunk(index)));
        assert_eq!(ledger.admit(chunk(2), LEN, 0), Route::Register { evict: Some(chunk(1)) });
    }

    #[test]
    fn small_pieces_are_copied_until_they_add_up() {
        let mut ledger = Ledger::new(2, LEN);
        let routes = [(); 4].map(|()| ledger.admit(chunk(0), 40, 0));
        let register = Route::Register { evict: None };
        assert_eq!(routes, [Route::Copy, Route::Copy, register, Route::Write]);
        assert_eq!(ledger.admit(chunk(1), 40, 60), register);
    }

    #[test]
    fn only_what_was_asked_for_can_be_granted() {
        let mut ledger = Ledger::new(2, LEN);
        ledger.reserve(chunk(0));
        let answers = [1, 0, 0].map(|index| ledger.granted(chunk(index), AT));
        assert_eq!(answers, [None, Some(()), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_budget_holds_and_nothing_in_flight_is_evicted(
            steps in prop::collection::vec((0..8_usize, 1..LEN / 2, any::<bool>()), 0..200),
            freeze_at in 0..300_usize,
        ) {
            let mut ledger = Ledger::new(3, LEN);
            let (mut registered, mut in_flight) = (HashSet::new(), VecDeque::new());
            for (step, (index, len, completes)) in steps.into_iter().enumerate() {
                if step == freeze_at {
                    ledger.freeze();
                }
                let route = ledger.admit(chunk(index), len, 0);
                match route {
                    Route::Write => prop_assert!(registered.contains(&chunk(index))),
                    Route::Copy => prop_assert!(!registered.contains(&chunk(index))),
                    Route::Wait => prop_assert!(registered.iter().all(|c| in_flight.contains(c))),
                    Route::Register { evict } => {
                        prop_assert!(evict.is_none_or(|c| !in_flight.contains(&c)));
                        prop_assert!(evict.is_none_or(|c| registered.remove(&c)));
                        prop_assert!(registered.insert(chunk(index)) && registered.len() <= 3);
                        prop_assert!(step < freeze_at);
                    }
                }
                if matches!(route, Route::Write | Route::Register { .. }) {
                    in_flight.push_back(chunk(index));
                }
                if completes && let Some(done) = in_flight.pop_front() {
                    ledger.finish(done);
                }
            }
        }
    }
}
