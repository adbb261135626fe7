//! Decides when QEMU may pause its guest, or else how fast it may be shown the link to be. No I/O, no clock.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use pageferry_verbs::Compression;

use super::reader::{PAGE, Sight};

/// QEMU goes by the last period of 100 ms that has ended, so by what it has sent within this time.
const QEMU_MEMORY: Duration = Duration::from_millis(200);
/// The rate is corrected over this time, which is short enough to even out in each such period.
const CORRECTION: Duration = Duration::from_millis(25);
/// QEMU's default downtime limit of 300 ms, and the 100 ms by which its rate is out of date.
const HORIZON: Duration = Duration::from_millis(400);
/// By how much two rates may differ and count as the same.
const TOLERANCE: f64 = 1.25;
/// QEMU crosses zeros long before the relay sees them. So this much of the end counts as passed.
const UNSEEN_ZEROS: u64 = 16 << 20;
/// So do later blocks up to this length. They are video memory and firmware, and mostly zeros.
const DEVICE_BLOCK: u64 = 128 << 20;
/// After an iteration this brief, so little is dirty that QEMU's rate does not matter. A longer wait
/// would only pile up empty ones for the destination to work through in the pause.
const BRIEF_ITERATION: Duration = Duration::from_millis(5);
/// If no page comes for this long, QEMU waits for something that the relay holds.
const PATIENCE: Duration = Duration::from_secs(3);
/// In bytes a second: twice what a gigabit link carries.
const FAST_LINK: f64 = 250e6;
/// Far more than QEMU's 256 slots for memory and its devices need.
const MAX_BLOCKS: usize = 4096;

/// Bytes of a migration.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bytes {
    /// What QEMU counts as sent.
    pub taken: f64,
    /// What is left of that on the link.
    pub sent: f64,
}

impl std::ops::AddAssign for Bytes {
    fn add_assign(&mut self, more: Self) {
        *self = Self { taken: self.taken + more.taken, sent: self.sent + more.sent };
    }
}

/// How far one stream is. Positions count bytes through all blocks, in QEMU's order.
#[derive(Debug, Default)]
pub(super) struct Cursor {
    block_start: Option<u64>,
    position: Option<u64>,
    passes_ended: u64,
}

/// What all streams of one migration have shown.
#[derive(Debug, Default)]
pub(super) struct Guard {
    block_starts: HashMap<Vec<u8>, u64>,
    memory_len: u64,
    /// The position from which QEMU may be at the end of its first pass.
    brink: u64,
    /// How far the first pass has come.
    front: u64,
    passes_ended: u64,
    first_pass_end: Option<Instant>,
    /// When the latest iteration began, if that was after the first pass.
    iteration_start: Option<Instant>,
    /// `None` if the streams are not QEMU's.
    last_news: Option<Instant>,
    has_ack: bool,
    /// Whether the return path has been let through. That is final.
    is_open: bool,
    is_lost: bool,
    is_paused: bool,
    /// What was sent when, for [`QEMU_MEMORY`].
    recent: VecDeque<(Instant, Bytes)>,
    /// The most that the link has carried in that time.
    most_sent: f64,
    has_compressed: bool,
    /// Pages that were sent again while compression was on. Earlier passes count less.
    resent: Bytes,
}

impl Guard {
    pub(super) fn handle_sight(&mut self, now: Instant, cursor: &mut Cursor, sight: Sight<'_>) {
        // A page of a block that was never listed cannot end a pass, so it must not prolong the wait.
        if !matches!(sight, Sight::Iteration | Sight::Block(_) | Sight::Page(_)) {
            self.last_news = Some(now);
        }
        match sight {
            Sight::Main | Sight::Channel => {}
            Sight::Listed { name, len } if self.block_starts.len() < MAX_BLOCKS => {
                self.block_starts.insert(name.into(), self.memory_len);
                let is_first = self.memory_len == 0;
                self.memory_len = self.memory_len.saturating_add(len);
                if is_first || len > DEVICE_BLOCK {
                    self.brink = self.memory_len.saturating_sub(UNSEEN_ZEROS);
                }
            }
            Sight::Iteration => {
                self.is_open |= self.iteration_start.is_some_and(|at| now - at < BRIEF_ITERATION);
                self.iteration_start = self.first_pass_end.and(Some(now));
            }
            Sight::Block(name) => cursor.block_start = self.block_starts.get(name).copied(),
            Sight::Page(offset) => self.handle_page(now, cursor, offset),
            // An operator's switch to postcopy waits for the ack too.
            Sight::Postcopy => self.is_open = true,
            Sight::Switchover => (self.is_paused, self.is_open) = (true, true),
            Sight::Listed { .. } | Sight::Lost => (self.is_lost, self.is_open) = (true, true),
        }
    }

    fn handle_page(&mut self, now: Instant, cursor: &mut Cursor, offset: u64) {
        let Some(position) = cursor.block_start.map(|start| start.saturating_add(offset)) else {
            return;
        };
        self.last_news = Some(now);
        cursor.passes_ended += u64::from(cursor.position.replace(position) >= Some(position));
        self.front = self.front.max(position.saturating_add(PAGE));
        let passes_ended = cursor.passes_ended.max((self.front >= self.memory_len).into());
        if passes_ended > self.passes_ended {
            tracing::trace!(passes_ended, "QEMU has ended a pass");
            self.passes_ended = passes_ended;
            self.first_pass_end.get_or_insert(now);
            self.resent = Bytes { taken: self.resent.taken / 2.0, sent: self.resent.sent / 2.0 };
        }
    }

    /// The device has dealt with `bytes` of a stream that was told `compression`.
    pub(super) fn handle_sent(&mut self, now: Instant, bytes: Bytes, compression: Compression) {
        match self.recent.back_mut() {
            Some((began, sum)) if now - *began < CORRECTION / 16 => *sum += bytes,
            _ => self.recent.push_back((now, bytes)),
        }
        let expired = self.recent.partition_point(|&(at, _)| now - at > QEMU_MEMORY);
        self.recent.drain(..expired);
        let recent = self.sent_within(now, QEMU_MEMORY);
        self.most_sent = self.most_sent.max(recent.sent);
        self.has_compressed |= recent.taken > TOLERANCE * recent.sent;
        if self.passes_ended > 0 && compression != Compression::Off {
            self.resent += bytes;
        }
    }

    /// The return path, which is held, has the destination's permission to pause the guest.
    pub(super) fn handle_ack(&mut self) {
        self.has_ack = true;
    }

    /// The return path is let through for a reason of its own, such as its end.
    pub(super) fn open(&mut self) {
        self.is_open = true;
    }

    /// Whether the source may hear its destination, and so pause the guest if it waits for an ack.
    pub(super) fn is_open(&mut self, now: Instant) -> bool {
        let is_informed = self.first_pass_end.is_some_and(|end| {
            let sees_the_link =
                self.sent_within(now, QEMU_MEMORY).taken <= TOLERANCE * self.most_sent;
            let sees_busy_pages = self.passes_ended > 1 && now - end > QEMU_MEMORY;
            sees_the_link || sees_busy_pages
        });
        self.is_open |= is_informed || self.last_news.is_some_and(|at| now - at > PATIENCE);
        self.is_open
    }

    pub(super) fn is_link_fast(&self) -> bool {
        self.most_sent > FAST_LINK * QEMU_MEMORY.as_secs_f64()
    }

    /// How the next bytes are to be sent.
    pub(super) fn compression(&self, now: Instant) -> Compression {
        match self.is_overrated(now) {
            true => Compression::Off,
            // One channel has found the link full. The others may be paced too well to find that.
            false if self.has_compressed => Compression::Eager,
            false => Compression::OnFullLink,
        }
    }

    /// Whether QEMU could pause the guest, and expect more of the link than it will get.
    fn is_overrated(&self, now: Instant) -> bool {
        let Bytes { taken, sent } = self.sent_within(now, CORRECTION);
        if self.is_paused || self.last_news.is_none() {
            false
        } else if self.is_lost {
            true
        } else if self.passes_ended > 0 {
            // What is dirty is like all that was sent again, and not like the last of it.
            taken * self.resent.sent > TOLERANCE * sent * self.resent.taken
        } else {
            let is_held = self.has_ack && !self.is_open;
            let unsent = self.brink.saturating_sub(self.front) as f64;
            let seems_to_fit = taken * HORIZON.div_duration_f64(CORRECTION) > unsent;
            !is_held && seems_to_fit
        }
    }

    fn sent_within(&self, now: Instant, span: Duration) -> Bytes {
        let mut sum = Bytes::default();
        let within = self.recent.iter().rev().take_while(|&&(at, _)| now - at <= span);
        within.for_each(|&(_, bytes)| sum += bytes);
        sum
    }
}
