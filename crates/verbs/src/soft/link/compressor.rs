//! Compresses as many of a lane's batches as the processor can while the link stays full.

use std::time::{Duration, Instant};

use zstd::bulk;

use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::Stream;

const LEVEL: i32 = 2;
/// How long the lane is observed for each decision.
const WINDOW: Duration = Duration::from_millis(20);
/// The share of batches that is compressed is counted in these parts.
const WHOLE: u32 = 16;
/// Bytes a second that zstd manages on any processor. A lane that is slower compresses all at once.
const SURE_SPEED: f64 = 150e6;
/// And on none.
const BEST_SPEED: f64 = 1e9;

/// What a lane did during one window.
#[derive(Clone, Copy, Default)]
struct Window {
    elapsed: Duration,
    /// Time with a full socket, which a slow receiver or a late thread causes too.
    blocked: Duration,
    /// Time in which TCP waited for the link alone.
    on_link: Duration,
    sent: usize,
}

/// The decision alone.
#[derive(Default)]
struct Governor {
    share: u32,
    /// Spreads the share evenly over the batches.
    due: u32,
}

impl Governor {
    fn decide(&mut self, window: &Window) {
        let link_was_full =
            window.blocked > window.elapsed / 8 && window.on_link > window.elapsed * 7 / 8;
        let rate = window.sent as f64 / window.elapsed.as_secs_f64();
        self.share = match link_was_full {
            // There a plain batch costs much, so a short lull must not bring one.
            true if rate < SURE_SPEED => 2 * WHOLE,
            true if rate < BEST_SPEED => WHOLE.min(self.share + 2),
            _ => self.share.saturating_sub(2),
        };
    }

    fn picks_next(&mut self) -> bool {
        let due = self.due + self.share.min(WHOLE);
        self.due = due % WHOLE;
        due >= WHOLE
    }
}

pub(super) struct Compressor {
    governor: Governor,
    window: Window,
    window_began: Instant,
    on_link_before: Duration,
    blocked_since: Option<Instant>,
    /// Made when first needed, as most lanes never compress.
    context: Option<bulk::Compressor<'static>>,
}

impl Compressor {
    pub(super) fn new() -> Self {
        Self {
            governor: Governor::default(),
            window: Window::default(),
            window_began: Instant::now(),
            on_link_before: Duration::ZERO,
            blocked_since: None,
            context: None,
        }
    }

    /// Takes note of what the socket made of an attempt to send.
    pub(super) fn observe(&mut self, sent: Option<usize>) {
        match sent {
            None => _ = self.blocked_since.get_or_insert_with(Instant::now),
            Some(len) => {
                self.window.sent += len;
                self.window.blocked +=
                    self.blocked_since.take().map_or(Duration::ZERO, |since| since.elapsed());
            }
        }
    }

    /// Whether the next batch should be compressed.
    pub(super) fn is_wanted(&mut self, stream: &Stream) -> bool {
        let elapsed = self.window_began.elapsed();
        if elapsed >= WINDOW {
            let total = stream.time_on_link();
            let on_link = total.saturating_sub(std::mem::replace(&mut self.on_link_before, total));
            self.governor.decide(&Window { elapsed, on_link, ..std::mem::take(&mut self.window) });
            self.window_began = Instant::now();
        }
        self.governor.picks_next()
    }

    /// Returns whether `packed` is enough shorter than `plain` to be worth unpacking.
    pub(super) fn compress(&mut self, plain: &[u8], packed: &mut Vec<u8>) -> Outcome<bool> {
        let context = match &mut self.context {
            Some(context) => context,
            empty => empty.insert(bulk::Compressor::new(LEVEL).map_err(Fault::local)?),
        };
        packed.clear();
        packed.reserve(zstd::zstd_safe::compress_bound(plain.len()));
        let len = context.compress_to_buffer(plain, packed).map_err(Fault::local)?;

        Ok(len < plain.len() - plain.len() / 64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A lane that carries `rate` bytes a second, and whose socket is mostly full.
    fn full(rate: usize) -> Window {
        Window { elapsed: WINDOW, blocked: WINDOW / 2, on_link: WINDOW, sent: rate / 50 }
    }

    /// How many of sixteen batches are then compressed.
    fn after(windows: &[Window]) -> usize {
        let mut governor = Governor::default();
        windows.iter().for_each(|window| governor.decide(window));
        (0..WHOLE).filter(|_| governor.picks_next()).count()
    }

    #[test]
    fn only_a_full_link_turns_it_on_and_a_fast_one_step_by_step() {
        assert_eq!(after(&[full(60_000_000)]), 16);
        assert_eq!(after(&[full(300_000_000); 2]), 4);
        assert_eq!(after(&[full(2_000_000_000)]), 0);
        assert_eq!(after(&[Window { blocked: Duration::ZERO, ..full(60_000_000) }]), 0);
        assert_eq!(after(&[Window { on_link: WINDOW / 2, ..full(60_000_000) }]), 0);
    }

    #[test]
    fn a_busy_processor_turns_it_down() {
        let mut windows = [Window { blocked: Duration::ZERO, ..full(60_000_000) }; 17];
        windows[0].blocked = WINDOW;
        assert_eq!([9, 10, 17].map(|count| after(&windows[..count])), [16, 14, 0]);
    }
}
