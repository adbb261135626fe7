//! Decides when a program that spins on its completion queue reads the first stream in that very call.
//!
//! Otherwise each message wakes one of our threads, which takes longer than its whole way here.
//! While the program reads, our thread does not listen. It only looks up every millisecond, and
//! takes over when the polls have stopped or the peer sends what no poll is waiting for.
//!
//! A program that trades Writes spins on its memory and makes no call. It reads in the call that posts.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use crate::soft::quota::{Quota, Share};
use crate::soft::reactor;

const CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// How many messages in a row make a dialogue.
const MESSAGES_IN_DIALOGUE: u32 = 32;
/// How long posting a Write may wait for the Write that answers it.
const REPLY_TIMEOUT: Duration = Duration::from_micros(250);
/// Two ends that both wait stay in step even if they need not. So after this many they are let go.
const MAX_TRADED_WRITES: u32 = 16_384;

/// More threads than this cannot be spinning, and a poll of many queues must stay cheap.
static ASSISTED: LazyLock<Quota> =
    LazyLock::new(|| Quota::new("assisted links", reactor::width().into()));

#[derive(Default)]
pub(super) struct Assistance {
    welcome: AtomicBool,
    polled: AtomicBool,
    /// Messages in a row that ended in a completion. These two change under the reader's lock.
    messages: AtomicU32,
    last_was_one_sided: AtomicBool,
    /// Writes posted since the peer's last one, and whether that answered exactly one.
    unanswered_writes: AtomicU32,
    trades_writes: AtomicBool,
}

impl Assistance {
    pub(super) fn note_completion(&self) {
        self.messages.store(self.messages.load(Relaxed).saturating_add(1), Relaxed);
        self.last_was_one_sided.store(false, Relaxed);
    }

    /// A Write, Read or atomic has come. Immediate data may still follow.
    pub(super) fn note_one_sided(&self) {
        self.last_was_one_sided.store(true, Relaxed);
    }

    pub(super) fn note_write(&self) {
        let is_answer = self.unanswered_writes.swap(0, Relaxed) == 1;
        self.trades_writes.store(is_answer, Relaxed);
        if is_answer { self.note_completion() } else { self.note_one_sided() }
    }

    /// Calls `send` for a Write. If Writes are being traded, it then calls `read` until the answer
    /// has come. False if the device's thread has to take over.
    pub(super) fn trade_write(&self, send: impl FnOnce(), read: impl Fn()) -> bool {
        self.unanswered_writes.fetch_add(1, Relaxed);
        send();
        if !self.is_welcome() || !self.trades_writes.load(Relaxed) {
            return true;
        }
        let began = Instant::now();
        while self.unanswered_writes.load(Relaxed) != 0 {
            if !self.is_welcome() || began.elapsed() > REPLY_TIMEOUT {
                return false;
            }
            read();
        }
        self.messages.load(Relaxed) < MAX_TRADED_WRITES
    }

    pub(super) fn note_poll(&self) {
        self.polled.store(true, Relaxed);
    }

    pub(super) fn is_welcome(&self) -> bool {
        self.welcome.load(Acquire)
    }

    pub(super) fn is_in_dialogue(&self) -> bool {
        self.messages() > 0
    }

    pub(super) fn stop(&self) {
        self.welcome.store(false, Release);
    }

    fn messages(&self) -> u32 {
        if self.last_was_one_sided.load(Relaxed) {
            self.messages.store(0, Relaxed);
        }
        self.messages.load(Relaxed)
    }
}

/// The first stream's task keeps this.
#[derive(Default)]
pub(super) struct Supervisor {
    /// While the program reads: when to check on it next.
    period: Option<(Instant, Share)>,
}

impl Supervisor {
    /// When to review next, if the program is reading.
    pub(super) fn next_check(&self) -> Option<Instant> {
        self.period.as_ref().map(|&(next_check, _)| next_check)
    }

    /// Returns whether a period has begun or ended. `invite` asks the completion queues to read.
    pub(super) fn review(
        &mut self,
        assistance: &Assistance,
        now: Instant,
        is_closing: bool,
        invite: impl FnOnce() -> bool,
    ) -> bool {
        let messages = assistance.messages();
        match &mut self.period {
            None if messages < MESSAGES_IN_DIALOGUE => return false,
            None => {
                let Some(share) = ASSISTED.take().ok().filter(|_| invite()) else {
                    assistance.messages.store(0, Relaxed);
                    return false;
                };
                self.period = Some((now + CHECK_INTERVAL, share));
                assistance.polled.store(false, Relaxed);
            }
            Some((next_check, _)) => {
                let is_due = now >= *next_check;
                let is_polled = !is_due || assistance.polled.swap(false, Relaxed);
                if messages > 0 && assistance.is_welcome() && !is_closing && is_polled {
                    *next_check = if is_due { now + CHECK_INTERVAL } else { *next_check };
                    return false;
                }
                self.period = None;
                assistance.messages.store(0, Relaxed);
            }
        }
        assistance.welcome.store(self.period.is_some(), Release);
        true
    }
}
