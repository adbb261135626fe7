//! One lane's stages against a plain copy, while both memories change.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use pageferry_iwarp::lane::STRIPE;
use pageferry_iwarp::{Parsed, Place};
use pageferry_memory::{Memory, Pages};

use super::governor::Period;
use super::*;
use crate::soft::core::{Job, Local, Serial, Transfer};
use crate::soft::counters::Counter;
use crate::soft::keys::{Keys, Registration, Slice};
use crate::soft::outbox::Outbox;
use crate::soft::output::Output;
use crate::soft::quota::Quota;
use crate::{Access, DeviceAddr};

const LEN: usize = 3 * STRIPE;

struct Ram {
    memory: Arc<Memory>,
    region: Registration,
}

impl Ram {
    fn new(bytes: &[u8]) -> Self {
        let memory = Arc::new(Memory::allocate(LEN, Pages::Plain).unwrap());
        memory.write_at(0, bytes).unwrap();
        let share = Quota::new("regions", 1).take().unwrap();
        let region = Arc::<Keys>::default().register(
            memory.clone(),
            DeviceAddr(0),
            Access::LOCAL_WRITE,
            share,
        );
        Self { memory, region: region.unwrap() }
    }

    fn slice(&self, range: Range<usize>) -> Slice {
        self.region.whole().part(range)
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.memory.append_to(0, LEN, &mut bytes).unwrap();
        bytes
    }

    /// Changes a few bytes, blocks or pages. Few values are used, so old contents come back.
    fn scribble(&self, random: &mut Rng) -> Range<usize> {
        let (len, unit) =
            [(1, 1), (300, 1), (4096, 4096), (40 << 10, 4096), (STRIPE, STRIPE)][random.usize(..5)];
        let start =
            random.usize(..=(LEN - len).min(if len < 8192 { 32 << 10 } else { LEN })) / unit * unit;
        self.memory.write_at(start, &vec![random.u8(..3); len]).unwrap();
        start..start + len
    }
}

/// One end of a lane, and what has been sent to it.
struct End {
    encoder: Encoder,
    decoder: Decoder,
    backlog: Outbox,
    wire: VecDeque<Vec<u8>>,
}

struct Lane {
    ends: [End; 2],
    counters: Arc<Counters>,
    tickets: u64,
    discloses: bool,
}

impl Lane {
    fn new(version: u8, discloses: bool) -> Self {
        let (terms, counters) = (
            Terms { version, lanes: 1, max_reads: 0, confirms_writes: false },
            Arc::<Counters>::default(),
        );
        let ends = [true, false].map(|is_initiator| {
            let (encoder, decoder) = for_lane(terms, is_initiator, &[7; 16], &counters);
            End { encoder, decoder, backlog: Outbox::default(), wire: VecDeque::new() }
        });
        Self { ends, counters, tickets: 0, discloses }
    }

    /// Makes the link look slow, or fast.
    fn set_slow(&mut self, is_slow: bool) {
        let second = Duration::from_secs(1);
        let wire_bytes = if is_slow { 1 << 20 } else { 160 << 20 };
        self.ends[0].encoder.force(&Period {
            elapsed: second,
            blocked: second,
            on_link: second,
            wire_bytes,
            ..Period::default()
        });
    }

    fn post(&mut self, source: &Ram, range: Range<usize>) {
        let to = Place { key: 1, addr: range.start as u64 };
        let transfer = Transfer::Stripes { to, after: 0, first: 0, is_migration: true };
        let (len, payload) = (range.len(), Local::Registered([source.slice(range)].into()));
        let job = Job { request: Some((Serial::default(), self.tickets)), transfer, payload, len };
        self.tickets += 4;
        self.ends[0].backlog.push(job, false, 0).unwrap();
    }

    fn write(&mut self, side: usize) -> bool {
        let (End { encoder, backlog, .. }, mut output) = (&mut self.ends[side], Output::default());
        encoder.encode(backlog, &mut output, &mut Vec::new(), || Duration::ZERO).unwrap();
        output.flatten(&[], &mut Vec::new(), &mut Vec::new()).unwrap();
        let has_written = !output.own.is_empty();
        self.ends[1 - side].wire.extend(has_written.then_some(output.own));
        has_written
    }

    fn read(&mut self, side: usize, target: &Ram) -> bool {
        let End { decoder, wire, .. } = &mut self.ends[side];
        let Some(bytes) = wire.pop_front() else { return false };
        let Ok(Parsed::Done(item, used)) = decoder.parse(&bytes) else { panic!("not whole") };
        let range =
            |to: Place, len| usize::try_from(to.addr).map(|start| start..start + len).unwrap();
        let batch =
            decoder.open(item, |run| self.discloses.then(|| target.slice(range(run.to, run.len))));
        let Some(batch) = batch.unwrap() else { return true };
        let mut payload = bytes[used..].to_vec();
        if batch.compressed_len.is_some() {
            payload.resize(batch.payload_len(), 0);
            decoder.unpack(&bytes[used..], &mut payload).unwrap();
        }
        let mut payload = &payload[..];
        for run in batch.runs {
            let start = range(run.to, run.len).start;
            match run.zero {
                true => target.memory.clear(start, run.len).unwrap(),
                false => {
                    target.memory.write_at(start, payload.split_off(..run.len).unwrap()).unwrap()
                }
            }
        }
        assert!(payload.is_empty());
        true
    }

    fn settle(&mut self, target: &Ram) {
        while self.write(0) | self.read(1, target) | self.write(1) | self.read(0, target) {}
        assert!(self.ends[0].backlog.jobs.is_empty(), "the lane is stuck");
    }
}

fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn the_target_ends_as_a_plain_copy_would() {
    let mut unchanged_bytes = 0;
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let older = [vec![0; LEN], vec![1; LEN], noise(seed)];
        let (source, target) =
            (Ram::new(&older[random.usize(..3)]), Ram::new(&older[random.usize(..3)]));
        // All attempts but the last are cancelled half-way.
        for is_last in (0..random.u8(1..4)).rev().map(|left| left == 0) {
            let mut lane = Lane::new(2, random.u8(..8) > 0);
            (0..random.u8(..4)).for_each(|_| _ = target.scribble(&mut random));
            let mut dirty = vec![0..LEN; 1];
            for _ in 0..150 {
                match random.u8(..12) {
                    0 => lane.set_slow(random.u8(..8) > 0),
                    1..4 => dirty.push(source.scribble(&mut random)),
                    4..7 if !dirty.is_empty() => {
                        lane.post(&source, dirty.swap_remove(random.usize(..dirty.len())))
                    }
                    7..10 => _ = lane.write(random.usize(..2)),
                    _ => _ = lane.read(random.usize(..2), &target),
                }
            }
            if is_last {
                dirty.into_iter().for_each(|range| lane.post(&source, range));
                lane.settle(&target);
            }
            unchanged_bytes += lane.counters.get(Counter::UnchangedBytes);
        }
        assert!(source.bytes() == target.bytes(), "seed {seed}");
    }
    assert!(unchanged_bytes > 10 * LEN as u64, "differences were hardly used");
}

/// The bytes that differences leave out of a guest in which every other block has changed.
fn saved(version: u8, discloses: bool) -> u64 {
    let (source, target, mut lane) =
        (Ram::new(&noise(1)), Ram::new(&noise(1)), Lane::new(version, discloses));
    (0..LEN).step_by(512).for_each(|at| source.memory.write_at(at, &[0; 8]).unwrap());
    lane.set_slow(true);
    lane.post(&source, 0..LEN);
    lane.settle(&target);
    assert!(source.bytes() == target.bytes());
    assert_eq!(lane.counters.get(Counter::Queries) > 0, version > 1);
    assert_eq!(lane.counters.sent().unchanged_bytes, lane.counters.received().unchanged_bytes);
    lane.counters.sent().unchanged_bytes
}

#[test]
fn only_changed_blocks_travel_if_the_peer_has_version_2_and_may_tell() {
    assert_eq!([saved(2, true), saved(2, false), saved(1, true)], [LEN as u64 / 2, 0, 0]);
}
