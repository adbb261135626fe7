//! The sending half of a stream: from its outbox, through an encoder, to its socket.

use pageferry_iwarp::{Message, Outbound, Termination};

use super::batcher::Batcher;
use super::outbox::Outbox;
use super::output::Output;
use super::{Flow, Lane, Link, framer};
use crate::Traffic;
use crate::soft::fault::Outcome;
use crate::soft::queues::Serial;

pub(super) enum Encoder {
    Frames(Outbound),
    Batches(Box<Batcher>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// Sends what has completed, then perhaps a Terminate, and ends the stream.
    Draining(Option<Termination>),
    Finished,
    /// The output may stop in the middle of a frame, so nothing can follow.
    Broken,
}

pub(super) struct Writer {
    encoder: Encoder,
    /// Swapped with the lane's outbox whenever it runs empty, so that posting never waits for us.
    backlog: Outbox,
    output: Output,
    copied: Vec<Serial>,
    stage: Stage,
}

impl Writer {
    pub(super) fn new(encoder: Encoder) -> Self {
        Self {
            encoder,
            backlog: Outbox::default(),
            output: Output::default(),
            copied: Vec::new(),
            stage: Stage::Open,
        }
    }

    /// Sends once. Requests are reported under the same lock, which [`Link::settle_sends`] needs.
    pub(super) fn step(&mut self, link: &Link, lane: &Lane) -> Flow {
        let flow = self.try_step(link, lane);
        if !self.copied.is_empty() {
            link.queues.copied(&self.copied);
            self.copied.clear();
        }
        flow.unwrap_or_else(|fault| {
            self.stage = Stage::Broken;
            link.raise(fault);
            Flow::Done
        })
    }

    fn try_step(&mut self, link: &Link, lane: &Lane) -> Outcome<Flow> {
        if matches!(self.stage, Stage::Finished | Stage::Broken) {
            return Ok(Flow::Done);
        }
        let mut traffic =
            if self.output.is_empty() { self.encode(link, lane)? } else { Traffic::default() };
        if self.output.is_empty() {
            return self.idle(lane);
        }
        let sent = self.output.send(&lane.stream, &self.backlog.gathered, &mut self.copied)?;
        if let Encoder::Batches(batcher) = &mut self.encoder {
            batcher.compressor.observe(sent);
        }
        traffic.wire_bytes = sent.unwrap_or(0) as u64;
        link.count(traffic);
        Ok(match sent {
            None => Flow::Blocked,
            Some(_) if self.output.is_empty() && !self.has_work(link, lane) => self.idle(lane)?,
            Some(_) => Flow::Again,
        })
    }

    fn encode(&mut self, link: &Link, lane: &Lane) -> Outcome<Traffic> {
        if self.backlog.jobs.is_empty() {
            self.backlog.clear();
            let mut outbox = lane.outbox.lock();
            if outbox.released {
                std::mem::swap(&mut self.backlog, &mut outbox);
            }
        }
        match &mut self.encoder {
            Encoder::Batches(batcher) => {
                batcher.encode(&lane.stream, &mut self.backlog, &mut self.output, &mut self.copied)
            }
            Encoder::Frames(outbound) => {
                match &mut self.stage {
                    Stage::Draining(tell) if self.backlog.jobs.is_empty() => {
                        let last_word = tell.take().map(Message::Terminate);
                        last_word
                            .inspect(|message| outbound.message(&mut self.output.own, message));
                    }
                    _ => (link.controls.lock().drain(..)).for_each(|control| {
                        outbound.message(&mut self.output.own, &Message::Control(control))
                    }),
                }
                framer::encode(outbound, &mut self.backlog, &mut self.output)
            }
        }
    }

    fn has_work(&self, link: &Link, lane: &Lane) -> bool {
        !self.backlog.jobs.is_empty()
            || self.stage != Stage::Open
            || lane.outbox.lock().released
            || matches!(self.encoder, Encoder::Frames(_)) && !link.controls.lock().is_empty()
    }

    fn idle(&mut self, lane: &Lane) -> Outcome<Flow> {
        if lane.stream.flush()?.is_none()
            || self.stage == Stage::Open
            || lane.stream.finish()?.is_none()
        {
            return Ok(Flow::Blocked);
        }
        self.stage = Stage::Finished;
        Ok(Flow::Done)
    }

    /// Lets go of the program's memory, and keeps only what must still arrive. Returns whether
    /// the stream can be drained.
    pub(super) fn close(
        &mut self,
        lane: &Lane,
        oldest_incomplete: Serial,
        tell: Option<Termination>,
    ) -> bool {
        if self.stage == Stage::Open {
            self.backlog.keep_completed(oldest_incomplete);
            lane.outbox.lock().keep_completed(oldest_incomplete);
            // The batch under way is finished from a copy: completed requests may lie behind it.
            let copy =
                self.output.flatten(&self.backlog.gathered, &mut Vec::new(), &mut Vec::new());
            self.stage = if copy.is_ok() { Stage::Draining(tell) } else { Stage::Broken };
        }
        self.stage != Stage::Broken
    }
}
