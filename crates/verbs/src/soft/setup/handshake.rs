//! The input and output of a handshake: small, exact, and under one deadline.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use pageferry_iwarp::{Content, Control, Frame, Inbound, Message, Outbound, Parsed, Violation};
use socket2::Socket;

use crate::ConnectionError;
use crate::soft::device::Shared;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::quirks::{PERFTEST_LONGEST_WAIT_FOR_TURN, Turn};
use crate::soft::reactor::Task;
use crate::soft::stream::Stream;

pub(super) struct Handshake {
    pub(super) task: Arc<Task>,
    pub(super) device: Arc<Shared>,
    deadline: Instant,
    /// If the program cannot wait for the deadline: how long the peer may take over each step.
    pub(super) step_timeout: Option<Duration>,
}

impl Handshake {
    pub(super) fn new(task: &Arc<Task>, device: &Arc<Shared>) -> Self {
        Self {
            task: task.clone(),
            device: device.clone(),
            deadline: Instant::now() + device.config.patience(),
            step_timeout: None,
        }
    }

    /// Repeats `attempt` at each event of the task, until it yields something.
    pub(super) async fn until<T>(
        &self,
        mut attempt: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let step = self
            .step_timeout
            .map(|timeout| (Instant::now() + timeout, ConnectionError::Unanswered(timeout)));
        let whole = (self.deadline, ConnectionError::Stalled(self.device.config.patience()));
        let (end, late) = step.filter(|(end, _)| *end < self.deadline).unwrap_or(whole);
        poll_fn(|_| match attempt().transpose() {
            Some(outcome) => Poll::Ready(outcome),
            None if self.task.is_cancelled() => Poll::Ready(Err(ConnectionError::Abandoned.into())),
            None if Instant::now() >= end => Poll::Ready(Err(late.clone().into())),
            None => {
                self.task.wake_at(end);
                Poll::Pending
            }
        })
        .await
    }

    /// Like [`until`](Self::until), but gives up without an error after `limit`.
    pub(super) async fn within<T>(
        &self,
        limit: Duration,
        mut attempt: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let end = self.deadline.min(Instant::now() + limit);
        self.until(|| {
            self.task.wake_at(end);
            Ok(attempt()?.map(Some).or((Instant::now() >= end).then_some(None)))
        })
        .await
    }

    pub(super) async fn sleep(&self, time: Duration) -> Outcome {
        self.within(time, || Ok(None::<()>)).await.map(drop)
    }

    pub(super) async fn wait_for(&self, turn: &Turn) -> Outcome {
        self.within(PERFTEST_LONGEST_WAIT_FOR_TURN, || Ok(turn.has_come().then_some(())))
            .await
            .map(drop)
    }

    /// Waits until `stream` has input, but no longer than `limit`.
    pub(super) async fn pause(&self, stream: &Stream, limit: Duration) -> Outcome {
        self.within(limit, || stream.peek()).await.map(drop)
    }

    pub(super) fn adopt(&self, socket: Socket) -> Outcome<Stream> {
        let stream = Stream::new(socket)?;
        self.watch(&stream)?;
        Ok(stream)
    }

    pub(super) fn watch(&self, stream: &Stream) -> Outcome {
        self.task.watch(stream).map_err(Fault::socket)
    }

    /// Frees `stream` for another task.
    pub(super) fn release(&self, stream: Stream) -> Outcome<Stream> {
        self.task.unwatch(&stream).map_err(Fault::socket)?;
        Ok(stream)
    }

    pub(super) async fn send(&self, stream: &Stream, mut bytes: &[u8]) -> Outcome {
        while !bytes.is_empty() {
            bytes = &bytes[self.until(|| stream.send(&[bytes.into()])).await?..];
        }
        self.until(|| stream.flush()).await
    }

    /// Reads no more than `parser` asks for, so that what follows stays in the socket.
    pub(super) async fn receive<T>(
        &self,
        stream: &Stream,
        mut parser: impl FnMut(&[u8]) -> Result<Parsed<T>, Violation>,
    ) -> Outcome<T> {
        let mut bytes = Vec::new();
        loop {
            let (had, need) = match parser(&bytes)? {
                Parsed::Done(item, _) => return Ok(item),
                Parsed::Need(need) => (bytes.len(), need),
            };
            bytes.resize(need, 0);
            match self.until(|| stream.receive(&mut [(&mut bytes[had..]).into()])).await? {
                0 => return Err(ConnectionError::Abandoned.into()),
                got => bytes.truncate(had + got),
            }
        }
    }

    pub(super) async fn say(
        &self,
        stream: &Stream,
        outbound: &mut Outbound,
        control: Control,
    ) -> Outcome {
        let mut frame = Vec::new();
        outbound.message(&mut frame, &Message::Control(control));
        self.send(stream, &frame).await
    }

    pub(super) async fn hear(&self, stream: &Stream, inbound: &mut Inbound) -> Outcome<Control> {
        match self.receive(stream, |bytes| inbound.parse(bytes)).await? {
            Frame { content: Content::Message(Message::Control(control)), .. } => Ok(control),
            _ => Err(Violation::Opcode.into()),
        }
    }
}

/// Runs `futures` side by side, until all have succeeded or one has failed.
pub(super) async fn all<T>(
    futures: impl Iterator<Item = impl Future<Output = Outcome<T>>>,
) -> Outcome<Vec<T>> {
    let mut running: Vec<_> = futures.map(|future| (Box::pin(future), None)).collect();
    poll_fn(|context| {
        for (future, result) in running.iter_mut().filter(|(_, result)| result.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(context)? {
                *result = Some(value);
            }
        }
        if running.iter().any(|(_, result)| result.is_none()) {
            return Poll::Pending;
        }
        Poll::Ready(Ok(running.drain(..).filter_map(|(_, result)| result).collect()))
    })
    .await
}
