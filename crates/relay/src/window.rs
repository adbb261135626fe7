//! The accounts of a stream's two directions, with no I/O. Positions count bytes from its start.
//!
//! At most [`MAX_UNFREED`] `Written` are under way, and each `Freed` answers at least one. That
//! bounds the Sends of both ends, so none can find the peer without a receive.

use std::collections::VecDeque;
use std::ops::Range;

use crate::wire::{MAX_UNFREED, Notice, PIECE_LEN};

/// A peer's notice that contradicts the account.
pub(crate) type Violation = &'static str;

/// The place of `position` in a ring of `len` bytes.
#[allow(clippy::cast_possible_truncation, reason = "it is below `len`")]
fn offset(position: u64, len: usize) -> usize {
    (position % len as u64) as usize
}

/// Bytes on their way from this end's staging buffer to the peer's ring.
#[derive(Debug)]
pub(crate) struct Outbound {
    staging_len: usize,
    ring_len: usize,
    /// Writes are posted up to here.
    posted: u64,
    /// Writes have completed up to here, which frees the staging buffer.
    copied: u64,
    /// The positions of the `Written` that the peer has not freed, oldest first.
    unfreed: VecDeque<u64>,
    freed: u64,
}

/// Room for one Write.
#[derive(Debug)]
pub(crate) struct Room {
    pub staging_offset: usize,
    pub ring_offset: usize,
    pub len: usize,
}

impl Outbound {
    /// Both lengths are multiples of [`PIECE_LEN`].
    pub(crate) fn new(staging_len: usize, ring_len: usize) -> Self {
        Self { staging_len, ring_len, posted: 0, copied: 0, unfreed: VecDeque::new(), freed: 0 }
    }

    pub(crate) fn posted(&self) -> u64 {
        self.posted
    }

    pub(crate) fn freed(&self) -> u64 {
        self.freed
    }

    /// Bytes that are posted and not freed.
    #[allow(clippy::cast_possible_truncation, reason = "they fit the ring")]
    pub(crate) fn unfreed_len(&self) -> usize {
        (self.posted - self.freed) as usize
    }

    /// The rest of the current piece, once all of it is free: short Writes compress badly.
    pub(crate) fn room(&self) -> Option<Room> {
        let len = PIECE_LEN - offset(self.posted, PIECE_LEN);
        let end = self.posted + len as u64;
        let is_free = end - self.copied <= self.staging_len as u64
            && end - self.freed <= self.ring_len as u64
            && self.unfreed.len() < MAX_UNFREED;
        is_free.then(|| Room {
            staging_offset: offset(self.posted, self.staging_len),
            ring_offset: offset(self.posted, self.ring_len),
            len,
        })
    }

    /// Notes a Write of the first `len` bytes of the room, and returns where it ends.
    pub(crate) fn post(&mut self, len: usize) -> u64 {
        self.posted += len as u64;
        self.posted
    }

    /// The notice for the Writes since the last, if there are any.
    pub(crate) fn announce(&mut self) -> Option<Notice> {
        (self.posted > self.unfreed.back().copied().unwrap_or(self.freed)).then(|| {
            self.unfreed.push_back(self.posted);
            Notice::Written(self.posted)
        })
    }

    pub(crate) fn handle_copied(&mut self, position: u64) {
        self.copied = position;
    }

    pub(crate) fn handle_freed(&mut self, position: u64) -> Result<(), Violation> {
        let index = self.unfreed.binary_search(&position).or(Err("it freed what was not sent"))?;
        self.unfreed.drain(..=index);
        self.freed = position;
        Ok(())
    }
}

/// Bytes in this end's ring.
#[derive(Debug)]
pub(crate) struct Inbound {
    ring_len: usize,
    /// They have been passed on up to here.
    delivered: u64,
    /// The positions of the peer's `Written` that have not been freed, oldest first.
    unfreed: VecDeque<u64>,
    /// The position of its last `Urgent`.
    urgent: u64,
    freed: u64,
}

impl Inbound {
    pub(crate) fn new(ring_len: usize) -> Self {
        Self { ring_len, delivered: 0, unfreed: VecDeque::new(), urgent: 0, freed: 0 }
    }

    pub(crate) fn delivered(&self) -> u64 {
        self.delivered
    }

    fn written(&self) -> u64 {
        self.unfreed.back().copied().unwrap_or(self.freed)
    }

    pub(crate) fn handle_written(&mut self, position: u64) -> Result<(), Violation> {
        let fits = position > self.written()
            && position - self.freed <= self.ring_len as u64
            && self.unfreed.len() < MAX_UNFREED;
        fits.then(|| self.unfreed.push_back(position)).ok_or("it sent more than there is room for")
    }

    pub(crate) fn handle_urgent(&mut self, position: u64) -> Result<(), Violation> {
        self.urgent = position;
        self.handle_written(position)
    }

    /// The part of the ring to pass on next, if anything waits.
    pub(crate) fn waiting(&self) -> Option<Range<usize>> {
        let start = offset(self.delivered, self.ring_len);
        let len = usize::try_from(self.written() - self.delivered).unwrap_or(usize::MAX);
        (len > 0).then(|| start..start + len.min(self.ring_len - start))
    }

    pub(crate) fn deliver(&mut self, len: usize) {
        self.delivered += len as u64;
    }

    /// The notice that frees what has been passed on, once that is worth waking the peer for.
    pub(crate) fn free(&mut self) -> Option<Notice> {
        let count = self.unfreed.partition_point(|&position| position <= self.delivered);
        let position = self.unfreed[count.checked_sub(1)?];
        let is_much = position - self.freed >= self.ring_len as u64 / 4 || count >= MAX_UNFREED / 4;
        (is_much || self.freed < self.urgent).then(|| {
            self.unfreed.drain(..count);
            self.freed = position;
            Notice::Freed(position)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One direction, whose steps come in any order.
    struct Model {
        sender: Outbound,
        receiver: Inbound,
        written: VecDeque<u64>,
        freed: VecDeque<u64>,
    }

    impl Model {
        fn step(&mut self, kind: u8, len: usize) {
            match kind {
                0 => {
                    let Some(room) = self.sender.room() else { return };
                    let end = self.sender.post(len.min(room.len));
                    let ring_len = self.receiver.ring_len;
                    assert!(end - self.receiver.delivered <= ring_len as u64, "bytes were lost");
                    assert!(room.ring_offset + room.len <= ring_len);
                    let Some(Notice::Written(position)) = self.sender.announce() else { panic!() };
                    self.written.push_back(position);
                }
                1 => self.sender.handle_copied(self.sender.posted),
                2 => {
                    self.written.drain(..).for_each(|at| self.receiver.handle_written(at).unwrap())
                }
                3 => {
                    self.receiver
                        .deliver(self.receiver.waiting().map_or(0, |at| len.min(at.len())));
                    if let Some(Notice::Freed(position)) = self.receiver.free() {
                        self.freed.push_back(position);
                    }
                }
                _ => self.freed.drain(..).for_each(|at| self.sender.handle_freed(at).unwrap()),
            }
            assert!(self.written.len() + self.freed.len() <= MAX_UNFREED);
        }
    }

    #[test]
    fn no_byte_is_overwritten_and_the_sender_never_waits_for_ever() {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let ring_len = PIECE_LEN * dice.usize(2..20);
            let sender = Outbound::new(PIECE_LEN * dice.usize(1..5), ring_len);
            let (receiver, [written, freed]) = (Inbound::new(ring_len), Default::default());
            let mut model = Model { sender, receiver, written, freed };
            for _ in 0..200 {
                let (kind, len) = (dice.u8(..5), 1 << dice.u8(..21));
                (0..dice.u8(1..40)).for_each(|_| model.step(kind, len));
            }
            [1, 2, 3, 3, 4].into_iter().for_each(|kind| model.step(kind, usize::MAX));
            assert_eq!(model.receiver.delivered, model.sender.posted);
            assert!(model.sender.room().is_some(), "{:?}", model.sender);
        }
    }

    #[test]
    fn a_few_bytes_are_freed_only_if_they_are_urgent() {
        let mut receiver = Inbound::new(PIECE_LEN);
        receiver.handle_written(5).unwrap();
        receiver.deliver(5);
        assert_eq!(receiver.free(), None);
        receiver.handle_urgent(9).unwrap();
        receiver.deliver(4);
        assert_eq!(receiver.free(), Some(Notice::Freed(9)));
    }

    #[test]
    fn a_peer_that_miscounts_is_refused() {
        let mut receiver = Inbound::new(PIECE_LEN);
        receiver.handle_written(5).unwrap();
        for position in [0, 5, PIECE_LEN as u64 + 1, u64::MAX] {
            assert!(receiver.handle_written(position).is_err(), "{position}");
        }
        assert!(Outbound::new(PIECE_LEN, PIECE_LEN).handle_freed(1).is_err());
    }
}
