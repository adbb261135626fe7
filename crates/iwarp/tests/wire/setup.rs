//! The MPA request and reply.

use pageferry_iwarp::Parsed;
use pageferry_iwarp::setup::{Enhanced, Invitation, Ready, Reply, Request, Terms, Verdict};

fn terms(inbound_reads: u16, outbound_reads: u16, ready: Option<Ready>) -> Terms {
    let enhanced = Some(Enhanced { inbound_reads, outbound_reads, ready });
    Terms { crc: false, enhanced, private_data: b"hi".to_vec() }
}

#[test]
fn a_request_has_the_bytes_of_rfc_6581() {
    let request = Request {
        terms: terms(2, 3, Some(Ready::Write)),
        offer: pageferry_iwarp::setup::Offer::None,
    };
    let bytes = b"MPA ID Req Frame\x10\x02\x00\x06\x80\x02\x80\x03hi";
    assert_eq!(request.encode(), bytes);
    assert_eq!(Request::parse(bytes), Ok(Parsed::Done(request, bytes.len())));
}

#[test]
fn every_verdict_arrives_and_asks_for_no_byte_too_many() {
    let invitation = Invitation { version: 1, lanes: 4, secret: [7; 16] };
    for verdict in
        [Verdict::Standard, Verdict::Extended(invitation), Verdict::Rejected, Verdict::KeyAtOneEnd]
    {
        let reply = Reply { terms: terms(1, 1, Some(Ready::Read)), verdict };
        let bytes = reply.encode();
        for len in 0..bytes.len() {
            assert!(
                matches!(Reply::parse(&bytes[..len]), Ok(Parsed::Need(need)) if need > len && need <= bytes.len())
            );
        }
        assert_eq!(Reply::parse(&bytes), Ok(Parsed::Done(reply, bytes.len())));
    }
}

#[test]
fn an_echo_of_the_offer_is_no_acceptance() {
    for reserved in [0x01, 0x03, 0x0f] {
        let mut bytes = Reply { terms: terms(1, 1, None), verdict: Verdict::Standard }.encode();
        bytes[16] |= reserved;
        assert!(matches!(
            Reply::parse(&bytes),
            Ok(Parsed::Done(Reply { verdict: Verdict::Standard, .. }, _))
        ));
    }
}

#[test]
fn an_answer_mirrors_the_request() {
    assert_eq!(
        terms(4, 8, Some(Ready::Read)).answer(false, 16, 16, b"hi"),
        terms(16, 4, Some(Ready::Read))
    );
    assert_eq!(
        terms(0x3fff, 0x3fff, None).answer(false, 16, 16, b"hi"),
        terms(0x3fff, 0x3fff, None)
    );
    let revision_1 = Terms { crc: true, ..Terms::default() };
    assert_eq!(revision_1.answer(false, 16, 16, b""), revision_1);
}

#[test]
fn strangers_markers_and_bad_lengths_are_refused() {
    for bytes in [
        &b"GET"[..],
        b"MPA ID Rep",
        b"MPA ID Req Frame\x80\x01\x00\x00",
        b"MPA ID Req Frame\x00\x03\x00\x00",
        b"MPA ID Req Frame\x00\x01\x02\x01",
        b"MPA ID Req Frame\x10\x02\x00\x01x",
    ] {
        assert!(Request::parse(bytes).is_err(), "{bytes:?}");
    }
}
