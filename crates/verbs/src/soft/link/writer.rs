//! The sending half of a stream: from its outbox, through an encoder, to its socket.

use pageferry_iwarp::{Message, Outbound, Termination};
use pageferry_memory::Source;

use super::context::Context;
use super::framer;
use crate::soft::core::Serial;
use crate::soft::counters::Counter;
use crate::soft::dispatch::Dispatcher;
use crate::soft::fault::Outcome;
use crate::soft::outbox::Outbox;
use crate::soft::output::Output;
use crate::soft::stages;
use crate::soft::stream::{Flow, Stream};

pub(super) enum Encoder {
    Frames(Outbound),
    Batches(Box<stages::Encoder>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Sends what has completed, then perhaps a Terminate, and ends the stream.
    Draining(Option<Termination>),
    Finished,
    /// The output may stop in the middle of a frame, so nothing can follow.
    Broken,
}

pub(super) struct Writer {
    index: usize,
    encoder: Encoder,
    /// Jobs taken from the stream's outbox, so that posting never waits for the writer.
    backlog: Outbox,
    output: Output,
    copied: Vec<Serial>,
    phase: Phase,
}

impl Writer {
    pub(super) fn new(index: usize, encoder: Encoder) -> Self {
        let (backlog, output, copied) = Default::default();
        Self { index, encoder, backlog, output, copied, phase: Phase::Open }
    }

    pub(super) fn stages(&self) -> Option<&stages::Encoder> {
        if let Encoder::Batches(stages) = &self.encoder { Some(stages) } else { None }
    }

    /// Sends once, and reports the requests that this has copied out.
    pub(super) fn step(&mut self, link: &Context, stream: &Stream) -> Flow {
        let flow = self.try_step(link, stream);
        if !self.copied.is_empty() {
            link.queues
                .with_core(|core| self.copied.drain(..).for_each(|serial| core.copied(serial)));
        }
        flow.unwrap_or_else(|fault| {
            self.phase = Phase::Broken;
            link.dispatcher.raise(fault);
            Flow::Done
        })
    }

    fn try_step(&mut self, link: &Context, stream: &Stream) -> Outcome<Flow> {
        if matches!(self.phase, Phase::Finished | Phase::Broken) {
            return Ok(Flow::Done);
        }
        if self.output.is_empty() {
            self.encode(link, stream)?;
        }
        if self.output.is_empty() {
            return self.idle(stream);
        }
        let lends = link.dispatcher.lends_on(self.index) && self.output.has_long_borrowed_part();
        let send = |sources: &[Source<'_>]| {
            if lends { stream.lend(sources) } else { stream.send(sources) }
        };
        let sent = self.output.send(&self.backlog.copies, &mut self.copied, send)?;
        if let Encoder::Batches(stages) = &mut self.encoder {
            stages.note_sent(sent, self.output.is_empty() && self.backlog.jobs.is_empty());
        }
        let Some(len) = sent else {
            link.dispatcher.counters.count(Counter::SocketWaits);
            return Ok(Flow::Blocked);
        };
        link.dispatcher.counters.add(Counter::WireBytes, len);
        link.activity.wrote.raise();
        // Saying that there is no more spares a thread that has borrowed the writer the waking of its task.
        let has_work = !self.output.is_empty()
            || !self.backlog.jobs.is_empty()
            || self.phase != Phase::Open
            || link.dispatcher.outbox(self.index).lock().released
            || match &self.encoder {
                Encoder::Frames(_) => !link.dispatcher.controls.lock().is_empty(),
                Encoder::Batches(stages) => stages.has_answers(),
            };
        if has_work { Ok(Flow::Again) } else { self.idle(stream) }
    }

    fn encode(&mut self, link: &Context, stream: &Stream) -> Outcome {
        let dispatcher = &link.dispatcher;
        if self.backlog.jobs.is_empty()
            || self.stages().is_some_and(stages::Encoder::sends_differences)
        {
            self.backlog.refill(&mut dispatcher.outbox(self.index).lock());
        }
        let (backlog, output) = (&mut self.backlog, &mut self.output);
        let outbound = match &mut self.encoder {
            Encoder::Batches(stages) => {
                stages.set_compression(*link.queues.compression.lock());
                return stages
                    .encode(backlog, output, &mut self.copied, || stream.info().time_on_link());
            }
            Encoder::Frames(outbound) => outbound,
        };
        match &mut self.phase {
            Phase::Draining(tell) if backlog.jobs.is_empty() => {
                if let Some(cause) = tell.take() {
                    outbound.message(&mut output.own, &Message::Terminate(cause));
                }
            }
            _ => {
                for control in dispatcher.controls.lock().drain(..) {
                    outbound.message(&mut output.own, &Message::Control(control));
                }
            }
        }
        dispatcher.counters.add(Counter::PayloadBytes, framer::encode(outbound, backlog, output)?);
        Ok(())
    }

    fn idle(&mut self, stream: &Stream) -> Outcome<Flow> {
        if stream.flush()?.is_none() || self.phase == Phase::Open || stream.finish()?.is_none() {
            return Ok(Flow::Blocked);
        }
        self.phase = Phase::Finished;
        Ok(Flow::Done)
    }

    /// Lets go of the program's memory, and keeps only what must still arrive. Returns whether
    /// the stream can be drained.
    pub(super) fn close(
        &mut self,
        dispatcher: &Dispatcher,
        oldest_incomplete: Serial,
        tell: Option<Termination>,
    ) -> bool {
        if self.phase == Phase::Open {
            if let Encoder::Batches(stages) = &mut self.encoder {
                stages.close();
            }
            self.backlog.keep_completed(oldest_incomplete);
            dispatcher.outbox(self.index).lock().keep_completed(oldest_incomplete);
            // The batch under way is finished from a copy: completed requests may lie behind it.
            let copy = self.output.flatten(&self.backlog.copies, &mut Vec::new(), &mut Vec::new());
            self.phase = if copy.is_ok() { Phase::Draining(tell) } else { Phase::Broken };
        }
        self.phase != Phase::Broken
    }
}
