//! Receive credits.

use pageferry_iwarp::credit::{Credits, Grants, Spend};

#[test]
fn a_starved_sender_asks_once_and_is_then_served_at_once() {
    let (mut credits, mut grants) = (Credits::default(), Grants::default());
    grants.post(1);
    assert!(!grants.are_due(), "a single credit waits for a ride");
    assert_eq!([credits.spend(), credits.spend()], [Spend::Ask, Spend::Wait]);
    grants.want();
    assert!(grants.are_due());
    credits.add(grants.announce().unwrap());
    assert_eq!([credits.spend(), credits.spend()], [Spend::Granted, Spend::Ask]);
    grants.consume();
    grants.post(1);
    assert!(grants.are_due());
}

#[test]
fn a_stream_gets_credits_in_batches_before_it_runs_out() {
    let (mut credits, mut grants, mut packets) = (Credits::default(), Grants::default(), 0);
    grants.post(512);
    for _ in 0..10_000 {
        if grants.are_due() {
            credits.add(grants.announce().unwrap());
            packets += 1;
        }
        assert_eq!(credits.spend(), Spend::Granted);
        grants.consume();
        grants.post(1);
    }
    assert_eq!(packets, 40);
}

#[test]
fn an_empty_credit_does_not_make_a_sender_ask_again() {
    let mut credits = Credits::default();
    assert_eq!(credits.spend(), Spend::Ask);
    credits.add(0);
    assert_eq!(credits.spend(), Spend::Wait);
}
