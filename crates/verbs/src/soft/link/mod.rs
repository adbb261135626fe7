//! An established connection: its first stream, which speaks iWARP, and its lanes.
//!
//! Each stream has an outbox, a writer and a reader, and a task that drives them (`driver`). This
//! file is what the queues and the readers call.

mod assist;
mod batch_reader;
mod batcher;
mod compressor;
mod driver;
mod exit;
mod frame_reader;
mod framer;
mod input;
mod kick;
mod outbox;
mod output;
mod reader;
mod unpacker;
mod watchdog;
mod window;
mod writer;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use pageferry_iwarp::lane::STRIPE;
use pageferry_iwarp::order::{Sequencer, members};
use pageferry_iwarp::{Control, Inbound, Outbound, Violation};
use parking_lot::Mutex;

use self::assist::Assistance;
use self::batch_reader::{BatchReader, Tail, Tails};
use self::batcher::Batcher;
use self::driver::Ending;
use self::frame_reader::FrameReader;
use self::kick::Kicks;
use self::outbox::Outbox;
pub(super) use self::outbox::{Cargo, Errand, Job, Short};
use self::reader::{Decoder, Reader};
use self::watchdog::Signs;
use self::window::Window;
use self::writer::{Encoder, Writer};
use super::MAX_READS;
use super::fault::{Fault, Outcome};
use super::queues::{Life, Queues};
use super::reactor::{MIN_THREADS, Task};
use super::stream::Stream;
use super::tally::{Meter, Share};
use crate::backend::Handler;
use crate::{ConnectionEvent, Greeting, Traffic};

/// The index of the first stream. The lanes follow it.
pub(super) const FIRST: usize = 0;
/// Frames, or batches, that one stream handles before the others of its thread get a turn.
const FRAMES_IN_TURN: usize = 256;
const BATCHES_IN_TURN: usize = 4;
/// What all sockets together hold unsent, and half of what all outboxes gather. It completes before
/// it has left, so at switchover it is downtime.
const QUEUED: usize = 1 << 20;

/// What the two ends have agreed.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) extended: bool,
    /// Reads and atomics that this end may have in flight.
    pub(super) max_reads: u8,
    pub(super) peer_timeout: Duration,
    /// A signalled Write completes only once it is in place, as on InfiniBand.
    pub(super) confirms_writes: bool,
}

/// What a handshake hands over.
pub(super) struct Parts {
    pub(super) terms: Terms,
    /// The first stream, and then the lanes.
    pub(super) streams: Vec<Stream>,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    pub(super) lanes_share: Option<Share>,
}

/// Whom a link works for.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) queues: Arc<Queues>,
    pub(super) life: Life,
    pub(super) meter: Arc<Meter>,
    pub(super) handler: Handler<ConnectionEvent>,
}

/// How a step of a reader or writer went.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Again,
    /// An event or a wake-up comes when there is more to do.
    Blocked,
    Done,
}

struct Lane {
    stream: Stream,
    task: Arc<Task>,
    outbox: Mutex<Outbox>,
    writer: Mutex<Writer>,
    reader: Mutex<Reader>,
}

pub(super) struct Link {
    pub(super) terms: Terms,
    queues: Arc<Queues>,
    life: Life,
    pub(super) meter: Arc<Meter>,
    lanes: Vec<Lane>,
    /// Each stream's part of [`QUEUED`].
    share: usize,
    /// They overtake the first stream's jobs.
    controls: Mutex<Vec<Control>>,
    kicks: Kicks,
    assistance: Assistance,
    tickets: AtomicU64,
    sequencer: Mutex<Sequencer<Tails>>,
    /// Mirrors the sequencer's `next`.
    effective: AtomicU64,
    window: Window,
    signs: Signs,
    /// Asks the first stream's task to look at `ending` and the sequencer's outcome.
    alert: AtomicBool,
    closing: AtomicBool,
    aborted: AtomicBool,
    ending: Mutex<Ending>,
    _lanes_share: Option<Share>,
}

impl Link {
    /// Connects `parts` to their queue pair and sets them going. With a `greeting`, it reports the
    /// connection as established, once the queue pair knows what the peer can do.
    pub(super) fn start(owner: Owner, parts: Parts, greeting: Option<Greeting>) -> Outcome {
        let lanes = parts.streams.len() - 1;
        let share = QUEUED / lanes.clamp(4, 8);
        parts.streams.iter().try_for_each(|stream| stream.tune(share))?;
        let tasks = Task::spread(1 + lanes).map_err(Fault::socket)?;
        let first =
            (Encoder::Frames(parts.outbound), Decoder::Frames(FrameReader::new(parts.inbound)));
        let others = (1..).map(|index| {
            (
                Encoder::Batches(Box::new(Batcher::new(lanes))),
                Decoder::Batches(BatchReader::new(index)),
            )
        });
        let streams = parts.streams.into_iter().zip(tasks).zip([first].into_iter().chain(others));
        let streams = streams.map(|((stream, task), (encoder, decoder))| Lane {
            stream,
            task,
            outbox: Mutex::default(),
            writer: Mutex::new(Writer::new(encoder)),
            reader: Mutex::new(Reader::new(decoder)),
        });
        let link = Arc::new(Self {
            terms: parts.terms,
            queues: owner.queues,
            life: owner.life,
            meter: owner.meter,
            lanes: streams.collect(),
            share,
            controls: Mutex::default(),
            kicks: Kicks::default(),
            assistance: Assistance::default(),
            tickets: AtomicU64::new(0),
            sequencer: Mutex::new(Sequencer::new(lanes)),
            effective: AtomicU64::new(0),
            window: Window::default(),
            signs: Signs::default(),
            alert: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
            ending: Mutex::new(Ending::new(owner.handler.clone(), 1 + lanes)),
            _lanes_share: parts.lanes_share,
        });
        exit::opened(&link);
        if !link.queues.attach(link.life, &link) {
            link.close(None);
        }
        if let Some(greeting) = greeting {
            (owner.handler)(ConnectionEvent::Established(greeting));
        }
        driver::start(&link);
        Ok(())
    }

    /// The number of lanes besides the first stream.
    pub(super) fn lanes(&self) -> usize {
        self.lanes.len() - 1
    }

    /// Whether a Send or an answer of this length is worth the lanes. Where threads outnumber cores,
    /// waking them for each message costs more than they gain.
    pub(super) fn carries_on_lanes(&self, len: usize) -> bool {
        self.lanes() > MIN_THREADS.into() && len >= 2 * STRIPE
    }

    pub(super) fn first_task(&self) -> &Arc<Task> {
        &self.lanes[FIRST].task
    }

    pub(super) fn note_tickets(&self, tickets: u64) {
        self.tickets.store(tickets, Relaxed);
    }

    fn wake(&self, streams: u32) {
        members(streams).for_each(|stream| self.lanes[stream].task.wake());
    }

    fn count(&self, traffic: Traffic) {
        self.meter.add(traffic);
        self.queues.device.meter.add(traffic);
        if traffic.wire_bytes > 0 {
            self.signs.wrote();
        }
    }

    /// Queues the answer to a Read or an atomic.
    fn answer(&self, errand: Errand, cargo: Cargo<'_>) -> Outcome {
        if self.lanes[FIRST].outbox.lock().answers >= MAX_READS.into() {
            return Err(Violation::TooManyReads.into());
        }
        self.enqueue(FIRST, Job::new(None, errand), cargo, Short::Send).map(drop)
    }

    /// Makes a Send complete before the reply to it does. The peer has replied, so the Send and
    /// all before it have been written; at most a writer has yet to report that and unlock.
    fn settle_sends(&self) {
        if self.queues.has_send_under_way() {
            self.lanes.iter().for_each(|lane| drop(lane.writer.lock()));
        }
    }

    /// All incoming tickets below this one have taken effect.
    fn effective(&self) -> u64 {
        self.effective.load(Acquire)
    }

    /// Whether all tickets below `needs` have taken effect. If not, `stream` is woken once they have.
    fn reach(&self, stream: usize, needs: u64) -> bool {
        if needs <= self.effective() {
            return true;
        }
        let mut sequencer = self.sequencer.lock();
        let reached = sequencer.reach(stream, needs);
        if sequencer.outcome().is_some() {
            self.sound_alert();
        }
        reached
    }

    fn finish(&self, finished: impl IntoIterator<Item = (u64, Tails)>) -> Outcome {
        let mut sequencer = self.sequencer.lock();
        let woken = finished.into_iter().try_fold(0, |woken, (ticket, tails)| {
            let store = |tails: Tails| tails.iter().try_for_each(Tail::store);
            sequencer.finish(ticket, tails, store).map(|more| woken | more)
        });
        // Also after an error, as some tickets may have taken effect before it.
        self.effective.store(sequencer.next(), Release);
        drop(sequencer);
        self.signs.worked();
        self.wake(woken?);
        Ok(())
    }

    fn sound_alert(&self) {
        self.alert.store(true, Release);
        self.first_task().wake();
    }
}

fn read_only() -> Fault {
    Fault::local("a target is not writable")
}
