//! A connected queue pair's side of the protocol: when a request may start, its tickets, and the
//! lanes that carry it.

use std::collections::VecDeque;
use std::sync::Arc;

use pageferry_iwarp::credit::{Credits, Grants, Spend};
use pageferry_iwarp::lane::{Stripes, WINDOW_KEY};
use pageferry_iwarp::qemu::Blocks;
use pageferry_iwarp::{Atomic, Control, Long, Message, Place, Violation};

use super::send_queue::Serial;
use super::work::{Local, Work};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::{Slice, Slices, cut};
use crate::soft::link::{Cargo, Errand, FIRST, Job, Link, Short};
use crate::soft::reactor::Task;
use crate::{Error, Operation, RemoteAddr, RequestFlags, Result, Status};

/// Shorter Writes stay on the first stream, where they need no fence between them.
const MIN_FOR_LANES: usize = 4096;
/// Read responses are addressed to this made-up region, so that a sink needs no remote access.
const SINK: Place = Place { key: 0x100, addr: 0 };

/// What the peer claims to be answering.
#[derive(Clone, Copy)]
pub(in crate::soft) enum Answer {
    Read { to: Place, len: usize, last: bool },
    Atomic { id: u32 },
}

impl Answer {
    pub(in crate::soft) fn whole_read(len: usize) -> Self {
        Self::Read { to: SINK, len, last: true }
    }
}

struct Awaited {
    serial: Serial,
    sink: Slices,
    len: usize,
    arrived: usize,
    atomic: Option<u32>,
    /// Whether the peer reads its memory for it, at a time of its choosing.
    reads: bool,
}

pub(super) struct Session {
    link: Arc<Link>,
    stopped: bool,
    tickets: u64,
    /// One past the ticket of the last request on the first stream.
    barrier: u64,
    credits: Credits,
    /// Absent if the peer sends without credits.
    grants: Option<Grants>,
    awaited: VecDeque<Awaited>,
    reads_awaited: usize,
    atomics: u32,
    /// Known only at the source of a migration.
    pub(super) qemu_blocks: Option<Blocks>,
}

impl Session {
    pub(super) fn new(link: Arc<Link>, receives: u32) -> Self {
        let mut session = Self {
            link,
            stopped: false,
            tickets: 0,
            barrier: 0,
            credits: Credits::default(),
            grants: None,
            awaited: VecDeque::new(),
            reads_awaited: 0,
            atomics: 0,
            qemu_blocks: None,
        };
        if !session.link.terms.extended {
            session.credits.add(Credits::UNLIMITED);
        } else if receives == Credits::UNLIMITED {
            session.link.say(Control::Credit(receives));
        } else {
            session.grants.insert(Grants::default()).post(receives);
            session.announce_credits();
        }
        session
    }

    pub(super) fn link_with_work(&self) -> Option<Arc<Link>> {
        self.link.needs_kick().then(|| self.link.clone())
    }

    pub(super) fn has_lanes(&self) -> bool {
        self.link.lanes() > 0
    }

    pub(super) fn wire_bytes(&self) -> u64 {
        self.link.meter.read().wire_bytes
    }

    pub(super) fn is_by_hand(&self) -> bool {
        self.link.terms.confirms_writes
    }

    pub(super) fn reader(&self) -> Arc<Task> {
        self.link.first_task().clone()
    }

    /// Starts nothing more.
    pub(super) fn stop(&mut self) -> Arc<Link> {
        self.stopped = true;
        self.link.clone()
    }

    pub(super) fn fail(&mut self, fault: Fault) {
        self.stop().raise(fault);
    }

    /// Refuses what this peer cannot carry out.
    pub(super) fn check(&self, operation: Operation) -> Result<()> {
        let standard = matches!(
            operation,
            Operation::Send { immediate: None }
                | Operation::Write { immediate: None, .. }
                | Operation::Read { .. }
        );
        if !standard && !self.link.terms.extended {
            Err(Error::Unsupported("immediate data or atomics with a plain iWARP peer"))
        } else if operation.has_response() && self.link.terms.max_reads == 0 {
            Err(Error::Invalid("the connection was made with an initiator depth of 0: no Reads"))
        } else {
            Ok(())
        }
    }

    /// Hands `work` to the link if it may start, and returns how many parts it then waits for.
    pub(super) fn start(&mut self, serial: Serial, work: &Work) -> Option<usize> {
        let local = work.local.as_ref().ok()?;
        if self.stopped {
            return None;
        }
        let started = match self.check(work.operation) {
            Ok(()) if !self.may_start(work) => return None,
            Ok(()) => self.hand_over(serial, work, local),
            Err(error) => Err(Fault::local(error)),
        };
        started.map_err(|fault| self.fail(fault.of_request(Status::LocalProtection))).ok()
    }

    /// Hands the answer to a Read to the lanes, and returns how many parts it then waits for.
    pub(super) fn answer(&mut self, serial: Serial, source: Slice) -> Option<usize> {
        if self.stopped {
            return None;
        }
        let (len, close) = (source.len, Control::Close { solicited: false, immediate: None });
        let started = self.through_window(
            serial,
            Long::Answer,
            Cargo::Registered(&[source], len),
            len,
            close,
        );
        // Borrowed memory is not touched here, so nothing can have failed half-way.
        started.ok()
    }

    fn may_start(&mut self, work: &Work) -> bool {
        let operation = work.operation;
        // The peer reads lazily, so whatever may change its memory waits for earlier Reads.
        let behind_read = self.reads_awaited > 0 && !matches!(operation, Operation::Read { .. });
        let fenced = work.flags.contains(RequestFlags::FENCE) && self.awaits_answer();
        let too_deep = (operation.has_response() || self.is_confirmed(work))
            && self.awaited.len() >= self.link.terms.max_reads.into();
        if behind_read || fenced || too_deep {
            return false;
        }
        let spend = if work.needs_receive() { self.credits.spend() } else { Spend::Granted };
        if spend == Spend::Ask {
            self.announce_credits();
            self.link.say(Control::Want);
        }
        spend == Spend::Granted
    }

    fn hand_over(&mut self, serial: Serial, work: &Work, local: &Local) -> Outcome<usize> {
        let (len, solicited) = (work.len, work.flags.contains(RequestFlags::SOLICITED));
        let short_len = u32::try_from(len).map_err(Fault::local)?;
        let cargo = match local {
            Local::Registered(slices) => Cargo::Registered(slices, len),
            Local::Inline(bytes) => Cargo::Inline(bytes),
            Local::Zeros => Cargo::Zeros(len),
        };
        let (at, operation) = match work.operation {
            Operation::Send { immediate } if self.link.carries_on_lanes(len) => {
                let close = Control::Close { solicited, immediate };
                return self.through_window(serial, Long::Send, cargo, len, close);
            }
            Operation::Send { immediate } => {
                return self.on_first(serial, Errand::Send { solicited, immediate }, cargo);
            }
            Operation::Write { to, immediate } => {
                let parts = self.write(serial, place(to), cargo, len)?;
                let notice =
                    immediate.map(|value| Message::Immediate { value, len: short_len, solicited });
                let parts = parts + notice.map_or(Ok(0), |notice| self.message(serial, notice))?;
                return Ok(parts + if self.is_confirmed(work) { self.confirm(serial)? } else { 0 });
            }
            Operation::Read { from } => {
                let request = Message::Read { sink: SINK, len: short_len, source: place(from) };
                return self.ask(serial, request, local, len);
            }
            Operation::FetchAdd { at, add } => (at, Atomic::FetchAdd(add)),
            Operation::CompareSwap { at, expected, new } => {
                (at, Atomic::CompareSwap { expected, new })
            }
        };
        self.atomics = self.atomics.wrapping_add(1);
        self.ask(serial, Message::Atomic { id: self.atomics, at: place(at), operation }, local, len)
    }

    fn write(&mut self, serial: Serial, to: Place, cargo: Cargo<'_>, len: usize) -> Outcome<usize> {
        let lanes = self.link.lanes();
        if lanes == 0 || len < MIN_FOR_LANES {
            return self.on_first(serial, Errand::Write(to), cargo);
        }
        let stripes = Stripes { addr: to.addr, len };
        let ticket = self.take_tickets(stripes.count() as u64);
        // Nobody polls a guest's memory for the end of a Write, and QEMU does not wait for the copy.
        let is_guest = self.qemu_blocks.is_some();
        let has_tail = !is_guest && to.key != WINDOW_KEY;
        let short = match is_guest {
            _ if stripes.count() > 1 => Short::Send,
            true => Short::Hold,
            false => Short::Gather,
        };
        (0..stripes.count().min(lanes)).try_fold(0, |parts, index| {
            let errand = Errand::Stripes { to, after: self.barrier, first: index, has_tail };
            let job = Job::new(Some((serial, ticket)), errand);
            let lane = FIRST + 1 + stripes.lane(index, lanes);
            Ok(parts + self.link.enqueue(lane, job, cargo, short)?)
        })
    }

    fn through_window(
        &mut self,
        serial: Serial,
        kind: Long,
        cargo: Cargo<'_>,
        len: usize,
        close: Control,
    ) -> Outcome<usize> {
        let open = Control::Open { kind, len: u32::try_from(len).map_err(Fault::local)? };
        let parts = self.message(serial, Message::Control(open))?
            + self.write(serial, Place { key: WINDOW_KEY, addr: 0 }, cargo, len)?;
        Ok(parts + self.message(serial, Message::Control(close))?)
    }

    fn is_confirmed(&self, work: &Work) -> bool {
        self.link.terms.confirms_writes
            && work.flags.contains(RequestFlags::SIGNALLED)
            && matches!(work.operation, Operation::Write { .. })
    }

    /// Follows a Write with an empty Read, whose answer proves that the Write is in place.
    fn confirm(&mut self, serial: Serial) -> Outcome<usize> {
        let barrier = self.barrier;
        let request = Message::Read { sink: SINK, len: 0, source: SINK };
        let parts = self.ask(serial, request, &Local::Registered(Slices::new()), 0)?;
        // It touches no memory, so later Writes need not wait for it.
        self.barrier = barrier;
        Ok(parts)
    }

    fn ask(
        &mut self,
        serial: Serial,
        request: Message,
        local: &Local,
        len: usize,
    ) -> Outcome<usize> {
        let sink =
            if let Local::Registered(slices) = local { slices.clone() } else { Slices::new() };
        let atomic = if let Message::Atomic { id, .. } = request { Some(id) } else { None };
        let reads = atomic.is_none() && len > 0;
        self.reads_awaited += usize::from(reads);
        self.awaited.push_back(Awaited { serial, sink, len, arrived: 0, atomic, reads });
        Ok(1 + self.message(serial, request)?)
    }

    fn message(&mut self, serial: Serial, message: Message) -> Outcome<usize> {
        self.on_first(serial, Errand::Message(message), Cargo::Inline(&[]))
    }

    fn on_first(&mut self, serial: Serial, errand: Errand, cargo: Cargo<'_>) -> Outcome<usize> {
        self.announce_credits();
        let ticket = self.take_tickets(1);
        self.barrier = ticket + 1;
        self.link.enqueue(FIRST, Job::new(Some((serial, ticket)), errand), cargo, Short::Gather)
    }

    fn take_tickets(&mut self, count: u64) -> u64 {
        self.tickets += count;
        self.link.note_tickets(self.tickets);
        self.tickets - count
    }

    pub(super) fn awaits_answer(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(super) fn answer_buffer(&mut self, answer: Answer) -> Outcome<Slices> {
        let oldest = self.awaited.front_mut().ok_or(UNASKED)?;
        let (fits, len) = match answer {
            Answer::Atomic { id } => (oldest.atomic == Some(id), oldest.len),
            Answer::Read { to, len, last } => {
                let left = oldest.len - oldest.arrived;
                let in_place = len == 0 || to == SINK.offset(oldest.arrived);
                (
                    oldest.atomic.is_none()
                        && in_place
                        && if last { len == left } else { len <= left },
                    len,
                )
            }
        };
        if !fits {
            return Err(UNASKED.into());
        }
        oldest.arrived += len;
        Ok(cut(&oldest.sink, oldest.arrived - len..oldest.arrived).collect())
    }

    pub(super) fn answered(&mut self) -> Outcome<Serial> {
        let oldest = self.awaited.pop_front().ok_or(UNASKED)?;
        self.reads_awaited -= usize::from(oldest.reads);
        Ok(oldest.serial)
    }

    pub(super) fn control(&mut self, control: Control) {
        match control {
            Control::Credit(count) => self.credits.add(count),
            Control::Want => self.account(Grants::want),
            _ => {}
        }
    }

    pub(super) fn receive_posted(&mut self) {
        self.account(|grants| grants.post(1));
    }

    /// Takes back `count` receives, unless the peer may be sending to them.
    pub(super) fn withdraw_receives(&mut self, count: usize) -> bool {
        let grants = self.grants.as_mut().zip(u32::try_from(count).ok());
        grants.is_some_and(|(grants, count)| grants.withdraw(count))
    }

    pub(super) fn receive_used(&mut self) {
        self.account(Grants::consume);
    }

    fn account(&mut self, event: impl FnOnce(&mut Grants)) {
        let Some(grants) = &mut self.grants else { return };
        event(grants);
        if grants.are_due() {
            self.announce_credits();
        }
    }

    fn announce_credits(&mut self) {
        if let Some(count) = self.grants.as_mut().and_then(Grants::announce) {
            self.link.say(Control::Credit(count));
        }
    }
}

const UNASKED: Violation = Violation::Malformed("an answer fits no Read or atomic in flight");

fn place(remote: RemoteAddr) -> Place {
    Place { key: remote.key.0, addr: remote.addr.0 }
}
