//! A link's streams, and the steps that a thread can take on them.
//!
//! Each stream's reader and writer belong to its task, which alone waits for the socket and ends
//! the link on a fault. Another thread may borrow one for a step if it is free: a posting thread to
//! send, and a polling thread to read. That saves waking the task.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;

use super::context::Context;
use super::reader::Reader;
use super::writer::Writer;
use crate::backend::Handler;
use crate::soft::completion::Assist;
use crate::soft::core::FIRST_STREAM;
use crate::soft::counters::Counter;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::qemu::LinkReading;
use crate::soft::queues::Generation;
use crate::soft::quota::Share;
use crate::soft::stream::{Flow, Stream};
use crate::{ConnectionError, ConnectionEvent};

pub(super) struct Duplex {
    pub stream: Arc<Stream>,
    pub reader: Mutex<Reader>,
    pub writer: Mutex<Writer>,
    /// What its writer's stages were last doing.
    pub sends_differences: AtomicBool,
    pub compresses: AtomicBool,
}

pub(in crate::soft) struct Link {
    pub context: Context,
    pub(super) streams: Vec<Duplex>,
    pub(super) generation: Generation,
    pub(super) peer_timeout: Duration,
    /// Its streams are dropped without being drained.
    pub(super) aborted: AtomicBool,
    /// Taken when the end is reported.
    pub(super) handler: Mutex<Option<Handler<ConnectionEvent>>>,
    pub(super) _lanes_share: Option<Share>,
}

impl Link {
    /// Gets queued work going. The caller holds no lock.
    pub(in crate::soft) fn kick(&self) {
        let dispatcher = &self.context.dispatcher;
        let Some(index) = dispatcher.wake_writers(true) else { return };
        dispatcher.counters.count(Counter::DirectSends);
        let writer = self.streams[index].writer.try_lock();
        if writer.map(|mut writer| self.step(index, &mut writer)) != Some(Flow::Blocked) {
            dispatcher.task(index).wake();
        }
        // What has just completed may have let other requests start.
        dispatcher.wake_writers(false);
    }

    /// Sends once, for the stream's own task.
    pub(super) fn write(&self, index: usize) -> Flow {
        self.step(index, &mut self.streams[index].writer.lock())
    }

    fn step(&self, index: usize, writer: &mut Writer) -> Flow {
        let duplex = &self.streams[index];
        let flow = writer.step(&self.context, &duplex.stream);
        if let Some(stages) = writer.stages() {
            duplex.sends_differences.store(stages.sends_differences(), Relaxed);
            duplex.compresses.store(stages.compresses_all(), Relaxed);
        }
        flow
    }

    /// Reads for one turn, for the stream's own task.
    pub(super) fn read(&self, index: usize) -> Outcome<Flow> {
        self.turn(&mut self.streams[index].reader.lock())
    }

    fn turn(&self, reader: &mut Reader) -> Outcome<Flow> {
        // A writer reports what it has sent before it unlocks. So a Send completes before its reply.
        let await_writers = || self.streams.iter().for_each(|duplex| drop(duplex.writer.lock()));
        reader.turn(&self.context, &await_writers)
    }

    /// Once this returns, the link touches neither the program's memory nor its queues. Returns
    /// the fault that counts. The caller holds no lock.
    pub(in crate::soft) fn close(&self, fault: Option<Fault>) -> Option<Fault> {
        let Context { dispatcher, queues, closing, .. } = &self.context;
        let fault = dispatcher.shutdown.lock().close(fault);
        closing.store(true, Release);
        self.streams.iter().for_each(|duplex| drop(duplex.reader.lock()));
        let mut writers: Vec<_> = self.streams.iter().map(|duplex| duplex.writer.lock()).collect();
        let oldest_incomplete = queues.with_core(|core| core.oldest_incomplete());
        let tell = fault.as_ref().and_then(|fault| fault.tell);
        let mut drains = fault.is_none() || tell.is_some();
        for writer in &mut writers {
            drains &= writer.close(dispatcher, oldest_incomplete, tell);
        }
        drop(writers);
        self.aborted.fetch_or(!drains, AcqRel);
        dispatcher.wake_all();
        fault
    }

    /// Closes and flushes, and tells the program at once. For the link's own tasks.
    pub(super) fn end(&self, fault: Option<Fault>) {
        let Context { dispatcher, closing, .. } = &self.context;
        // Two lanes can fault at once, and the second must not cut the first one's Terminate off.
        if closing.load(Acquire) && fault.as_ref().is_some_and(|fault| fault.tell.is_none()) {
            self.close(fault.clone());
            self.aborted.store(true, Release);
            dispatcher.wake_all();
        }
        if !closing.load(Acquire) && self.loses_large_packets() {
            dispatcher.shutdown.lock().note_last_word(ConnectionError::PacketsLost.into());
        }
        self.drain(fault);
        let error = dispatcher.shutdown.lock().fault().map(|fault| fault.error.clone());
        let handler = self.handler.lock().take();
        if let Some(handler) = handler {
            handler(ConnectionEvent::Ended(error));
        }
    }

    /// Closes and flushes. The program is told when the last stream has ended.
    pub(super) fn drain(&self, fault: Option<Fault>) {
        self.context.queues.end(self.generation, fault, |fault| self.close(fault));
    }

    /// Whether one stream's bytes have long gone unacknowledged, while the peer is heard on another.
    fn loses_large_packets(&self) -> bool {
        let half = self.peer_timeout.min(self.context.queues.device.config.patience()) / 2;
        let infos: Vec<_> = self.streams.iter().map(|duplex| duplex.stream.info()).collect();
        infos.iter().any(|info| info.is_unacknowledged_for(half))
            && infos.iter().any(|info| info.has_received_within(half / 2))
    }

    pub(super) fn reading(&self) -> LinkReading {
        let lanes = &self.streams[FIRST_STREAM + 1..];
        let on_all = |flag: fn(&Duplex) -> &AtomicBool| {
            !lanes.is_empty() && lanes.iter().all(|lane| flag(lane).load(Relaxed))
        };
        let first = self.streams[FIRST_STREAM].stream.info();
        let mut reading = LinkReading {
            traffic: self.context.dispatcher.counters.sent(),
            acked_bytes: first.acked_bytes(),
            is_full: first.has_unsent(),
            is_unacknowledged: first.is_unacknowledged_for(Duration::ZERO),
            round_trip: first.shortest_round_trip(),
            is_nearby: first.is_nearby(),
            sends_differences: on_all(|lane| &lane.sends_differences),
            compresses: on_all(|lane| &lane.compresses),
        };
        for info in lanes.iter().map(|lane| lane.stream.info()) {
            reading.acked_bytes += info.acked_bytes();
            reading.is_full |= info.has_unsent();
        }
        reading
    }

    /// Has the link drain soon, and returns how long that may take.
    pub(super) fn leave(&self) -> Duration {
        self.context.dispatcher.shutdown.lock().note_process_exit();
        self.context.dispatcher.alert();
        self.context.queues.device.config.patience() * 2
    }

    /// Whether empty polls of both completion queues now read this link.
    pub(super) fn invite_polls(self: &Arc<Self>) -> bool {
        let (queues, link) = (&self.context.queues, Arc::downgrade(self));
        // A shared queue's handler must not run inside the program's poll.
        queues.shared_receives.is_none()
            && [&queues.receives, &queues.requests].iter().all(|queue| queue.invite(link.clone()))
    }

    /// Like [`kick`](Self::kick), for a Write that the peer may answer with one.
    pub(in crate::soft) fn kick_write(&self) {
        if !self.context.assistance.trade_write(|| self.kick(), || Assist::read(self)) {
            self.stop();
        }
    }
}

impl Assist for Link {
    fn is_welcome(&self) -> bool {
        self.context.assistance.is_welcome()
    }

    fn read(&self) {
        let Context { assistance, dispatcher, .. } = &self.context;
        assistance.note_poll();
        let reader = self.streams[FIRST_STREAM].reader.try_lock();
        match reader.map(|mut reader| self.turn(&mut reader)) {
            None | Some(Ok(Flow::Blocked)) if assistance.is_in_dialogue() => {}
            // What is left may all be in our buffer, for which no event comes if this was the last poll.
            Some(Ok(Flow::Again)) if assistance.is_in_dialogue() => {
                dispatcher.task(FIRST_STREAM).wake()
            }
            _ => self.stop(),
        }
        if dispatcher.needs_kick() {
            self.kick();
        }
    }

    fn stop(&self) {
        self.context.assistance.stop();
        self.context.dispatcher.task(FIRST_STREAM).wake();
    }
}
