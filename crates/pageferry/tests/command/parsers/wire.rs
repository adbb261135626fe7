//! What a peer of the soft device sends.

use std::collections::VecDeque;
use std::fmt::Debug;

use pageferry_iwarp::by_hand::{Introduction, QueuePairName, decode_gid, encode_gid};
use pageferry_iwarp::envelope::{self, Envelope, Item, PAGE};
use pageferry_iwarp::lane::{Batch, Join, MAX_BATCH, MAX_RUNS, Run, STRIPE, TAIL};
use pageferry_iwarp::order::{LaneOrder, Sequencer, WINDOW};
use pageferry_iwarp::qemu::{Blocks, Kind, QUESTION_LEN};
use pageferry_iwarp::setup::{Enhanced, Invitation, Offer, Ready, Reply, Request, Terms, Verdict};
use pageferry_iwarp::{
    Atomic, Content, Control, Destination, Frame, Inbound, MAX_FRAME_LEN, MAX_PAYLOAD, Message,
    Outbound, Parsed, Place, Segment, Violation,
};

use super::Parser;

pub(super) const PARSERS: &[Parser] = &[
    Parser {
        check: request,
        seeds: || terms().map(|terms| Request { terms, offer: Offer::Later }.encode()).into(),
    },
    Parser { check: reply, seeds: replies },
    Parser { check: |bytes| frames(bytes, false), seeds: || vec![conversation(false)] },
    Parser { check: |bytes| frames(bytes, true), seeds: || vec![conversation(true)] },
    Parser { check: join, seeds: || vec![Join::encode([7; 16], 2)] },
    Parser { check: lanes, seeds: batches },
    Parser {
        check: gid,
        seeds: || vec![encode_gid([7; 9], "127.0.0.1:1".parse().unwrap()).into()],
    },
    Parser { check: introduction, seeds: introductions },
    Parser { check: envelope, seeds: envelopes },
    Parser { check: qemu, seeds: questions },
    Parser { check: super::tls::records, seeds: super::tls::sessions },
];

/// An MPA frame's header and private data.
const MAX_SETUP_LEN: usize = 20 + 512;
const LANES: usize = 3;

/// Gives `parse` only the bytes that it asks for, as a socket might, and never more than `limit`.
fn feed<T>(
    bytes: &[u8],
    limit: usize,
    mut parse: impl FnMut(&[u8]) -> Result<Parsed<T>, Violation>,
) -> Option<(T, usize)> {
    let mut given = 0;
    loop {
        match parse(bytes.get(..given)?).ok()? {
            Parsed::Need(len) => {
                assert!(given < len && len <= limit, "it has {given} bytes and asks for {len}");
                given = len;
            }
            Parsed::Done(item, used) => {
                assert!(0 < used && used <= given, "it has {given} bytes and uses {used}");
                return Some((item, used));
            }
        }
    }
}

/// The result is the same in pieces, all at once, and after encoding it again.
fn round_trip<T: Clone + Debug + PartialEq>(
    bytes: &[u8],
    limit: usize,
    parse: fn(&[u8]) -> Result<Parsed<T>, Violation>,
    encode: fn(&T) -> Vec<u8>,
) -> Option<(T, usize)> {
    let Some((item, used)) = feed(bytes, limit, parse) else {
        assert!(!matches!(parse(bytes), Ok(Parsed::Done(..))));
        return None;
    };
    assert_eq!(parse(bytes), Ok(Parsed::Done(item.clone(), used)));
    assert_eq!(parse(&encode(&item)), Ok(Parsed::Done(item.clone(), used)));
    Some((item, used))
}

fn request(bytes: &[u8]) -> Option<()> {
    let (Request { terms, .. }, _) =
        round_trip(bytes, MAX_SETUP_LEN, Request::parse, Request::encode)?;
    let (wanted, served) = terms.read_depths(16);
    assert!(wanted <= 16 && served <= 16);
    let answer =
        Reply { terms: terms.answer(false, wanted, served, b""), verdict: Verdict::Standard };
    assert_eq!(answer.terms.crc, terms.crc);
    assert_eq!(reply(&answer.encode()), Some(()));
    Some(())
}

fn reply(bytes: &[u8]) -> Option<()> {
    round_trip(bytes, MAX_SETUP_LEN, Reply::parse, Reply::encode).map(drop)
}

fn terms() -> [Terms; 2] {
    let enhanced =
        Some(Enhanced { inbound_reads: 16, outbound_reads: 1, ready: Some(Ready::Write) });
    [Terms::default(), Terms { crc: true, enhanced, private_data: b"hello".into() }]
}

fn replies() -> Vec<Vec<u8>> {
    let extended = Verdict::Extended(Invitation { version: 1, lanes: 2, secret: [7; 16] });
    let verdicts = [Verdict::Standard, extended, Verdict::Rejected, Verdict::KeyAtOneEnd];
    let each = |verdict| terms().map(|terms| Reply { terms, verdict }.encode());
    verdicts.into_iter().flat_map(each).collect()
}

/// The frames before the first that is broken or incomplete, with their payloads.
fn read_frames(mut bytes: &[u8], crc: bool, extended: bool) -> Vec<(Frame, &[u8])> {
    let mut inbound = Inbound::new(crc, extended);
    let next = || {
        let (frame, used) = feed(bytes, MAX_FRAME_LEN, |bytes| inbound.parse(bytes))?;
        let (len, trailer) = match frame.content {
            Content::Segment(segment, trailer) => (segment.len, trailer),
            Content::Message(_) => (0, 0),
        };
        let whole = used + len + trailer;
        assert!(whole <= MAX_FRAME_LEN && whole.is_multiple_of(4));
        let payload = &bytes.split_off(..whole)?[used..used + len];
        (len <= MAX_PAYLOAD).then_some((frame, payload))
    };
    std::iter::from_fn(next).collect()
}

fn write_frames<'a>(contents: impl Iterator<Item = (Content, &'a [u8])>, crc: bool) -> Vec<u8> {
    let (mut outbound, mut bytes) = (Outbound::new(crc), Vec::new());
    for (content, payload) in contents {
        match content {
            Content::Message(message) => outbound.message(&mut bytes, &message),
            Content::Segment(mut segment, _) => {
                // The control message that brought it has been written already.
                if let Destination::Receive { immediate, .. } = &mut segment.destination {
                    *immediate = None;
                }
                let frame = outbound.segment(&mut bytes, segment);
                bytes.extend(payload);
                frame.close(&mut bytes);
            }
        }
    }
    bytes
}

fn frames(bytes: &[u8], crc: bool) -> Option<()> {
    let frames = read_frames(bytes, crc, true);
    frames.first()?;
    assert!(frames.iter().filter_map(|(frame, _)| frame.ticket).is_sorted());
    let is_control = |frame: &Frame| matches!(frame.content, Content::Message(Message::Control(_)));
    let standard = frames.iter().take_while(|(frame, _)| !is_control(frame)).count();
    assert_eq!(read_frames(bytes, crc, false), frames[..standard]);
    for (frame, _) in &frames {
        if let Content::Message(Message::Terminate(why)) = frame.content {
            assert!(!why.to_string().is_empty());
        }
    }

    let contents = || frames.iter().map(|&(frame, payload)| (frame.content, payload));
    assert_eq!(read_frames(&write_frames(contents(), false), false, true), frames);
    let mut guarded = write_frames(contents(), true);
    assert_eq!(read_frames(&guarded, true, true), frames);
    let spot = bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>() % guarded.len();
    guarded[spot] ^= 1 << (spot % 8);
    let survivors = read_frames(&guarded, true, true);
    assert!(survivors.len() < frames.len() && frames.starts_with(&survivors));
    Some(())
}

fn conversation(crc: bool) -> Vec<u8> {
    let at = Place { key: 0x1234, addr: 1 << 40 };
    let send = |offset| Destination::Receive { offset, solicited: true, immediate: None };
    let segments = [
        (Destination::Write(at), true),
        (send(0), false),
        (Destination::Response(at), true),
        (send(5), true),
    ];
    let segments = segments
        .map(|(destination, last)| Content::Segment(Segment { destination, len: 5, last }, 0));
    let messages = [
        Message::Read { sink: at, len: 9, source: at },
        Message::Immediate { value: 1, len: 5, solicited: false },
        Message::Atomic { id: 1, at, operation: Atomic::FetchAdd(1) },
        Message::Atomic { id: 2, at, operation: Atomic::CompareSwap { expected: 1, new: 2 } },
        Message::AtomicResult { id: 1, old: 3 },
        Message::Control(Control::Hello { version: 1, lanes: 2, stall_ms: 10_000 }),
        Message::Control(Control::Fence { ticket: 9 }),
        Message::Control(Control::SendImmediate(4)),
        Message::Terminate(Violation::Crc.into()),
    ];
    let contents = segments.into_iter().chain(messages.map(Content::Message)).chain(segments);
    write_frames(contents.map(|content| (content, &b"bytes"[..])), crc)
}

fn join(bytes: &[u8]) -> Option<()> {
    round_trip(bytes, 33, Join::parse, |join| Join::encode(join.secret, join.lane)).map(drop)
}

fn encode_batch(batch: &Batch) -> Vec<u8> {
    let mut bytes = Vec::new();
    batch.encode(&mut bytes);
    bytes
}

#[derive(Default)]
struct Lane {
    runs: VecDeque<Run>,
    order: LaneOrder,
    /// What the first run has been told to wait for.
    needs: Option<u64>,
    waits: bool,
    /// Every run that has started, in place of `order`'s bookkeeping.
    started: Vec<Run>,
}

/// The input is heads of batches, which the lanes get in turn.
fn lanes(mut bytes: &[u8]) -> Option<()> {
    let mut lanes: [Lane; LANES] = Default::default();
    for lane in (0..LANES).cycle() {
        let head = round_trip(bytes, 8 + 36 * MAX_RUNS, Batch::parse, encode_batch);
        let Some((batch, used)) = head else { break };
        assert!(batch.payload_len() <= MAX_BATCH);
        assert!(batch.compressed_len.is_none_or(|len| len <= batch.payload_len()));
        assert!(batch.runs.iter().all(|run| run.len <= STRIPE && run.held <= TAIL.min(run.len)));
        lanes[lane].runs.extend(batch.runs);
        bytes = &bytes[used..];
    }
    lanes[0].runs.front()?;

    let (mut sequencer, mut stored) = (Sequencer::new(LANES), 0);
    sequencer.end(0);
    // The last lane goes first, so that tickets come out of order.
    while let Some(index) = lanes.iter().rposition(|lane| !lane.waits && !lane.runs.is_empty()) {
        let lane = &mut lanes[index];
        let run = lane.runs[0];
        let needs = lane.needs.or_else(|| lane.order.admit(&run, sequencer.next()).ok())?;
        lane.waits = !sequencer.reach(1 + index, needs);
        lane.needs = lane.waits.then_some(needs);
        if lane.waits {
            assert!(stored < needs && needs <= run.ticket);
            continue;
        }
        // No region reaches past the end of the address space.
        let end = run.to.addr.checked_add(run.len as u64)?;
        assert!(run.after <= stored && run.ticket < stored + WINDOW);
        for earlier in lane.started.iter().filter(|run| run.ticket >= stored && run.held > 0) {
            let tail_end = earlier.to.addr + earlier.len as u64;
            let apart = tail_end <= run.to.addr || end <= tail_end - earlier.held as u64;
            assert!(apart, "{run:?} overtakes the tail of {earlier:?}");
        }
        lane.started.extend(lane.runs.pop_front());
        if run.last {
            let store = |ticket| {
                assert_eq!(ticket, stored);
                stored += 1;
                Ok::<_, Violation>(())
            };
            let woken = sequencer.finish(run.ticket, run.ticket, store).ok()?;
            for (index, lane) in lanes.iter_mut().enumerate() {
                let is_due = lane.waits && lane.needs <= Some(stored);
                assert_eq!(woken & 2 << index != 0, is_due);
                lane.waits &= !is_due;
            }
        }
    }
    (0..LANES).filter(|&index| !lanes[index].waits).for_each(|index| sequencer.end(1 + index));
    assert_eq!((sequencer.next(), sequencer.outcome()), (stored, Some(Ok(()))));
    Some(())
}

fn batches() -> Vec<Vec<u8>> {
    let batch = |ticket: u64| {
        let to = Place { key: 1, addr: ticket % LANES as u64 * STRIPE as u64 };
        let zeros =
            Run { ticket, after: ticket / 4, to, len: 4096, held: 0, zero: true, last: false };
        let data = Run { to: to.offset(4096), held: TAIL, zero: false, last: true, ..zeros };
        encode_batch(&Batch { runs: vec![zeros, data], compressed_len: Some(100) })
    };
    vec![batch(0), (0..7).flat_map(batch).collect()]
}

/// An envelope, and what is in it unless that is compressed.
fn envelope(bytes: &[u8]) -> Option<()> {
    let (Item::Envelope(envelope), used) = feed(bytes, 64 << 10, |bytes| Item::parse(bytes, 2))?
    else {
        return None;
    };
    assert!(!matches!(Item::parse(bytes, 1), Ok(Parsed::Done(..))), "version 1 has no envelopes");
    for len in 0..used.min(64) {
        assert!(
            matches!(Item::parse(&bytes[..len], 2), Ok(Parsed::Need(_))),
            "{len} bytes are refused"
        );
    }
    let mut again = Vec::new();
    envelope.encode(&mut again);
    assert_eq!(Item::parse(&again, 2), Ok(Parsed::Done(Item::Envelope(envelope.clone()), used)));
    if envelope.kind == envelope::Kind::Digests {
        let (mut rest, mut again) = (&envelope.body[..], Vec::new());
        while !rest.is_empty() {
            let digests = envelope::take_digests(&mut rest, PAGE).ok()?;
            envelope::put_digests(
                &mut again,
                (!digests.is_empty()).then(|| digests.iter().copied()),
            );
        }
        assert_eq!(again, envelope.body);
    } else {
        let batch = envelope::parse_relative_head(envelope.body).ok()?;
        assert!(batch.runs.len() <= MAX_RUNS && batch.payload_len() <= MAX_BATCH);
        assert_eq!(envelope::parse_relative_head(envelope::relative_head(&batch)), Ok(batch));
    }
    Some(())
}

fn envelopes() -> Vec<Vec<u8>> {
    let Ok(Parsed::Done(batch, _)) = Batch::parse(&batches()[0]) else { unreachable!() };
    let (head, digests) = (envelope::relative_head(&batch), [&[0, 1][..], &[7; 128]].concat());
    let bodies = [
        (envelope::Kind::Head, head.clone()),
        (envelope::Kind::Query, head),
        (envelope::Kind::Digests, digests),
        (envelope::Kind::Digests, vec![0]),
    ];
    let encode = |(kind, body)| {
        let mut bytes = Vec::new();
        Envelope { kind, unpacked_len: None, unchanged_bytes: 9, body }.encode(&mut bytes);
        bytes
    };
    bodies.map(encode).into()
}

fn gid(bytes: &[u8]) -> Option<()> {
    let (token, addr) = decode_gid(bytes.try_into().ok()?)?;
    assert_eq!(encode_gid(token, addr), bytes);
    Some(())
}

fn introduction(bytes: &[u8]) -> Option<()> {
    assert_eq!(Introduction::parse(bytes)?.encode(), bytes);
    Some(())
}

fn introductions() -> Vec<Vec<u8>> {
    vec![
        Introduction { from: QueuePairName::new([1; 9], 1), to: QueuePairName::new([2; 9], 2) }
            .encode(),
    ]
}

/// A question and then a list of blocks. Zeros never go outside the block that is asked about.
fn qemu(bytes: &[u8]) -> Option<()> {
    let (question, list) = bytes.split_at_checked(QUESTION_LEN)?;
    let answer = Blocks::parse(list)?.answer(question)?;
    assert_eq!(Kind::of(list), Kind::Blocks);
    if let Some((to, len)) = answer.zeros {
        let word =
            |bytes: &[u8], at: usize| u64::from_be_bytes(*bytes[at..].first_chunk().unwrap());
        let block = &list[16 + 32 * usize::try_from(word(question, 16)).unwrap()..];
        assert_eq!(u64::from(to.key), word(block, 24) >> 32);
        assert!(to.addr - word(block, 0) + len as u64 <= word(block, 16));
    }
    Some(())
}

fn questions() -> Vec<Vec<u8>> {
    let list = [64 << 32 | 5, 1 << 32, 0x7000, 0, 0x4000, 7 << 32, 0xf000, 0x4000, 0x2000, 8 << 32];
    let questions = [[24 << 32 | 6, 1 << 32, 1, 0x5000, 0x1000], [24 << 32 | 7, 1 << 32, 9, 0, 0]];
    let bytes = |question: [u64; 5]| question.into_iter().chain(list).flat_map(u64::to_be_bytes);
    questions.map(|question| bytes(question).collect()).into()
}
