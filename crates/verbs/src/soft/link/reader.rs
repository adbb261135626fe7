//! The receiving half of a stream: from its socket, through a decoder, into memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use super::batch_reader::BatchReader;
use super::context::Context;
use super::frame_reader::FrameReader;
use super::input::Input;
use crate::soft::core::FIRST_STREAM;
use crate::soft::counters::Counter;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::{Flow, Stream};

/// Frames that the first stream handles before the others of its thread get a turn. A lane handles one batch.
const FRAMES_IN_TURN: usize = 256;

pub(super) enum Decoder {
    Frames(FrameReader),
    Batches(Box<BatchReader>),
}

pub(super) struct Reader {
    index: usize,
    input: Input,
    decoder: Decoder,
    ended: bool,
    /// Nothing more is decoded after it.
    fault: Option<Fault>,
}

impl Reader {
    pub(super) fn new(index: usize, stream: Arc<Stream>, decoder: Decoder) -> Self {
        Self { index, input: Input::new(stream), decoder, ended: false, fault: None }
    }

    /// `await_writers` returns once each writer has reported what it has sent so far.
    pub(super) fn turn(&mut self, link: &Context, await_writers: &dyn Fn()) -> Outcome<Flow> {
        if self.ended {
            return Ok(Flow::Done);
        }
        let (counters, lane_began) =
            (&link.dispatcher.counters, (self.index != FIRST_STREAM).then(Instant::now));
        self.input.begin_turn(!link.dispatcher.task(self.index).saw_hangup());
        let mut flow = Flow::Again;
        for _ in 0..if lane_began.is_some() { 1 } else { FRAMES_IN_TURN } {
            flow = match link.closing.load(Acquire) {
                true => discard(link, &self.input.stream)?,
                false => self.step(link, await_writers)?,
            };
            if flow != Flow::Again {
                break;
            }
        }
        let received = self.input.take_received_bytes();
        if received > 0 {
            counters.add(Counter::WireBytesIn, received);
            link.activity.heard.raise();
            if let Some(began) = lane_began {
                // A lane has no heartbeats, so any byte is progress, even within a compressed batch.
                link.activity.progressed.raise();
                counters.add_time(Counter::PlacingMicros, began.elapsed());
            }
        }
        if flow == Flow::Done {
            self.ended = true;
            link.sequencer.lock().end(self.index);
            link.dispatcher.alert();
        }
        Ok(flow)
    }

    fn step(&mut self, link: &Context, await_writers: &dyn Fn()) -> Outcome<Flow> {
        self.fault.clone().map_or(Ok(()), Err)?;
        match &mut self.decoder {
            Decoder::Frames(reader) => reader.step(link, &mut self.input, await_writers),
            Decoder::Batches(reader) => reader.step(link, &mut self.input),
        }
        .inspect_err(|fault| self.fault = Some(fault.clone()))
    }
}

fn discard(link: &Context, stream: &Stream) -> Outcome<Flow> {
    let Some(len) = stream.discard()? else { return Ok(Flow::Blocked) };
    link.activity.heard.raise();
    Ok(if len == 0 { Flow::Done } else { Flow::Again })
}
