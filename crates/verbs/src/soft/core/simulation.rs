//! Two state machines joined by simulated streams, on simulated time. A seed picks every step.
//!
//! A reader runs only when it has been woken, so a lost wake-up shows as work that never ends.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use pageferry_iwarp::lane::{STRIPE, Stripes};
use pageferry_iwarp::order::{Sequencer, members};
use pageferry_iwarp::{Control, Message, Place, Violation};

use super::*;
use crate::{DeviceAddr, RemoteAddr, RemoteKey, RequestFlags};

const LANES: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(10);
const SEEDS: u64 = 1500;

/// What a stream carries. A request's id travels as its key, or as its immediate value.
#[derive(Clone, Copy)]
enum Item {
    Piece { id: u32, ticket: u64, after: u64 },
    Send { id: u32, ticket: u64 },
    Read { ticket: u64, sink: Place, len: usize },
    Response { sink: Place, len: usize },
    Control(Control),
    End,
}

/// A job's items, the request that it is part of, and whether that waits to hear of it.
type Queued = (VecDeque<Item>, Option<Serial>, bool);

struct End {
    core: Core<()>,
    shutdown: Shutdown,
    watchdog: Watchdog,
    sequencer: Sequencer<Option<u32>>,
    seen: Observation,
    peer_tickets: u64,
    outboxes: [VecDeque<Queued>; 1 + LANES],
    /// What has been sent to this end.
    wires: [VecDeque<Item>; 1 + LANES],
    awake: u32,
    /// For each request: how many pieces it has to place at the peer.
    posted: Vec<usize>,
    completed: Vec<Status>,
    /// The receives that have been posted, and those that have come back.
    receives: (u64, u64),
    /// The ids of the peer's pieces and Sends, in the order in which they took effect.
    effects: Vec<u32>,
}

impl End {
    fn new(grants_credits: bool) -> Self {
        let mut core = Core::new(QueuePairNumber(2));
        core.begin_connecting().unwrap();
        assert!(core.connect(
            Terms { version: 2, lanes: LANES, max_reads: 2, confirms_writes: false },
            grants_credits
        ));
        Self {
            core,
            shutdown: Shutdown::default(),
            watchdog: Watchdog::new(TIMEOUT, TIMEOUT),
            sequencer: Sequencer::new(LANES),
            seen: Observation { must_answer: true, ..Observation::default() },
            peer_tickets: 0,
            outboxes: Default::default(),
            wires: Default::default(),
            awake: 0,
            posted: Vec::new(),
            completed: Vec::new(),
            receives: (0, 0),
            effects: Vec::new(),
        }
    }

    fn post(&mut self, random: &mut Rng) {
        let id = u32::try_from(self.posted.len()).unwrap();
        let to =
            RemoteAddr { key: RemoteKey(id), addr: DeviceAddr(random.u64(..4 * STRIPE as u64)) };
        let len = [8, 4096, 3 * STRIPE][random.usize(..3)];
        let (operation, pieces) = match random.u8(..4) {
            0 => (Operation::Send { immediate: Some(id) }, 1),
            1 => (Operation::Read { from: to }, 0),
            _ if len < 4096 => (Operation::Write { to, immediate: None }, 1),
            _ => {
                (Operation::Write { to, immediate: None }, Stripes { addr: to.addr.0, len }.count())
            }
        };
        self.posted.push(pieces);
        let (flags, local) = (RequestFlags::SIGNALLED, Ok(Local::Registered(())));
        self.core.post(Work { id: id.into(), operation, flags, len, local });
    }

    fn post_receive(&mut self) {
        self.core.post_receive(Receive { id: self.receives.0, len: usize::MAX, buffer: Ok(()) });
        self.receives.0 += 1;
    }

    fn run_events(&mut self, random: &mut Rng) {
        while let Some(event) = self.core.poll() {
            match event {
                Event::Transmit { stream, job } => {
                    let (serial, is_copied) = (job.request.unwrap().0, random.bool());
                    self.outboxes[stream].push_back((items(&job), Some(serial), !is_copied));
                    if is_copied {
                        self.core.copied(serial);
                    }
                }
                Event::Control(control) => self.say(Item::Control(control)),
                Event::RequestCompleted { completion, .. } => {
                    assert_eq!(completion.id, self.completed.len() as u64, "out of order");
                    self.completed.push(completion.status);
                }
                Event::ReceiveCompleted { completion, .. } => {
                    assert_eq!(completion.id, self.receives.1, "out of order");
                    self.receives.1 += 1;
                }
                Event::WakeReader => self.awake |= 1,
                Event::Failed(fault) => panic!("{fault:?}"),
            }
        }
    }

    fn say(&mut self, item: Item) {
        self.outboxes[FIRST_STREAM].push_back(([item].into(), None, false));
    }

    fn write(&mut self, stream: usize) -> Option<Item> {
        let (items, serial, is_awaited) = self.outboxes[stream].front_mut()?;
        let item = items.pop_front();
        if items.is_empty() {
            if let Some(serial) = serial.filter(|_| *is_awaited) {
                self.core.copied(serial);
            }
            self.outboxes[stream].pop_front();
        }
        self.seen.wrote = true;
        item
    }

    /// Takes one item, or puts the reader to sleep.
    fn read(&mut self, stream: usize) {
        let is_taken =
            self.wires[stream].front().copied().is_some_and(|item| self.take(stream, item));
        if is_taken {
            self.wires[stream].pop_front();
            self.seen.heard = true;
        } else {
            self.awake &= !(1 << stream);
        }
    }

    fn take(&mut self, stream: usize, item: Item) -> bool {
        let (ticket, id) = match item {
            Item::End => {
                self.seen.hung_up = true;
                self.sequencer.end(stream);
                return true;
            }
            _ if self.seen.closing => return true,
            Item::Piece { after, .. } if !self.sequencer.reach(stream, after) => return false,
            Item::Send { ticket, .. } | Item::Read { ticket, .. }
                if !self.sequencer.reach(stream, ticket) =>
            {
                return false;
            }
            Item::Piece { id, ticket, .. } => (ticket, Some(id)),
            Item::Send { id, ticket } => {
                self.seen.awaits_receive = self.core.receive_buffer(1).unwrap().is_none();
                if self.seen.awaits_receive {
                    return false;
                }
                self.core.deliver(Delivery::send(1));
                (ticket, Some(id))
            }
            Item::Read { ticket, sink, len } => {
                self.say(Item::Response { sink, len });
                (ticket, None)
            }
            Item::Response { sink, len } => {
                self.core.answer_buffer(Answer::Read { to: sink, len, last: true }).unwrap();
                return self.core.answered().is_ok();
            }
            Item::Control(control) => {
                if let Control::Heartbeat { tickets } = control {
                    self.peer_tickets = tickets;
                }
                self.core.handle_control(control);
                return true;
            }
        };
        let store = |id| {
            self.effects.extend(id);
            Ok::<_, Violation>(())
        };
        self.awake |= self.sequencer.finish(ticket, id, store).unwrap();
        self.seen.progressed = true;
        true
    }

    fn close(&mut self, fault: Option<Fault>, random: &mut Rng) {
        if !self.core.stop() {
            return;
        }
        let (fault, oldest) = (self.shutdown.close(fault), self.core.oldest_incomplete());
        for outbox in &mut self.outboxes {
            outbox.retain(|(_, serial, _)| {
                fault.is_none() && serial.is_some_and(|serial| serial < oldest)
            });
            outbox.push_back(([Item::End].into(), None, false));
        }
        (self.seen.closing, self.awake) = (true, 0b111);
        assert!(self.core.fail(fault.as_ref()));
        self.run_events(random);
    }

    fn look_for_end(&mut self, now: Instant, random: &mut Rng) {
        if let Step::End(fault) = self.shutdown.poll(now, self.sequencer.outcome(), Duration::ZERO)
        {
            self.close(fault, random);
        }
    }

    fn tick(&mut self) {
        let expecting = self.peer_tickets > self.sequencer.next() || self.sequencer.is_expecting();
        if self.seen.closing {
            return;
        }
        if self.watchdog.tick(Observation { expecting, ..self.seen }) {
            self.shutdown.raise(ConnectionError::Stalled(TIMEOUT).into());
        }
        (self.seen.heard, self.seen.progressed, self.seen.wrote) = (false, false, false);
        let tickets = self.core.tickets();
        self.say(Item::Control(Control::Heartbeat { tickets }));
    }
}

fn items(job: &Job<Local<()>>) -> VecDeque<Item> {
    let ticket = job.request.unwrap().1;
    match job.transfer {
        Transfer::Write(to) => [Item::Piece { id: to.key, ticket, after: ticket }].into(),
        Transfer::Send { immediate, .. } => [Item::Send { id: immediate.unwrap(), ticket }].into(),
        Transfer::Message(Message::Read { sink, len, .. }) => {
            [Item::Read { ticket, sink, len: len as usize }].into()
        }
        Transfer::Stripes { to, after, first, .. } => {
            let pieces = (first..Stripes { addr: to.addr, len: job.len }.count()).step_by(LANES);
            pieces
                .map(|piece| Item::Piece { id: to.key, ticket: ticket + piece as u64, after })
                .collect()
        }
        _ => unreachable!("never posted here"),
    }
}

struct World {
    ends: [End; 2],
    /// The streams, by sender, on which nothing arrives any more.
    silent: BTreeSet<(usize, usize)>,
    now: Instant,
    random: Rng,
}

impl World {
    /// Both ends post at random, while `trouble` strikes once; then they are left to finish.
    fn run(seed: u64, trouble: impl Fn(&mut Self)) -> [End; 2] {
        let mut random = Rng::with_seed(seed);
        let ends = [End::new(random.bool()), End::new(random.bool())];
        let strikes_at = random.u32(..200);
        let mut world = Self { ends, silent: BTreeSet::new(), now: Instant::now(), random };
        for step in 0..200 {
            if step == strikes_at {
                trouble(&mut world);
            }
            let (side, stream) = (world.random.usize(..2), world.random.usize(..=LANES));
            match world.random.u8(..10) {
                0 | 1 => world.ends[side].post(&mut world.random),
                2 => world.ends[side].post_receive(),
                3..7 => _ = world.write(side, stream),
                _ => _ = world.read(side, stream),
            }
            world.ends[side].run_events(&mut world.random);
        }
        world.ends.iter_mut().for_each(|end| (0..200).for_each(|_| end.post_receive()));
        for _ in 0..20 {
            world.settle();
            world.now += world.ends[0].watchdog.period;
            world.ends.iter_mut().for_each(End::tick);
        }
        world.settle();
        world.ends
    }

    fn write(&mut self, side: usize, stream: usize) -> bool {
        let Some(item) = self.ends[side].write(stream) else { return false };
        let peer = &mut self.ends[1 - side];
        if !self.silent.contains(&(side, stream)) {
            // A reader that waits for its turn or for a receive cannot count on more input.
            peer.awake |= u32::from(peer.wires[stream].is_empty()) << stream;
            peer.wires[stream].push_back(item);
        }
        true
    }

    fn read(&mut self, side: usize, stream: usize) -> bool {
        let end = &mut self.ends[side];
        let is_awake = members(end.awake).any(|awake| awake == stream);
        if is_awake {
            end.read(stream);
        }
        end.run_events(&mut self.random);
        end.look_for_end(self.now, &mut self.random);
        is_awake
    }

    fn settle(&mut self) {
        let streams = || (0..2).flat_map(|side| (0..=LANES).map(move |stream| (side, stream)));
        let mut idle_sweeps = 0;
        while idle_sweeps < 2 {
            let moved = streams().fold(false, |any, (side, stream)| {
                any | self.write(side, stream) | self.read(side, stream)
            });
            idle_sweeps = if moved { 0 } else { idle_sweeps + 1 };
        }
    }
}

/// The effects that the first `requests` of `sender` must have, in order.
fn effects_of(sender: &End, requests: usize) -> Vec<u32> {
    (0..).zip(&sender.posted[..requests]).flat_map(|(id, &pieces)| vec![id; pieces]).collect()
}

fn successes(end: &End) -> usize {
    assert_eq!(end.completed.len(), end.posted.len(), "a request never came back");
    let count = end.completed.iter().take_while(|&&status| status == Status::Success).count();
    assert!(!end.completed[count..].contains(&Status::Success), "success after a failure");
    count
}

#[test]
fn every_request_completes_and_takes_effect_in_order_and_idleness_is_no_stall() {
    for seed in 0..SEEDS {
        let ends = World::run(seed, |_| {});
        for (end, peer) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            assert_eq!(end.core.state(), QueuePairState::Ready, "seed {seed}");
            assert_eq!(successes(end), end.posted.len(), "seed {seed}");
            assert_eq!(peer.effects, effects_of(end, end.posted.len()), "seed {seed}");
        }
    }
}

#[test]
fn what_completed_before_a_disconnect_arrives_and_all_else_comes_back() {
    for seed in 0..SEEDS {
        let [left, peer] = World::run(seed, |world| world.ends[0].close(None, &mut world.random));
        assert!(peer.effects.starts_with(&effects_of(&left, successes(&left))), "seed {seed}");
        assert!(effects_of(&left, left.posted.len()).starts_with(&peer.effects), "seed {seed}");
        assert!(peer.seen.closing && peer.shutdown.fault().is_none(), "seed {seed}");
        successes(&peer);
        assert!([left, peer].iter().all(|end| end.receives.0 == end.receives.1), "seed {seed}");
    }
}

#[test]
fn a_silent_stream_loses_nothing_or_ends_the_connection_at_both_ends() {
    let mut stalls = 0;
    for seed in 0..SEEDS {
        let ends =
            World::run(seed, |world| _ = world.silent.insert((0, world.random.usize(..=LANES))));
        let expected = effects_of(&ends[0], ends[0].posted.len());
        assert!(expected.starts_with(&ends[1].effects), "seed {seed}");
        if ends[1].effects != expected {
            stalls += 1;
            assert!(
                matches!(
                    ends[1].shutdown.fault(),
                    Some(Fault { error: ConnectionError::Stalled(_), .. })
                ),
                "seed {seed}"
            );
            assert!(
                ends.iter().all(|end| end.core.state() == QueuePairState::Error),
                "seed {seed}"
            );
        }
        ends.iter().for_each(|end| _ = successes(end));
    }
    assert!(stalls > SEEDS / 2);
}
