//! Frames against known bytes, through both halves, and with every rule broken once.

use pageferry_iwarp::{
    Atomic, Content, Control, Destination, Frame, Inbound, Message, Outbound, Parsed, Place,
    Segment, Termination, Violation,
};
use proptest::prelude::*;

fn segment(
    outbound: &mut Outbound,
    destination: Destination,
    payload: &[u8],
    last: bool,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    let frame = outbound.segment(&mut bytes, Segment { destination, len: payload.len(), last });
    bytes.extend(payload);
    frame.close(&mut bytes);
    bytes
}

fn send(offset: usize) -> Destination {
    Destination::Receive { offset, solicited: false, immediate: None }
}

fn message(outbound: &mut Outbound, message: Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    outbound.message(&mut bytes, &message);
    bytes
}

/// Gives the parser only what it asks for, and returns each frame with its payload.
fn parse_all(inbound: &mut Inbound, mut bytes: &[u8]) -> Result<Vec<(Frame, Vec<u8>)>, Violation> {
    let (mut frames, mut shown) = (Vec::new(), 0);
    while !bytes.is_empty() {
        match inbound.parse(&bytes[..shown])? {
            Parsed::Need(len) => shown = len,
            Parsed::Done(frame, used) => {
                let (len, trailer) = match frame.content {
                    Content::Segment(segment, trailer) => (segment.len, trailer),
                    Content::Message(_) => (0, 0),
                };
                frames.push((frame, bytes[used..][..len].to_vec()));
                (bytes, shown) = (&bytes[used + len + trailer..], 0);
            }
        }
    }
    Ok(frames)
}

/// Wireshark decodes these, and finds their CRCs good.
#[test]
fn frames_have_the_bytes_of_the_rfcs() {
    let outbound = &mut Outbound::new(true);
    let words = |bytes: Vec<u8>| {
        bytes
            .chunks(4)
            .map(|word| format!("{:08x}", u32::from_be_bytes(word.try_into().unwrap())))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        words(segment(outbound, send(0), b"hello", true)),
        "00174143 00000000 00000000 00000001 00000000 68656c6c 6f000000 b990b10c"
    );
    assert_eq!(
        words(segment(
            outbound,
            Destination::Write(Place { key: 0x100, addr: 0x1000 }),
            b"abcd",
            true
        )),
        "0012c140 00000100 00000000 00001000 61626364 cc0174ff"
    );
    assert_eq!(
        words(message(outbound, Message::Terminate(Termination([0x12, 2])))),
        "00164147 00000000 00000002 00000001 00000000 12020000 48620304"
    );
}

#[test]
fn a_control_frame_has_its_stated_length() {
    assert_eq!(message(&mut Outbound::new(false), Message::Control(Control::Want)).len(), 40);
}

fn any_message() -> impl Strategy<Value = Message> {
    let place = || any::<(u32, u64)>().prop_map(|(key, addr)| Place { key, addr });
    let atomic = prop_oneof![
        any::<u64>().prop_map(Atomic::FetchAdd),
        any::<(u64, u64)>().prop_map(|(expected, new)| Atomic::CompareSwap { expected, new }),
    ];
    prop_oneof![
        (place(), any::<u32>(), place()).prop_map(|(sink, len, source)| Message::Read {
            sink,
            len,
            source
        }),
        any::<(u32, u32, bool)>().prop_map(|(value, len, solicited)| Message::Immediate {
            value,
            len,
            solicited
        }),
        (any::<u32>(), place(), atomic).prop_map(|(id, at, operation)| Message::Atomic {
            id,
            at,
            operation
        }),
        any::<(u32, u64)>().prop_map(|(id, old)| Message::AtomicResult { id, old }),
        any::<u32>().prop_map(|count| Message::Control(Control::Credit(count))),
        any::<u64>().prop_map(|tickets| Message::Control(Control::Heartbeat { tickets })),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn messages_arrive_as_they_were_sent(crc: bool, sent in prop::collection::vec(any_message(), 1..20)) {
        let outbound = &mut Outbound::new(crc);
        let bytes: Vec<u8> = sent.iter().flat_map(|&one| message(outbound, one)).collect();
        let got = parse_all(&mut Inbound::new(crc, true), &bytes)?;
        let expected: Vec<_> = sent.into_iter().map(Content::Message).collect();
        prop_assert_eq!(got.iter().map(|(frame, _)| frame.content).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_crc_catches_any_flipped_bit(payload in prop::collection::vec(any::<u8>(), 0..100), at: prop::sample::Index, bit in 0..8u8) {
        let mut bytes = segment(&mut Outbound::new(true), send(0), &payload, true);
        let at = at.index(bytes.len());
        bytes[at] ^= 1u8 << bit;
        prop_assert!(!matches!(Inbound::new(true, true).parse(&bytes), Ok(Parsed::Done(..))));
    }
}

#[test]
fn a_request_keeps_its_ticket_over_all_its_segments() {
    let outbound = &mut Outbound::new(false);
    let with_immediate =
        |offset| Destination::Receive { offset, solicited: true, immediate: Some(7) };
    let mut bytes = segment(outbound, send(0), b"", true);
    outbound.take_turn(&mut bytes, 40);
    bytes.extend(segment(outbound, with_immediate(0), b"ab", false));
    bytes.extend(segment(outbound, Destination::Response(Place { key: 1, addr: 0 }), b"x", true));
    bytes.extend(segment(outbound, with_immediate(2), b"c", true));
    outbound.take_turn(&mut bytes, 41);
    bytes.extend(segment(outbound, send(0), b"d", true));

    let frames = parse_all(&mut Inbound::new(false, true), &bytes).unwrap();
    let segments = frames.iter().filter_map(|(frame, payload)| match frame.content {
        Content::Segment(segment, _) => Some((frame.ticket, segment.destination, &payload[..])),
        Content::Message(_) => None,
    });
    let expected: [(_, _, &[u8]); 5] = [
        (Some(0), send(0), b""),
        (Some(40), with_immediate(0), b"ab"),
        (None, Destination::Response(Place { key: 1, addr: 0 }), b"x"),
        (Some(40), with_immediate(2), b"c"),
        (Some(41), send(0), b"d"),
    ];
    assert_eq!(segments.collect::<Vec<_>>(), expected);
}

#[test]
fn each_broken_rule_is_named() {
    let good = segment(&mut Outbound::new(false), send(0), b"abcd", true);
    for (at, value, violation) in [
        (2, 0x42, Violation::Version),
        (3, 0x83, Violation::Version),
        (3, 0x4c, Violation::Opcode),
        (2, 0xc1, Violation::Opcode),
        (11, 1, Violation::Queue),
        (15, 2, Violation::Sequence),
        (19, 4, Violation::Offset),
        (1, 3, Violation::Malformed("a message has the wrong length")),
    ] {
        let mut bytes = good.clone();
        bytes[at] = value;
        assert_eq!(Inbound::new(false, true).parse(&bytes), Err(violation), "byte {at}");
    }
}

#[test]
fn a_standard_stream_takes_no_control_message() {
    let bytes = message(&mut Outbound::new(false), Message::Control(Control::Want));
    assert_eq!(Inbound::new(false, false).parse(&bytes), Err(Violation::Opcode));
}

#[test]
fn a_fence_cannot_go_back() {
    let outbound = &mut Outbound::new(false);
    let bytes = [9, 8]
        .map(|ticket| message(outbound, Message::Control(Control::Fence { ticket })))
        .concat();
    assert_eq!(parse_all(&mut Inbound::new(false, true), &bytes), Err(Violation::Sequence));
}
