//! Lets a program that spins on its completion queue read the first stream in that very call.
//!
//! Otherwise each message wakes one of our threads, which takes longer than its whole way here.
//! While the program reads, our thread does not listen. It only looks up every millisecond, and
//! takes over when the polls have stopped or the peer sends what no poll is waiting for.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use super::{FIRST, Link};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::reactor;
use crate::soft::tally::{Quota, Share};

const CHECK_EVERY: Duration = Duration::from_millis(1);
/// Messages in a row that make a dialogue. Each spell that is not worth its last, unattended
/// millisecond doubles them.
const FEWEST_MESSAGES: u32 = 32;
const MOST_MESSAGES: u32 = 1 << 20;
const WORTHWHILE: Duration = Duration::from_millis(50);

/// More threads than this cannot be spinning, and a poll of many queues must stay cheap.
static ASSISTED: LazyLock<Arc<Quota>> =
    LazyLock::new(|| Quota::new("assisted links", reactor::width().into()));

#[derive(Default)]
pub(super) struct Assistance {
    welcome: AtomicBool,
    polled: AtomicBool,
    /// Messages in a row that ended in a completion. These two change under the reader's lock.
    messages: AtomicU32,
    last_was_one_sided: AtomicBool,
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

    fn messages(&self) -> u32 {
        if self.last_was_one_sided.load(Relaxed) {
            self.messages.store(0, Relaxed);
        }
        self.messages.load(Relaxed)
    }
}

impl Link {
    pub(in crate::soft) fn welcomes_assistance(&self) -> bool {
        self.assistance.welcome.load(Acquire)
    }

    /// Reads what has arrived. The caller holds no lock.
    pub(in crate::soft) fn assist(&self) {
        self.assistance.polled.store(true, Relaxed);
        if !self.read_for_task(FIRST) || self.assistance.messages() == 0 {
            self.end_assistance();
        }
        if self.needs_kick() {
            self.kick();
        }
    }

    pub(in crate::soft) fn end_assistance(&self) {
        self.assistance.welcome.store(false, Release);
        self.first_task().wake();
    }
}

/// The first stream's task decides when the program reads in its place.
pub(super) struct Supervisor {
    messages_wanted: u32,
    spell: Option<Spell>,
}

struct Spell {
    began: Instant,
    next_check: Instant,
    _share: Share,
}

impl Supervisor {
    pub(super) fn new() -> Self {
        Self { messages_wanted: FEWEST_MESSAGES, spell: None }
    }

    pub(super) fn review(&mut self, link: &Arc<Link>, now: Instant) -> Outcome {
        let (assistance, lane) = (&link.assistance, &link.lanes[FIRST]);
        let messages = assistance.messages();
        match &mut self.spell {
            None if messages < self.messages_wanted => return Ok(()),
            None => {
                let Some(_share) = ASSISTED.take().ok().filter(|_| link.queues.invite(link)) else {
                    assistance.messages.store(0, Relaxed);
                    return Ok(());
                };
                self.spell = Some(Spell { began: now, next_check: now + CHECK_EVERY, _share });
                assistance.polled.store(false, Relaxed);
            }
            Some(spell) => {
                let is_due = now >= spell.next_check;
                if messages > 0
                    && link.welcomes_assistance()
                    && !link.closing.load(Acquire)
                    && (!is_due || assistance.polled.swap(false, Relaxed))
                {
                    spell.next_check = if is_due { now + CHECK_EVERY } else { spell.next_check };
                    lane.task.wake_at(spell.next_check);
                    return Ok(());
                }
                self.messages_wanted = match now - spell.began >= WORTHWHILE {
                    true => FEWEST_MESSAGES,
                    false => MOST_MESSAGES.min(2 * self.messages_wanted),
                };
                self.spell = None;
                assistance.messages.store(0, Relaxed);
            }
        }
        assistance.welcome.store(self.spell.is_some(), Release);
        self.spell.as_ref().inspect(|spell| lane.task.wake_at(spell.next_check));
        lane.task.heed_input(&lane.stream, self.spell.is_none()).map_err(Fault::socket)
    }
}
