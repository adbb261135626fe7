//! The receiving half of a stream: from its socket, through a decoder, into memory.

use std::sync::atomic::Ordering::Acquire;

use super::batch_reader::BatchReader;
use super::frame_reader::FrameReader;
use super::input::Input;
use super::{BATCHES_IN_TURN, FIRST, FRAMES_IN_TURN, Flow, Lane, Link};
use crate::soft::fault::{Fault, Outcome};

pub(super) enum Decoder {
    Frames(FrameReader),
    Batches(BatchReader),
}

pub(super) struct Reader {
    input: Input,
    decoder: Decoder,
    ended: bool,
    /// Nothing more is decoded after it.
    fault: Option<Fault>,
}

impl Reader {
    pub(super) fn new(decoder: Decoder) -> Self {
        Self { input: Input::default(), decoder, ended: false, fault: None }
    }

    fn turn(&mut self, link: &Link, index: usize) -> Outcome<Flow> {
        if self.ended {
            return Ok(Flow::Done);
        }
        let lane = &link.lanes[index];
        self.input.wake(!lane.task.saw_hangup());
        let mut flow = Flow::Again;
        for _ in 0..if index == FIRST { FRAMES_IN_TURN } else { BATCHES_IN_TURN } {
            flow = self.step(link, lane)?;
            if flow != Flow::Again {
                break;
            }
        }
        if self.input.take_heard() {
            link.signs.heard();
            // A lane carries nothing but requests, even while a compressed batch trickles in.
            if index != FIRST {
                link.signs.worked();
            }
        }
        if flow == Flow::Done {
            self.ended = true;
            link.sequencer.lock().end(index);
            link.sound_alert();
        }
        Ok(flow)
    }

    fn step(&mut self, link: &Link, lane: &Lane) -> Outcome<Flow> {
        if link.closing.load(Acquire) {
            let discarded = lane.stream.discard()?.inspect(|_| link.signs.heard());
            return Ok(discarded
                .map_or(Flow::Blocked, |len| if len == 0 { Flow::Done } else { Flow::Again }));
        }
        self.fault.clone().map_or(Ok(()), Err)?;
        match &mut self.decoder {
            Decoder::Frames(reader) => reader.step(link, &lane.stream, &mut self.input),
            Decoder::Batches(reader) => reader.step(link, &lane.stream, &mut self.input),
        }
        .inspect_err(|fault| self.fault = Some(fault.clone()))
    }
}

impl Link {
    /// One turn, for the stream's own task, which ends the link on a fault.
    pub(super) fn read(&self, index: usize) -> Outcome<Flow> {
        self.lanes[index].reader.lock().turn(self, index)
    }

    /// One turn, for any other thread. Returns false if the stream needs its task.
    pub(super) fn read_for_task(&self, index: usize) -> bool {
        let Some(mut reader) = self.lanes[index].reader.try_lock() else { return true };
        let flow = reader.turn(self, index);
        // What is left may all be in our buffer, for which no event comes if this was the last poll.
        if matches!(flow, Ok(Flow::Again)) {
            self.lanes[index].task.wake();
        }
        matches!(flow, Ok(Flow::Again | Flow::Blocked))
    }
}
