//! Stripes, batches, and a model check of the order in which lanes take effect.

use std::collections::HashSet;

use pageferry_iwarp::lane::{Batch, MAX_RUNS, Run, STRIPE, Stripes, TAIL};
use pageferry_iwarp::order::{LaneOrder, Sequencer, WINDOW};
use pageferry_iwarp::{Parsed, Place, Violation};
use proptest::prelude::*;

fn run(ticket: u64, addr: u64, len: usize) -> Run {
    Run {
        ticket,
        after: 0,
        to: Place { key: 1, addr },
        len,
        held: TAIL.min(len),
        zero: false,
        last: true,
    }
}

fn encode(runs: Vec<Run>, compressed_len: Option<usize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Batch { runs, compressed_len }.encode(&mut bytes);
    bytes
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn pieces_cover_a_write_and_an_address_has_one_lane(addr in 0..1u64 << 50, len in 1..10 * STRIPE, lanes in 1..=16usize) {
        let (stripes, mut covered, mut held) = (Stripes { addr, len }, 0, 0);
        for index in 0..stripes.count() {
            let piece = stripes.piece(index);
            prop_assert!(piece.start == covered && !piece.is_empty());
            for byte in [piece.start, piece.end - 1] {
                let alone = Stripes { addr: addr + byte as u64, len: 1 };
                prop_assert_eq!(alone.lane(0, lanes), stripes.lane(index, lanes));
            }
            (covered, held) = (piece.end, held + stripes.held(&piece));
        }
        prop_assert_eq!((covered, held), (len, TAIL.min(len)));
    }
}

#[test]
fn a_batch_arrives_as_it_was_sent() {
    let runs = vec![
        Run { zero: true, last: false, held: 0, ..run(5, 0, 4096) },
        Run { after: 3, ..run(5, 4096, 100) },
    ];
    let bytes = encode(runs.clone(), Some(50));
    assert_eq!(
        Batch::parse(&bytes),
        Ok(Parsed::Done(Batch { runs, compressed_len: Some(50) }, bytes.len()))
    );
}

#[test]
fn a_batch_beyond_any_limit_is_refused() {
    for (runs, compressed_len) in [
        (vec![], None),
        (vec![run(0, 0, 1); MAX_RUNS + 1], None),
        (vec![run(0, 0, STRIPE); 5], None),
        (vec![run(0, 0, STRIPE + 1)], None),
        (vec![run(0, 0, 0)], None),
        (vec![run(0, 0, 10)], Some(11)),
        (vec![Run { held: TAIL + 1, ..run(0, 0, 100) }], None),
        (vec![Run { after: 2, ..run(1, 0, 100) }], None),
        (vec![run(u64::MAX, 0, 100)], None),
    ] {
        assert!(Batch::parse(&encode(runs, compressed_len)).is_err());
    }
}

#[test]
fn a_lane_cannot_run_far_ahead_or_go_back() {
    let mut order = LaneOrder::default();
    assert_eq!(order.admit(&run(WINDOW + 10, 0, 100), 0), Ok(11));
    assert_eq!(order.admit(&run(WINDOW + 10, 200, 100), 0), Err(Violation::Sequence));
}

#[test]
fn a_ticket_cannot_finish_twice() {
    let mut sequencer = Sequencer::new(2);
    let mut finish = |ticket| sequencer.finish(ticket, (), Ok::<_, Violation>);
    assert_eq!([finish(1), finish(1)], [Ok(0), Err(Violation::Sequence)]);
}

#[test]
fn streams_that_wait_for_each_other_are_a_violation_unless_one_has_ended() {
    let mut sequencer = Sequencer::<()>::new(1);
    assert!(!sequencer.reach(0, 1));
    assert_eq!(sequencer.outcome(), None);
    assert!(!sequencer.reach(1, 1));
    assert!(matches!(sequencer.outcome(), Some(Err(_))));

    let mut sequencer = Sequencer::<()>::new(1);
    assert!(!sequencer.reach(0, 1));
    sequencer.end(1);
    assert_eq!(sequencer.outcome(), Some(Ok(())));
}

/// Memory is four cells of half a stripe, over two lanes; a Write's last cell stands for its tail.
const CELLS: usize = 4;
const CELL: usize = STRIPE / 2;

/// Cells `first..=last`, by way of the lanes or of the first stream.
#[derive(Clone, Copy, Debug)]
struct Write {
    first: usize,
    last: usize,
    on_lanes: bool,
}

/// What one stream does for one ticket.
#[derive(Clone, Debug)]
struct Piece {
    write: usize,
    ticket: u64,
    needs: u64,
    body: Vec<usize>,
    tail: Option<usize>,
}

/// Deals `writes` out to three streams as a sender does, and has each lane admit its runs.
fn deal(writes: &[Write]) -> [Vec<Piece>; 3] {
    let (mut streams, mut orders) =
        (<[Vec<Piece>; 3]>::default(), [(); 2].map(|()| LaneOrder::default()));
    let (mut ticket, mut after) = (0, 0);
    for (write, &Write { first, last, on_lanes }) in writes.iter().enumerate() {
        if !on_lanes {
            streams[0].push(Piece {
                write,
                ticket,
                needs: ticket,
                body: (first..last).collect(),
                tail: Some(last),
            });
            ticket += 1;
            after = ticket;
            continue;
        }
        let stripes = Stripes { addr: (first * CELL) as u64, len: (last + 1 - first) * CELL };
        for index in 0..stripes.count() {
            let (part, lane) = (stripes.piece(index), stripes.lane(index, 2));
            let run = Run {
                after,
                held: stripes.held(&part),
                ..run(ticket, stripes.addr + part.start as u64, part.len())
            };
            let needs = orders[lane].admit(&run, 0).unwrap();
            let mut body: Vec<usize> =
                (first + part.start / CELL..first + part.end / CELL).collect();
            let tail = if run.held > 0 { body.pop() } else { None };
            streams[1 + lane].push(Piece { write, ticket, needs, body, tail });
            ticket += 1;
        }
    }
    streams
}

/// Lets the streams take steps in the order of `schedule`. Each step stores a body or finishes.
/// Returns the memory, and the streams that could take the next step.
fn replay(
    writes: &[Write],
    streams: &[Vec<Piece>; 3],
    schedule: &[usize],
) -> ([usize; CELLS], Vec<usize>) {
    let (mut sequencer, mut steps, mut memory) = (Sequencer::new(2), [0; 3], [usize::MAX; CELLS]);
    let mut cells_stored = vec![0; writes.len()];
    let mut asleep = 0;
    for &stream in schedule {
        let piece = &streams[stream][steps[stream] / 2];
        if steps[stream] % 2 == 0 {
            for &cell in &piece.body {
                assert!(
                    memory[cell] == usize::MAX || memory[cell] < piece.write,
                    "a body undid a later Write"
                );
                memory[cell] = piece.write;
                cells_stored[piece.write] += 1;
            }
        } else {
            let store = |tail: Option<(usize, usize)>| {
                if let Some((write, cell)) = tail {
                    assert!(
                        memory[cell] == usize::MAX || memory[cell] < write,
                        "a tail undid a later Write"
                    );
                    memory[cell] = write;
                    cells_stored[write] += 1;
                    let whole =
                        |(write, stored): (&Write, &usize)| *stored == write.last + 1 - write.first;
                    assert!(
                        writes.iter().zip(&cells_stored).take(write + 1).all(whole),
                        "a tail showed early"
                    );
                }
                Ok::<_, Violation>(())
            };
            asleep &= !sequencer
                .finish(piece.ticket, piece.tail.map(|cell| (piece.write, cell)), store)
                .unwrap();
        }
        steps[stream] += 1;
        if streams[stream]
            .get(steps[stream] / 2)
            .is_some_and(|next| !sequencer.reach(stream, next.needs))
        {
            asleep |= 1 << stream;
        }
    }
    let may_step = |&stream: &usize| match streams[stream].get(steps[stream] / 2) {
        Some(first) if steps[stream] == 0 => first.needs <= sequencer.next(),
        next => next.is_some() && asleep & 1 << stream == 0,
    };
    (memory, (0..3).filter(may_step).collect())
}

/// Every sequence of three Writes, under every interleaving of the streams that carry them.
#[test]
fn no_interleaving_of_lanes_differs_from_posting_order() {
    let spans = (0..CELLS).flat_map(|first| (first..CELLS).map(move |last| (first, last)));
    let kinds: Vec<_> = spans
        .flat_map(|(first, last)| [true, false].map(|on_lanes| Write { first, last, on_lanes }))
        .collect();
    let mut states = 0;
    for choice in 0..kinds.len().pow(3) {
        let writes = [0, 1, 2].map(|digit| kinds[choice / kinds.len().pow(digit) % kinds.len()]);
        let mut expected = [usize::MAX; CELLS];
        writes
            .iter()
            .enumerate()
            .for_each(|(index, write)| expected[write.first..=write.last].fill(index));
        let streams = deal(&writes);
        let (mut schedules, mut seen) = (vec![Vec::new()], HashSet::new());
        while let Some(schedule) = schedules.pop() {
            let (memory, runnable) = replay(&writes, &streams, &schedule);
            let steps =
                [0, 1, 2].map(|stream| schedule.iter().filter(|&&taken| taken == stream).count());
            if runnable.is_empty() {
                assert_eq!(
                    steps,
                    streams.each_ref().map(|pieces| 2 * pieces.len()),
                    "deadlock in {writes:?}"
                );
                assert_eq!(memory, expected, "{writes:?}");
            }
            if seen.insert((steps, memory, runnable.clone())) {
                schedules
                    .extend(runnable.into_iter().map(|stream| [&schedule[..], &[stream]].concat()));
                states += 1;
            }
        }
    }
    // With a single order for each, there would be about seven.
    assert!(states > 10 * kinds.len().pow(3), "only {states} states were explored");
}
