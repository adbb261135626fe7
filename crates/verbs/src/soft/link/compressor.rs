//! Compresses a lane's batches while the link, not a processor, is what holds the lane back.

use std::time::{Duration, Instant};

use zstd::bulk;

use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::Stream;

const LEVEL: i32 = 1;
/// How long the lane is observed for each decision.
const WINDOW: Duration = Duration::from_millis(20);
/// Bytes a second that zstd is taken to manage until it has been measured.
const ASSUMED_SPEED: f64 = 400e6;
/// Compression must be this much faster than the link, as sending needs the processor too.
const HEADROOM: f64 = 1.5;
/// Windows in which the link is never full, before compression counts as the bottleneck.
const PATIENCE: u32 = 4;

/// What a lane did during one window.
#[derive(Clone, Copy, Default)]
struct Window {
    elapsed: Duration,
    /// Time with a full socket, which a slow receiver or a late thread causes too.
    blocked: Duration,
    /// Time in which TCP waited for the link alone.
    on_link: Duration,
    sent: usize,
    compressing: Duration,
    compressed: usize,
}

/// The decision alone.
#[derive(Default)]
struct Governor {
    on: bool,
    never_full: u32,
}

impl Governor {
    fn decide(&mut self, window: &Window) {
        let link_was_full =
            window.blocked > window.elapsed / 8 && window.on_link > window.elapsed * 3 / 4;
        if !link_was_full {
            self.never_full += 1;
            self.on &= self.never_full < PATIENCE;
            return;
        }
        let rate = |bytes: usize, time: Duration| bytes as f64 / time.as_secs_f64();
        let speed = if window.compressed > 0 {
            rate(window.compressed, window.compressing)
        } else {
            ASSUMED_SPEED
        };
        self.never_full = 0;
        self.on = speed > HEADROOM * rate(window.sent, window.elapsed);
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
        self.governor.on
    }

    /// Returns whether `packed` is enough shorter than `plain` to be worth unpacking.
    pub(super) fn compress(&mut self, plain: &[u8], packed: &mut Vec<u8>) -> Outcome<bool> {
        let began = Instant::now();
        let context = match &mut self.context {
            Some(context) => context,
            empty => empty.insert(bulk::Compressor::new(LEVEL).map_err(Fault::local)?),
        };
        packed.clear();
        packed.reserve(zstd::zstd_safe::compress_bound(plain.len()));
        let len = context.compress_to_buffer(plain, packed).map_err(Fault::local)?;
        self.window.compressing += began.elapsed();
        self.window.compressed += plain.len();
        Ok(len < plain.len() - plain.len() / 64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A lane that carries `rate` bytes a second, and whose socket is mostly full.
    fn full(rate: usize) -> Window {
        Window {
            elapsed: WINDOW,
            blocked: WINDOW / 2,
            on_link: WINDOW,
            sent: rate / 50,
            ..Window::default()
        }
    }

    fn after(windows: &[Window]) -> bool {
        let mut governor = Governor::default();
        windows.iter().for_each(|window| governor.decide(window));
        governor.on
    }

    #[test]
    fn only_a_full_link_that_is_slower_than_zstd_turns_it_on() {
        assert!(after(&[full(60_000_000)]));
        assert!(!after(&[full(2_000_000_000)]));
        assert!(!after(&[Window { blocked: Duration::ZERO, ..full(60_000_000) }]));
        assert!(!after(&[Window { on_link: WINDOW / 2, ..full(60_000_000) }]));
    }

    #[test]
    fn a_busy_processor_turns_it_off() {
        let slow = full(60_000_000);
        assert!(!after(&[slow, Window { compressing: WINDOW / 2, compressed: 500_000, ..slow }]));
        let never_full = Window { blocked: Duration::ZERO, ..slow };
        assert!(after(&[slow, never_full]));
        assert!(!after(&[slow, never_full, never_full, never_full, never_full]));
    }
}
