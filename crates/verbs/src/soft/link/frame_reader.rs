//! Acts on the frames of the first stream, strictly in order.

use std::sync::atomic::Ordering::Relaxed;

use pageferry_iwarp::lane::TAIL;
use pageferry_iwarp::{
    Atomic, Content, Control, Destination, Frame, Inbound, Message, Place, Segment, Termination,
    Violation,
};

use super::context::{Context, Tails};
use super::input::{Input, Next};
use crate::soft::core::{Answer, Core, Delivery, FIRST_STREAM, Job, Local, Transfer};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::{Slices, cut, publish};
use crate::soft::quirks::PERFTEST_CREDIT_BYTES;
use crate::soft::shared::MAX_READS;
use crate::soft::stream::Flow;
use crate::{Access, Completed, ConnectionError, Status};

/// Payload from this length on goes straight from the socket to its place.
const MIN_DIRECT_BYTES: usize = 8 << 10;
/// Bytes read ahead among short frames, to take many in one system call.
const READ_AHEAD_OF_SHORT_BYTES: usize = 32 << 10;
/// Bytes read ahead behind a long frame: enough for the short frame that ends a 64 KiB message.
const READ_AHEAD_OF_LONG_BYTES: usize = 1 << 10;

pub(super) struct FrameReader {
    inbound: Inbound,
    state: State,
    ahead: usize,
    was_long: bool,
}

enum State {
    Between,
    /// It waits for its turn, or for a receive.
    Parsed(Frame),
    Placing(Placing),
}

struct Placing {
    segment: Segment,
    trailer: usize,
    ticket: Option<u64>,
    target: Slices,
    placed: usize,
}

impl FrameReader {
    pub(super) fn new(inbound: Inbound) -> Self {
        Self { inbound, state: State::Between, ahead: READ_AHEAD_OF_LONG_BYTES, was_long: false }
    }

    pub(super) fn step(
        &mut self,
        link: &Context,
        input: &mut Input,
        await_writers: &dyn Fn(),
    ) -> Outcome<Flow> {
        if matches!(self.state, State::Between) {
            match input.parse(self.ahead, |bytes| self.inbound.parse(bytes))? {
                Next::Item(frame) => self.state = State::Parsed(frame),
                Next::Blocked => return Ok(Flow::Blocked),
                Next::End => return Ok(Flow::Done),
            }
        }
        if let State::Parsed(frame) = self.state {
            match self.begin(link, frame, await_writers)? {
                Some(_) if matches!(frame.content, Content::Message(Message::Terminate(_))) => {
                    return Ok(Flow::Done);
                }
                Some(state) => self.state = state,
                None => {
                    input.stream.acknowledge();
                    return Ok(Flow::Blocked);
                }
            }
        }
        if let State::Placing(placing) = &mut self.state {
            if !placing.place(link, input, self.ahead)? {
                return Ok(Flow::Blocked);
            }
            placing.conclude(link, await_writers)?;
            self.state = State::Between;
        }
        Ok(Flow::Again)
    }

    /// The state that follows a frame's header, or `None` if the frame has to wait.
    fn begin(
        &mut self,
        link: &Context,
        Frame { content, ticket }: Frame,
        await_writers: &dyn Fn(),
    ) -> Outcome<Option<State>> {
        if ticket.is_some_and(|ticket| !link.reach(FIRST_STREAM, ticket)) {
            return Ok(None);
        }
        link.dispatcher.expect_reply();
        let (segment, trailer) = match content {
            Content::Segment(segment, trailer) => (segment, trailer),
            Content::Message(message) => {
                if !act(link, message, await_writers)? {
                    return Ok(None);
                }
                finish(link, ticket)?;
                return Ok(Some(State::Between));
            }
        };
        let Segment { destination, len, last } = segment;
        let target = match destination {
            Destination::Write(_) if len == 0 => Some(Slices::new()),
            Destination::Write(to) => Some(
                [link.queues.resolve(to, len, Access::REMOTE_WRITE).map_err(Violation::Write)?]
                    .into(),
            ),
            Destination::Response(to) => Some(answer_buffer(link, Answer::Read { to, len, last })?),
            Destination::Receive { offset, .. } => receive_buffer(link, offset, len)?,
        };
        let is_long = len >= MIN_DIRECT_BYTES;
        self.ahead = if is_long || self.was_long {
            READ_AHEAD_OF_LONG_BYTES
        } else {
            READ_AHEAD_OF_SHORT_BYTES
        };
        self.was_long = is_long;
        Ok(target
            .map(|target| State::Placing(Placing { segment, trailer, ticket, target, placed: 0 })))
    }
}

impl Placing {
    /// Returns whether the whole frame has been used.
    fn place(&mut self, link: &Context, input: &mut Input, ahead: usize) -> Outcome<bool> {
        let Segment { len, last, .. } = self.segment;
        // The kernel's copy may store in any order, so a message's last bytes are stored by us.
        let body = if len < MIN_DIRECT_BYTES {
            0
        } else if last {
            len - TAIL
        } else {
            len
        };
        while self.placed < body {
            let slices: Slices = cut(&self.target, self.placed..body).collect();
            let leases = slices.iter().map(|slice| slice.lease()).collect::<Outcome<Vec<_>>>()?;
            let mut targets = Vec::with_capacity(2);
            for (slice, memory) in slices.iter().zip(&leases) {
                targets
                    .extend(memory.targets(slice.offset, slice.len).ok_or_else(Fault::read_only)?);
            }
            let Some(placed) = input.place(targets, ahead)? else { return Ok(false) };
            self.placed += placed;
            link.activity.progressed.raise();
        }
        let rest = len - body;
        if !input.gather(rest + self.trailer, ahead)? {
            return Ok(false);
        }
        publish(cut(&self.target, body..len), &input.buffered()[..rest])?;
        input.consume(rest + self.trailer);
        link.activity.progressed.raise();
        Ok(true)
    }

    fn conclude(&self, link: &Context, await_writers: &dyn Fn()) -> Outcome {
        let Segment { destination, len, last: true } = self.segment else { return Ok(()) };
        match destination {
            Destination::Write(_) => {
                link.assistance.note_write();
                if len == PERFTEST_CREDIT_BYTES {
                    link.queues.requests.nudge();
                }
            }
            Destination::Response(_) => answered(link)?,
            Destination::Receive { offset, solicited, immediate } => {
                let delivery = Delivery { immediate, solicited, ..Delivery::send(offset + len) };
                deliver(link, delivery, await_writers);
            }
        }
        finish(link, self.ticket)
    }
}

fn finish(link: &Context, ticket: Option<u64>) -> Outcome {
    ticket.map_or(Ok(()), |ticket| link.finish([(ticket, Tails::new())]))
}

/// Returns false if the message has to wait for a receive.
fn act(link: &Context, message: Message, await_writers: &dyn Fn()) -> Outcome<bool> {
    match message {
        Message::Read { sink, len, source } => serve_read(link, sink, len as usize, source)?,
        Message::Atomic { id, at, operation } => {
            link.assistance.note_one_sided();
            let result = Message::AtomicResult { id, old: apply(link, at, operation)? };
            answer(link, Transfer::Message(result), Slices::new(), 0)?;
        }
        Message::AtomicResult { id, old } => {
            publish(answer_buffer(link, Answer::Atomic { id })?.into_iter(), &old.to_ne_bytes())?;
            answered(link)?;
        }
        Message::Immediate { value, len, solicited } => {
            if receive_buffer(link, 0, 0)?.is_none() {
                return Ok(false);
            }
            let (kind, len) = (Completed::ReceiveWrite, len as usize);
            deliver(link, Delivery { kind, len, immediate: Some(value), solicited }, await_writers);
        }
        Message::Terminate(cause) => {
            let fault = terminated(link, cause);
            link.dispatcher.shutdown.lock().note_last_word(fault);
        }
        Message::Control(Control::Heartbeat { tickets }) => {
            link.activity.peer_tickets.store(tickets, Relaxed)
        }
        Message::Control(Control::Fence { .. } | Control::SendImmediate(_)) => {}
        Message::Control(control @ (Control::Credit(_) | Control::Want)) => {
            link.queues.with_core(|core| core.handle_control(control));
        }
        Message::Control(Control::Hello { .. } | Control::Welcome { .. }) => {
            return Err(Violation::Opcode.into());
        }
    }
    Ok(true)
}

fn receive_buffer(link: &Context, offset: usize, len: usize) -> Outcome<Option<Slices>> {
    let buffer = link.queues.receive_buffer(offset, len, &link.dispatcher)?;
    link.activity.awaits_receive.store(buffer.is_none(), Relaxed);
    Ok(buffer)
}

fn deliver(link: &Context, delivery: Delivery, await_writers: &dyn Fn()) {
    link.assistance.note_completion();
    // This may be the reply to a Send that a writer has sent and not yet reported.
    if link.queues.with_core(|core| core.has_send_under_way()) {
        await_writers();
    }
    link.queues.with_core(|core| core.deliver(delivery));
}

fn answer_buffer(link: &Context, answer: Answer) -> Outcome<Slices> {
    link.queues.with_core(|core| {
        core.answer_buffer(answer).map(|(sink, range)| cut(sink, range).collect())
    })
}

fn answered(link: &Context) -> Outcome {
    link.assistance.note_completion();
    link.queues.with_core(Core::answered)
}

fn serve_read(link: &Context, sink: Place, len: usize, source: Place) -> Outcome {
    let resolve = || link.queues.resolve(source, len, Access::REMOTE_READ);
    let slice = (len > 0).then(resolve).transpose().map_err(Violation::Read)?;
    // An empty Read only confirms the Write before it.
    if len > 0 {
        link.assistance.note_one_sided();
    }
    answer(link, Transfer::Response(sink), slice.into_iter().collect(), len)
}

/// Queues the answer to a Read or an atomic.
fn answer(link: &Context, transfer: Transfer, source: Slices, len: usize) -> Outcome {
    if link.dispatcher.outbox(FIRST_STREAM).lock().answers >= MAX_READS.into() {
        return Err(Violation::TooManyReads.into());
    }
    let job = Job { request: None, transfer, payload: Local::Registered(source), len };
    link.dispatcher.enqueue(FIRST_STREAM, job).map(drop)
}

fn apply(link: &Context, at: Place, operation: Atomic) -> Outcome<u64> {
    if !at.addr.is_multiple_of(8) {
        return Err(Violation::Misaligned.into());
    }
    let word = link.queues.resolve(at, 8, Access::REMOTE_ATOMIC).map_err(Violation::Read)?;
    let memory = word.lease()?;
    let old = match operation {
        Atomic::FetchAdd(add) => memory.fetch_add(word.offset, add),
        Atomic::CompareSwap { expected, new } => memory.compare_swap(word.offset, expected, new),
    };
    old.map_err(Fault::local)
}

/// Only a request that awaits an answer is still incomplete when its refusal comes, and can take
/// the blame.
fn terminated(link: &Context, cause: Termination) -> Fault {
    let status = match link.queues.with_core(Core::awaits_answer) {
        true if cause.refuses_read() => Status::RemoteAccess,
        true if cause.refuses_write() && link.terms.confirms_writes => Status::RemoteAccess,
        true if cause.refuses_operation() => Status::RemoteInvalidRequest,
        _ => Status::Flushed,
    };
    Fault::from(ConnectionError::Terminated(cause.to_string())).of_request(status)
}
