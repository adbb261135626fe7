//! The input and output of an established connection: its first stream, which speaks iWARP, and
//! its lanes. Each stream has a reader, a writer, and a task that drives them.

mod activity;
mod assist;
mod batch_reader;
mod context;
mod driver;
mod exit;
mod frame_reader;
mod framer;
mod input;
mod reader;
mod streams;
mod writer;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use pageferry_iwarp::lane::Secret;
use pageferry_iwarp::{Inbound, Outbound};
use parking_lot::Mutex;

use self::batch_reader::BatchReader;
use self::context::Context;
pub(super) use self::driver::start;
use self::frame_reader::FrameReader;
use self::reader::{Decoder, Reader};
use self::streams::Duplex;
pub(super) use self::streams::Link;
use self::writer::{Encoder, Writer};
use super::core::Terms;
use super::counters::Counters;
use super::dispatch::Dispatcher;
use super::fault::{Fault, Outcome};
use super::queues::{Generation, Queues};
use super::quota::Share;
use super::reactor::Task;
use super::stages;
use super::stream::Stream;
use crate::ConnectionEvent;
use crate::backend::Handler;

/// What a handshake hands over.
pub(super) struct Parts {
    pub terms: Terms,
    pub peer_timeout: Duration,
    pub is_initiator: bool,
    pub secret: Secret,
    /// The first stream, and then the lanes.
    pub streams: Vec<Stream>,
    pub inbound: Inbound,
    pub outbound: Outbound,
    pub lanes_share: Option<Share>,
}

/// A link for `queues` that does nothing until it is [`start`]ed.
pub(super) fn assemble(
    parts: Parts,
    queues: &Arc<Queues>,
    generation: Generation,
    counters: &Arc<Counters>,
    handler: &Handler<ConnectionEvent>,
) -> Outcome<Arc<Link>> {
    let Parts { terms, peer_timeout, is_initiator, secret, streams, .. } = parts;
    let dispatcher =
        Dispatcher::new(Task::spread(streams.len()).map_err(Fault::socket)?, counters.clone());
    streams.iter().try_for_each(Stream::tune)?;
    let first = (Encoder::Frames(parts.outbound), Decoder::Frames(FrameReader::new(parts.inbound)));
    let lanes = (1..).map(|index| {
        let (encoder, decoder) = stages::for_lane(terms, is_initiator, &secret, counters);
        (
            Encoder::Batches(Box::new(encoder)),
            Decoder::Batches(Box::new(BatchReader::new(index, decoder))),
        )
    });
    let streams =
        streams.into_iter().map(Arc::new).zip([first].into_iter().chain(lanes)).enumerate();
    let streams = streams.map(|(index, (stream, (encoder, decoder)))| Duplex {
        reader: Mutex::new(Reader::new(index, stream.clone(), decoder)),
        stream,
        writer: Mutex::new(Writer::new(index, encoder)),
        sends_differences: AtomicBool::new(false),
        compresses: AtomicBool::new(false),
    });
    Ok(Arc::new(Link {
        context: Context::new(terms, queues.clone(), dispatcher),
        streams: streams.collect(),
        generation,
        peer_timeout,
        aborted: AtomicBool::new(false),
        handler: Mutex::new(Some(handler.clone())),
        _lanes_share: parts.lanes_share,
    }))
}
