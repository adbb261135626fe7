//! A connected queue pair's side of the protocol: when a request may start, its tickets, and the
//! streams that carry it.

use std::collections::VecDeque;
use std::ops::Range;

use pageferry_iwarp::credit::{Credits, Grants, Spend};
use pageferry_iwarp::lane::{STRIPE, Stripes};
use pageferry_iwarp::{Atomic, Control, Message, Place, Violation};

use super::work::{Event, FIRST_STREAM, Job, Local, Serial, Transfer, Work};
use crate::soft::fault::{Fault, Outcome};
use crate::{Error, Operation, RemoteAddr, RequestFlags, Result};

/// Shorter Writes stay on the first stream, where they need no fence between them.
const MIN_LANE_WRITE_BYTES: usize = 4096;
/// Read responses are addressed to this made-up region, so that a sink needs no remote access.
const SINK: Place = Place { key: 0x100, addr: 0 };
const UNASKED: Violation = Violation::Malformed("an answer fits no Read or atomic in flight");

/// What the two ends have agreed.
#[derive(Clone, Copy, Default)]
pub(in crate::soft) struct Terms {
    /// The version of pageferry's extensions, or 0 with a plain iWARP peer.
    pub version: u8,
    pub lanes: usize,
    /// Reads and atomics that this end may have in flight.
    pub max_reads: u8,
    /// A signalled Write completes only once it is in place, as on InfiniBand.
    pub confirms_writes: bool,
}

/// What the peer claims to be answering.
#[derive(Clone, Copy)]
pub(in crate::soft) enum Answer {
    Read { to: Place, len: usize, last: bool },
    Atomic { id: u32 },
}

/// A Read or an atomic in flight.
struct Awaited<B> {
    serial: Serial,
    sink: B,
    len: usize,
    arrived: usize,
    atomic_id: Option<u32>,
}

impl<B> Awaited<B> {
    /// Whether the peer reads its memory for it, at a time of its choosing.
    fn reads_memory(&self) -> bool {
        self.atomic_id.is_none() && self.len > 0
    }
}

#[derive(Default)]
pub(super) struct Session<B> {
    terms: Terms,
    /// The next ticket to give out.
    pub(super) tickets: u64,
    /// One past the ticket of the last request on the first stream.
    barrier: u64,
    pub(super) credits: Credits,
    /// Absent if the peer sends without credits.
    grants: Option<Grants>,
    awaited: VecDeque<Awaited<B>>,
    reads_awaited: usize,
    last_atomic_id: u32,
    /// All Writes go to a guest's memory.
    pub(super) is_migration: bool,
}

type Events<B> = VecDeque<Event<B>>;

impl<B: Clone + Default> Session<B> {
    /// `receives` are granted to the peer at once; [`Credits::UNLIMITED`] lets it send at will.
    pub(super) fn new(terms: Terms, receives: u32, events: &mut Events<B>) -> Self {
        let mut session = Self { terms, ..Self::default() };
        if terms.version == 0 {
            session.credits.add(Credits::UNLIMITED);
        } else if receives == Credits::UNLIMITED {
            events.push_back(Event::Control(Control::Credit(receives)));
        } else {
            session.grants.insert(Grants::default()).post(receives);
            session.announce_credits(events);
        }
        session
    }

    /// Refuses what this peer cannot carry out.
    pub(super) fn check(&self, operation: Operation) -> Result<()> {
        let standard = matches!(
            operation,
            Operation::Send { immediate: None }
                | Operation::Write { immediate: None, .. }
                | Operation::Read { .. }
        );
        if !standard && self.terms.version == 0 {
            Err(Error::Unsupported("immediate data or atomics with a plain iWARP peer"))
        } else if operation.has_response() && self.terms.max_reads == 0 {
            Err(Error::Invalid("the connection was made with an initiator depth of 0: no Reads"))
        } else {
            Ok(())
        }
    }

    /// If it says yes, it has spent the credit that `work` needs.
    pub(super) fn may_start(&mut self, work: &Work<B>, events: &mut Events<B>) -> bool {
        let operation = work.operation;
        // The peer reads lazily, so whatever may change its memory waits for earlier Reads.
        let behind_read = self.reads_awaited > 0 && !matches!(operation, Operation::Read { .. });
        let fenced = work.flags.contains(RequestFlags::FENCE) && self.awaits_answer();
        let too_deep = (operation.has_response() || self.is_confirmed(work))
            && self.awaited.len() >= self.terms.max_reads.into();
        if behind_read || fenced || too_deep {
            return false;
        }
        let spend = if work.needs_receive() { self.credits.spend() } else { Spend::Granted };
        if spend == Spend::Ask {
            self.announce_credits(events);
            events.push_back(Event::Control(Control::Want));
        }
        spend == Spend::Granted
    }

    /// Turns `work` into jobs. Returns how many copies and answers it then waits for.
    pub(super) fn start(
        &mut self,
        serial: Serial,
        work: Work<B>,
        events: &mut Events<B>,
    ) -> Outcome<usize> {
        let (len, solicited) = (work.len, work.flags.contains(RequestFlags::SOLICITED));
        let (wire_len, is_confirmed) =
            (u32::try_from(len).map_err(Fault::local)?, self.is_confirmed(&work));
        let local = work.local.map_err(Fault::local)?;
        let (at, operation) = match work.operation {
            Operation::Send { immediate } => {
                let send = Transfer::Send { solicited, immediate };
                return Ok(self.on_first_stream(serial, send, local, len, events));
            }
            Operation::Write { to, immediate } => {
                // Immediate data goes on the first stream. A lone lane beside it would only add a
                // system call and two wake-ups.
                let mut parts = if immediate.is_some() && len <= STRIPE && !self.is_migration {
                    self.on_first_stream(serial, Transfer::Write(place(to)), local, len, events)
                } else {
                    self.write(serial, place(to), local, len, events)
                };
                if let Some(value) = immediate {
                    let notice = Message::Immediate { value, len: wire_len, solicited };
                    parts += self.message(serial, notice, events);
                }
                return Ok(parts + if is_confirmed { self.confirm(serial, events) } else { 0 });
            }
            Operation::Read { from } => {
                let request = Message::Read { sink: SINK, len: wire_len, source: place(from) };
                return Ok(self.ask(serial, request, local, len, events));
            }
            Operation::FetchAdd { at, add } => (at, Atomic::FetchAdd(add)),
            Operation::CompareSwap { at, expected, new } => {
                (at, Atomic::CompareSwap { expected, new })
            }
        };
        // An atomic changes the peer's memory behind the lanes' backs, which differences cannot bear.
        self.is_migration = false;
        self.last_atomic_id = self.last_atomic_id.wrapping_add(1);
        let request = Message::Atomic { id: self.last_atomic_id, at: place(at), operation };
        Ok(self.ask(serial, request, local, len, events))
    }

    fn write(
        &mut self,
        serial: Serial,
        to: Place,
        payload: Local<B>,
        len: usize,
        events: &mut Events<B>,
    ) -> usize {
        let (lanes, is_migration) = (self.terms.lanes, self.is_migration);
        // Differences rely on an address's lane seeing every Write to it, however short.
        if lanes == 0 || len < if is_migration { 1 } else { MIN_LANE_WRITE_BYTES } {
            return self.on_first_stream(serial, Transfer::Write(to), payload, len, events);
        }
        let stripes = Stripes { addr: to.addr, len };
        let request = Some((serial, self.tickets));
        self.tickets += stripes.count() as u64;
        let jobs = stripes.count().min(lanes);
        for (first, payload) in std::iter::repeat_n(payload, jobs).enumerate() {
            let transfer = Transfer::Stripes { to, after: self.barrier, first, is_migration };
            let stream = FIRST_STREAM + 1 + stripes.lane(first, lanes);
            events.push_back(Event::Transmit {
                stream,
                job: Job { request, transfer, payload, len },
            });
        }
        jobs
    }

    fn is_confirmed(&self, work: &Work<B>) -> bool {
        self.terms.confirms_writes
            && work.flags.contains(RequestFlags::SIGNALLED)
            && matches!(work.operation, Operation::Write { .. })
    }

    /// Follows a Write with an empty Read, whose answer proves that the Write is in place.
    fn confirm(&mut self, serial: Serial, events: &mut Events<B>) -> usize {
        let barrier = self.barrier;
        let request = Message::Read { sink: SINK, len: 0, source: SINK };
        let parts = self.ask(serial, request, Local::Zeros, 0, events);
        // It touches no memory, so later Writes need not wait for it.
        self.barrier = barrier;
        parts
    }

    fn ask(
        &mut self,
        serial: Serial,
        request: Message,
        sink: Local<B>,
        len: usize,
        events: &mut Events<B>,
    ) -> usize {
        let sink = if let Local::Registered(buffer) = sink { buffer } else { B::default() };
        let atomic_id = if let Message::Atomic { id, .. } = request { Some(id) } else { None };
        let awaited = Awaited { serial, sink, len, arrived: 0, atomic_id };
        self.reads_awaited += usize::from(awaited.reads_memory());
        self.awaited.push_back(awaited);
        1 + self.message(serial, request, events)
    }

    fn message(&mut self, serial: Serial, message: Message, events: &mut Events<B>) -> usize {
        self.on_first_stream(serial, Transfer::Message(message), Local::Zeros, 0, events)
    }

    fn on_first_stream(
        &mut self,
        serial: Serial,
        transfer: Transfer,
        payload: Local<B>,
        len: usize,
        events: &mut Events<B>,
    ) -> usize {
        self.announce_credits(events);
        let job = Job { request: Some((serial, self.tickets)), transfer, payload, len };
        events.push_back(Event::Transmit { stream: FIRST_STREAM, job });
        self.tickets += 1;
        // A migration's Writes depend on no message but through its reply, so lanes need not meet here.
        if !self.is_migration {
            self.barrier = self.tickets;
        }
        1
    }

    pub(super) fn awaits_answer(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(super) fn answer_buffer(&mut self, answer: Answer) -> Outcome<(&B, Range<usize>)> {
        let oldest = self.awaited.front_mut().ok_or(UNASKED)?;
        let (fits, len) = match answer {
            Answer::Atomic { id } => (oldest.atomic_id == Some(id), oldest.len),
            Answer::Read { to, len, last } => {
                let left = oldest.len - oldest.arrived;
                let in_place = len == 0 || to == SINK.offset(oldest.arrived);
                let in_bounds = if last { len == left } else { len <= left };
                (oldest.atomic_id.is_none() && in_place && in_bounds, len)
            }
        };
        if !fits {
            return Err(UNASKED.into());
        }
        oldest.arrived += len;
        Ok((&oldest.sink, oldest.arrived - len..oldest.arrived))
    }

    pub(super) fn answered(&mut self) -> Outcome<Serial> {
        let oldest = self.awaited.pop_front().ok_or(UNASKED)?;
        self.reads_awaited -= usize::from(oldest.reads_memory());
        Ok(oldest.serial)
    }

    /// Updates the account of the peer's credits, and announces them if they are due.
    pub(super) fn account(&mut self, change: impl FnOnce(&mut Grants), events: &mut Events<B>) {
        let Some(grants) = &mut self.grants else { return };
        change(grants);
        if grants.are_due() {
            self.announce_credits(events);
        }
    }

    fn announce_credits(&mut self, events: &mut Events<B>) {
        if let Some(count) = self.grants.as_mut().and_then(Grants::announce) {
            events.push_back(Event::Control(Control::Credit(count)));
        }
    }
}

fn place(remote: RemoteAddr) -> Place {
    Place { key: remote.key.0, addr: remote.addr.0 }
}
