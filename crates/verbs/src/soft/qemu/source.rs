//! Stands in for the destination towards a QEMU that sends its guest, so that it never waits for a
//! round trip and can run ahead of the link.
//!
//! - Questions about each MiB are answered here, from the list of blocks.
//! - READY is given at once if the destination's device lets messages wait until its QEMU asks.
//! - Writes are reported before they are copied out. A page that changes meanwhile is sent again
//!   anyway. The messages of the last round are reported only once the core has completed them, so
//!   all has been copied out before QEMU calls the migration complete.
//! - The end of the stream is not sent until the destination has taken all before it. So a
//!   destination that fails or hangs there cannot start the guest, and the source keeps it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pageferry_iwarp::Place;
use pageferry_iwarp::qemu::{self as dialogue, Answer, Blocks, Kind, MAX_MESSAGE_LEN};
use pageferry_memory::{HostAddr, HostRange, Memory, Pages};

use super::link_rate::LinkReading;
use super::pace::Pace;
use super::sample::Sample;
use crate::soft::core::{Core, Local, Receive, Work};
use crate::soft::counters::{Counter, Counters};
use crate::soft::device::Shared;
use crate::soft::fault::Outcome;
use crate::soft::keys::{Keys, Registration, Slice, Slices};
use crate::soft::qemu_host::QemuHost;
use crate::{
    Access, Completion, DeviceAddr, Operation, RemoteAddr, RemoteKey, RequestFlags, Result, Status,
};

/// How far QEMU may run ahead: about this many seconds of the link. That covers
/// the time in which the pace slows it down at the end of a pass.
const LEAD_SECONDS: f64 = 3.0;
/// What it may be ahead by before the link has been measured.
const MIN_LEAD_BYTES: f64 = 4e6;
/// And the most requests, which bounds the memory that they take.
const MAX_LEAD_REQUESTS: usize = 16 << 10;
/// The message header, which QEMU does not count as sent.
const HEADER_BYTES: usize = 16;

/// When one of QEMU's requests may be reported as complete.
#[derive(Clone, Copy)]
enum Due {
    /// When the lead allows, and the pace for this much guest memory, which QEMU may count as sent.
    Ahead { paced_bytes: u64, is_counted: bool },
    /// As soon as all before it has been.
    Now,
    /// When the pace lets the round end. After the message that `closes` it, QEMU measures its rate.
    RoundEnd { closes: bool },
    /// When the core has completed this many requests.
    Completed(u64),
}

pub(super) struct Source {
    host: Option<&'static dyn QemuHost>,
    counters: Arc<Counters>,
    /// Where all of the destination's messages arrive.
    staging: Registration,
    /// Messages for QEMU, whether the destination's or made here.
    pub inbox: VecDeque<Vec<u8>>,
    pub blocks: Option<(Blocks, Sample)>,
    pub has_lanes: bool,
    pace: Pace,
    /// Whether a round is under way in which the guest runs.
    is_in_round: bool,
    /// Whether sockets take pages by reference. That ends with any message that is not of such a
    /// round, and from then on no message is reported until `lent_bytes` are confirmed.
    pub lends_pages: bool,
    lent_bytes: u64,
    unreported: VecDeque<(Completion, Due)>,
    /// For each request in the core, about what it will take on the wire; and their sum.
    lead: (VecDeque<usize>, usize),
    is_holding: bool,
    completed_requests: u64,
    /// Guest memory that has been posted, and how much of it the destination has confirmed.
    posted_bytes: u64,
    confirmed_bytes: u64,
    /// For each message whose real READY has yet to come: `posted_bytes` then, and whether QEMU waits for it.
    unconfirmed: VecDeque<(u64, bool)>,
    /// The last of those messages, while it waits for the READY of all before it.
    stream_end: Option<Work<Slices>>,
    /// Whether QEMU's latest message was the end of its stream.
    pub has_finished: bool,
    reported_progress_at: Instant,
}

impl Source {
    pub(super) fn new(device: &Shared, keys: &Arc<Keys>, counters: &Arc<Counters>) -> Result<Self> {
        let memory = Arc::new(Memory::allocate(MAX_MESSAGE_LEN, Pages::Plain)?);
        let staging =
            keys.register(memory, DeviceAddr(0), Access::LOCAL_WRITE, device.regions.take()?)?;
        Ok(Self {
            host: device.config.qemu_host,
            counters: counters.clone(),
            staging,
            inbox: VecDeque::new(),
            blocks: None,
            has_lanes: false,
            pace: Pace::new(Instant::now()),
            is_in_round: false,
            lends_pages: false,
            lent_bytes: 0,
            unreported: VecDeque::new(),
            lead: Default::default(),
            is_holding: false,
            completed_requests: 0,
            posted_bytes: 0,
            confirmed_bytes: 0,
            unconfirmed: VecDeque::new(),
            stream_end: None,
            has_finished: false,
            reported_progress_at: Instant::now(),
        })
    }

    /// QEMU sends its first message, so its migration thread has just begun.
    pub(super) fn begin(&mut self, core: &mut Core<Slices>, now: Instant) {
        self.pace = Pace::new(now);
        core.carry_migration();
        self.listen(core);
    }

    fn listen(&self, core: &mut Core<Slices>) {
        let buffer = Ok([self.staging.whole()].into());
        core.post_receive(Receive { id: 0, len: MAX_MESSAGE_LEN, buffer });
    }

    /// Takes one of QEMU's requests. `message` is its content, if it is a Send.
    pub(super) fn post(
        &mut self,
        core: &mut Core<Slices>,
        work: Work<Slices>,
        message: Option<Vec<u8>>,
    ) {
        let completion = core.completion(work.id, work.operation.completed(), work.len);
        let due = match (message, work.operation, &work.local) {
            (Some(message), ..) => self.send(core, message),
            (_, Operation::Write { to, .. }, Ok(Local::Registered(slices))) => {
                let source = slices.first().and_then(Slice::host_addr);
                self.pace.counted_bytes += work.len as u64;
                self.write(core, to.addr.0, work, source)
            }
            _ => {
                self.forward(core, work, 0);
                Due::Completed(self.forwarded())
            }
        };
        self.unreported.push_back((completion, due));
    }

    /// Posts guest memory that starts at `source`, or zeros.
    fn write(
        &mut self,
        core: &mut Core<Slices>,
        addr: u64,
        work: Work<Slices>,
        source: Option<HostAddr>,
    ) -> Due {
        let (len, mut wire_bytes) = (work.len, if source.is_some() { work.len } else { 0 });
        if let Some((_, sample)) = self.blocks.as_mut().filter(|_| self.is_in_round) {
            let host = self.host;
            let open = source.map(|source| {
                move |offset, block_len| {
                    host?.guest_memory(HostRange::new(
                        HostAddr(source.0.checked_sub(offset)?),
                        block_len,
                    )?)
                }
            });
            wire_bytes = sample.note(addr, len, open, self.pace.link.latest.compresses);
        }
        self.posted_bytes += len as u64;
        self.forward(core, work, wire_bytes);
        Due::Ahead {
            paced_bytes: if self.is_in_round { len as u64 } else { 0 },
            is_counted: source.is_some(),
        }
    }

    fn send(&mut self, core: &mut Core<Slices>, message: Vec<u8>) -> Due {
        let answer = self.blocks.as_ref().and_then(|(blocks, _)| blocks.answer(&message));
        if let Some(Answer { zeros, replies }) =
            answer.filter(|answer| answer.zeros.is_none() || self.has_lanes)
        {
            self.counters.count(Counter::QuestionsAnswered);
            self.inbox.extend(replies);
            let Some((Place { key, addr }, len)) = zeros else {
                return Due::Ahead { paced_bytes: 0, is_counted: false };
            };
            let to = RemoteAddr { key: RemoteKey(key), addr: DeviceAddr(addr) };
            let work = own(Operation::Write { to, immediate: None }, Local::Zeros, len);
            return self.write(core, addr, work, None);
        }

        let kind = Kind::of(&message);
        let is_stream = matches!(
            kind,
            Kind::RoundOpens | Kind::RoundCloses | Kind::Footer | Kind::Stream | Kind::StreamEnds
        );
        if is_stream {
            self.pace.counted_bytes += (message.len() - HEADER_BYTES) as u64;
        }
        // The destination's QEMU acts on any other message in a way that later Writes must wait for.
        let is_pipelined =
            (is_stream || kind == Kind::RoundFinished) && self.has_lanes && core.sends_at_will();
        if is_pipelined {
            self.counters.count(Counter::MessagesPipelined);
            self.inbox.push_back(dialogue::ready());
        }
        let (send, len) = (Operation::Send { immediate: None }, message.len());
        let (work, requests) =
            (own(send, Local::Inline(message.into()), len), self.forwarded() + 1);
        if kind == Kind::StreamEnds && !self.unconfirmed.is_empty() {
            self.stream_end = Some(work);
        } else {
            self.forward(core, work, 0);
        }
        self.unconfirmed.push_back((self.posted_bytes, !is_pipelined));
        self.has_finished = kind == Kind::StreamEnds;

        let due = match (kind, self.is_in_round) {
            (Kind::RoundOpens, _) if self.blocks.is_some() => {
                Due::Ahead { paced_bytes: 0, is_counted: false }
            }
            (Kind::RoundFinished, true) => Due::RoundEnd { closes: false },
            (Kind::RoundCloses, true) => Due::RoundEnd { closes: true },
            (Kind::Footer, _) => return Due::Now,
            (Kind::Other, _) => return Due::Completed(requests),
            _ => Due::Completed(requests),
        };
        self.is_in_round = matches!(due, Due::Ahead { .. } | Due::RoundEnd { closes: false });
        // The pause may have to wait a round trip for lent pages, so they are lent only nearby.
        if self.lends_pages {
            self.lent_bytes = self.posted_bytes;
        }
        self.lends_pages = !matches!(due, Due::Completed(_)) && self.pace.link.latest.is_nearby;
        if !matches!(due, Due::Completed(_)) {
            self.pace.set_gauges(self.host.and_then(QemuHost::gauges));
        }
        if kind == Kind::RoundOpens {
            self.pace.begin_round(Instant::now());
        }
        due
    }

    fn forward(&mut self, core: &mut Core<Slices>, work: Work<Slices>, wire_bytes: usize) {
        core.post(work);
        self.lead.0.push_back(wire_bytes);
        self.lead.1 += wire_bytes;
    }

    /// How many requests the core has been given.
    fn forwarded(&self) -> u64 {
        self.completed_requests + self.lead.0.len() as u64
    }

    /// The core has completed its oldest request.
    pub(super) fn note_completed(&mut self) {
        self.lead.1 -= self.lead.0.pop_front().unwrap_or(0);
        self.completed_requests += 1;
    }

    /// A message of `len` bytes has arrived from the destination.
    pub(super) fn receive(&mut self, core: &mut Core<Slices>, len: usize) -> Outcome {
        let mut message = Vec::new();
        self.staging.whole().part(0..len).append_to(&mut message)?;
        self.listen(core);
        match Kind::of(&message) {
            Kind::Ready => {
                let (confirmed_bytes, is_awaited) =
                    self.unconfirmed.pop_front().unwrap_or((self.confirmed_bytes, false));
                self.confirmed_bytes = confirmed_bytes;
                if let Some(work) = self.stream_end.take_if(|_| self.unconfirmed.len() == 1) {
                    self.forward(core, work, 0);
                }
                if !is_awaited {
                    return Ok(());
                }
            }
            Kind::Blocks if self.blocks.is_none() => {
                self.blocks = Blocks::parse(&message).map(|blocks| {
                    let sizes = blocks.ranges().map(|range| range.end - range.start);
                    self.pace.set_guest_size(sizes.fold(0, u64::saturating_add));
                    let sample = Sample::new(blocks.ranges());
                    (blocks, sample)
                });
            }
            _ => {}
        }
        // QEMU expects a reply and a READY at most, so a peer that sends more is not buffered for.
        if self.inbox.len() < 3 {
            self.inbox.push_back(message);
        }
        Ok(())
    }

    /// The next of QEMU's requests that may be reported as complete.
    pub(super) fn report(&mut self, now: impl FnOnce() -> Instant) -> Option<Completion> {
        let &(_, due) = self.unreported.front()?;
        let mut scan = |wanted| self.blocks.as_mut()?.1.scan(wanted);
        let (is_due, counter) = match due {
            Due::Completed(requests) => (
                self.completed_requests >= requests && self.confirmed_bytes >= self.lent_bytes,
                None,
            ),
            Due::Now => (true, None),
            Due::Ahead { paced_bytes, is_counted } => {
                let lead_bytes =
                    (self.pace.link.measured_rate() * LEAD_SECONDS).max(MIN_LEAD_BYTES);
                if self.lead.1 as f64 > lead_bytes || self.lead.0.len() > MAX_LEAD_REQUESTS {
                    return None;
                }
                (
                    paced_bytes == 0 || self.pace.admit(now(), paced_bytes, is_counted, &mut scan),
                    Some(Counter::WritesPaced),
                )
            }
            Due::RoundEnd { closes } => {
                let now = now();
                let may_end = self.pace.may_end_round(
                    now,
                    self.posted_bytes - self.confirmed_bytes,
                    &mut scan,
                );
                if may_end && closes {
                    self.pace.end_round(now);
                }
                (may_end, Some(Counter::RoundsHeld))
            }
        };
        let was_holding = std::mem::replace(&mut self.is_holding, !is_due);
        if let Some(counter) = counter.filter(|_| !is_due && !was_holding) {
            self.counters.count(counter);
        }
        is_due.then(|| self.unreported.pop_front())?.map(|(completion, _)| completion)
    }

    /// The connection has ended. Gives QEMU's next request that has not been reported.
    pub(super) fn flush(&mut self) -> Option<Completion> {
        let (completion, due) = self.unreported.pop_front()?;
        self.has_finished = false;
        let has_completed =
            matches!(due, Due::Completed(requests) if self.completed_requests >= requests);
        Some(Completion {
            status: if has_completed { Status::Success } else { Status::Flushed },
            ..completion
        })
    }

    pub(super) fn note_link(&mut self, now: Instant, reading: LinkReading) {
        self.pace.link.update(now, reading);
        if let Some(host) =
            self.host.filter(|_| now >= self.reported_progress_at + Duration::from_millis(100))
        {
            self.reported_progress_at = now;
            host.progressed();
        }
    }
}

/// A request that the device makes itself.
fn own(operation: Operation, local: Local<Slices>, len: usize) -> Work<Slices> {
    Work { id: 0, operation, flags: RequestFlags::SIGNALLED, len, local: Ok(local) }
}
