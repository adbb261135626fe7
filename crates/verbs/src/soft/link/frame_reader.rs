//! Acts on the frames of the first stream, strictly in order.

use pageferry_iwarp::lane::TAIL;
use pageferry_iwarp::{
    Atomic, Content, Control, Destination, Frame, Inbound, Long, Message, Place, Segment,
    Termination, Violation,
};

use super::input::{Input, Next};
use super::outbox::{Cargo, Errand};
use super::{FIRST, Flow, Link, Tails};
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::{Slices, cut, publish};
use crate::soft::queues::{Answer, Delivery};
use crate::soft::stream::Stream;
use crate::{Access, Completed, ConnectionError, Status};

/// Payload from this length on goes straight from the socket to its place.
const DIRECT: usize = 8 << 10;
/// Bytes read ahead among short frames, to take many in one system call.
const AHEAD_OF_SHORT: usize = 32 << 10;
/// And behind a long one: enough for the short frame that ends a 64 KiB message.
const AHEAD_OF_LONG: usize = 1 << 10;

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
        Self { inbound, state: State::Between, ahead: AHEAD_OF_LONG, was_long: false }
    }

    pub(super) fn step(
        &mut self,
        link: &Link,
        stream: &Stream,
        input: &mut Input,
    ) -> Outcome<Flow> {
        if matches!(self.state, State::Between) {
            match input.parse(stream, self.ahead, |bytes| self.inbound.parse(bytes))? {
                Next::Item(frame) => self.state = State::Parsed(frame),
                Next::Blocked => return Ok(Flow::Blocked),
                Next::End => return Ok(Flow::Done),
            }
        }
        if let State::Parsed(frame) = self.state {
            match self.begin(link, frame)? {
                Some(_) if matches!(frame.content, Content::Message(Message::Terminate(_))) => {
                    return Ok(Flow::Done);
                }
                Some(state) => self.state = state,
                None => {
                    stream.acknowledge();
                    return Ok(Flow::Blocked);
                }
            }
        }
        if let State::Placing(placing) = &mut self.state {
            if !placing.place(link, stream, input, self.ahead)? {
                return Ok(Flow::Blocked);
            }
            placing.conclude(link)?;
            self.state = State::Between;
        }
        Ok(Flow::Again)
    }

    /// The state that follows a frame's header, or `None` if the frame has to wait.
    fn begin(&mut self, link: &Link, Frame { content, ticket }: Frame) -> Outcome<Option<State>> {
        if ticket.is_some_and(|ticket| !link.reach(FIRST, ticket)) {
            return Ok(None);
        }
        link.expect_reply();
        let (segment, trailer) = match content {
            Content::Segment(segment, trailer) => (segment, trailer),
            Content::Message(message) => {
                if !act(link, message)? {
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
            Destination::Response(to) => {
                Some(link.queues.answer_buffer(Answer::Read { to, len, last })?)
            }
            Destination::Receive { offset, .. } => receive_buffer(link, offset, len)?,
        };
        let is_long = len >= DIRECT;
        self.ahead = if is_long || self.was_long { AHEAD_OF_LONG } else { AHEAD_OF_SHORT };
        self.was_long = is_long;
        Ok(target
            .map(|target| State::Placing(Placing { segment, trailer, ticket, target, placed: 0 })))
    }
}

impl Placing {
    /// Returns whether the whole frame has been used.
    fn place(
        &mut self,
        link: &Link,
        stream: &Stream,
        input: &mut Input,
        ahead: usize,
    ) -> Outcome<bool> {
        let Segment { len, last, .. } = self.segment;
        // The kernel's copy may store in any order, so a message's last bytes are stored by us.
        let body = if len < DIRECT {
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
                    .extend(memory.targets(slice.offset, slice.len).ok_or_else(super::read_only)?);
            }
            let Some(placed) = input.place(stream, targets, ahead)? else { return Ok(false) };
            self.placed += placed;
            link.signs.worked();
        }
        let rest = len - body;
        if !input.gather(stream, rest + self.trailer, ahead)? {
            return Ok(false);
        }
        publish(cut(&self.target, body..len), &input.buffered()[..rest])?;
        input.consume(rest + self.trailer);
        link.signs.worked();
        Ok(true)
    }

    fn conclude(&self, link: &Link) -> Outcome {
        let Segment { destination, len, last: true } = self.segment else { return Ok(()) };
        match destination {
            Destination::Write(_) => {
                link.assistance.note_one_sided();
                link.queues.written(len);
            }
            Destination::Response(_) => answered(link)?,
            Destination::Receive { offset, solicited, immediate } => {
                deliver(
                    link,
                    Delivery { kind: Completed::Receive, len: offset + len, immediate, solicited },
                )?;
            }
        }
        finish(link, self.ticket)
    }
}

fn finish(link: &Link, ticket: Option<u64>) -> Outcome {
    ticket.map_or(Ok(()), |ticket| link.finish([(ticket, Tails::new())]))
}

/// Returns false if the message has to wait for a receive.
fn act(link: &Link, message: Message) -> Outcome<bool> {
    match message {
        Message::Read { sink, len, source } => serve_read(link, sink, len as usize, source)?,
        Message::Atomic { id, at, operation } => {
            link.assistance.note_one_sided();
            let result = Message::AtomicResult { id, old: apply(link, at, operation)? };
            link.answer(Errand::Message(result), Cargo::Inline(&[]))?;
        }
        Message::AtomicResult { id, old } => {
            publish(
                link.queues.answer_buffer(Answer::Atomic { id })?.into_iter(),
                &old.to_ne_bytes(),
            )?;
            answered(link)?;
        }
        Message::Immediate { value, len, solicited } => {
            if receive_buffer(link, 0, 0)?.is_none() {
                return Ok(false);
            }
            let (kind, len) = (Completed::ReceiveWrite, len as usize);
            deliver(link, Delivery { kind, len, immediate: Some(value), solicited })?;
        }
        Message::Control(Control::Open { kind, len }) => {
            let len = len as usize;
            let buffer = match kind {
                Long::Send => receive_buffer(link, 0, len)?,
                Long::Answer => Some(link.queues.answer_buffer(Answer::whole_read(len))?),
            };
            let Some(buffer) = buffer else { return Ok(false) };
            link.window.open(kind, buffer, len)?;
        }
        Message::Control(Control::Close { solicited, immediate }) => match link.window.close()? {
            (Long::Send, len) => {
                deliver(link, Delivery { kind: Completed::Receive, len, immediate, solicited })?
            }
            (Long::Answer, _) => answered(link)?,
        },
        Message::Terminate(cause) => link.note_last_word(terminated(link, cause)),
        Message::Control(Control::Heartbeat { tickets }) => link.signs.peer_has_issued(tickets),
        Message::Control(Control::Fence { .. } | Control::SendImmediate(_)) => {}
        Message::Control(control @ (Control::Credit(_) | Control::Want)) => {
            link.queues.control(control)?
        }
        Message::Control(Control::Hello { .. } | Control::Welcome { .. }) => {
            return Err(Violation::Opcode.into());
        }
    }
    Ok(true)
}

fn receive_buffer(link: &Link, offset: usize, len: usize) -> Outcome<Option<Slices>> {
    let buffer = link.queues.receive_buffer(offset, len)?;
    link.signs.set_starved(buffer.is_none());
    Ok(buffer)
}

fn deliver(link: &Link, delivery: Delivery) -> Outcome {
    link.window.check_closed(Long::Send)?;
    link.assistance.note_completion();
    link.settle_sends();
    link.queues.deliver(delivery)
}

fn answered(link: &Link) -> Outcome {
    link.window.check_closed(Long::Answer)?;
    link.assistance.note_completion();
    link.queues.answered()
}

fn serve_read(link: &Link, sink: Place, len: usize, source: Place) -> Outcome {
    let resolve = || link.queues.resolve(source, len, Access::REMOTE_READ);
    let slice = (len > 0).then(resolve).transpose().map_err(Violation::Read)?;
    link.assistance.note_one_sided();
    if link.carries_on_lanes(len)
        && slice.clone().is_some_and(|slice| link.queues.answer_on_lanes(slice))
    {
        return Ok(());
    }
    link.answer(Errand::Response(sink), Cargo::Registered(slice.as_slice(), len))
}

fn apply(link: &Link, at: Place, operation: Atomic) -> Outcome<u64> {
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
fn terminated(link: &Link, cause: Termination) -> Fault {
    let status = match link.queues.awaits_answer() {
        true if cause.refuses_read() => Status::RemoteAccess,
        true if cause.refuses_write() && link.terms.confirms_writes => Status::RemoteAccess,
        true if cause.refuses_operation() => Status::RemoteInvalidRequest,
        _ => Status::Flushed,
    };
    Fault::from(ConnectionError::Terminated(cause.to_string())).of_request(status)
}
