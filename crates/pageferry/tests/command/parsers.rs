//! The parsers of arguments and of QEMU's output, on seeded random input.

use pageferry::input::{self, Address, QmpAddress};
use pageferry::lab::Mix;
use pageferry::migrate::parse_ram_blocks;
use pageferry::qmp::Message;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Text made of `pieces`, which gets further into a parser than random characters do.
fn made_of(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    let known = prop::sample::select(pieces).prop_map(str::to_owned);
    let piece = prop_oneof![9 => known, 1 => any::<char>().prop_map(String::from)];
    prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

const HUGE: &str = "18446744073709551615";
const QUANTITY: &[&str] = &[
    "0", "1", "9", HUGE, ".", " ", "-", ":", "e", "G", "m", "i", "b", "B", "bit", "/s", "ps", "s",
    "h", "µ",
];
const ADDRESS: &[&str] =
    &["rdma:", "unix:", "//", "[", "]", ":", "::1", "%", "host", "4444", ",", "=", " "];
const OPENING: &[&str] =
    &["", r#"{"return":"#, r#"{"event":"A","timestamp":{"microseconds":1000000,"seconds":"#];
const JSON: &[&str] =
    &["{", "}", "}}", "[", "]", ",", ":", "\"", r#""id""#, "1", HUGE, "null", "\r\n"];
const TABLE: &[&str] = &["ram ", "4 KiB ", "0x10 0x10 ", "0x", "0xf ", HUGE, "\r\n"];

fn seeded() -> Config {
    Config {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn quantities_are_positive_or_refused(text in made_of(QUANTITY)) {
        prop_assert_ne!(input::rate(&text), Ok(0));
        prop_assert!(!input::duration(&text).is_ok_and(|span| span.is_zero()));
        prop_assert_eq!(input::size(&text).ok(), input::size(&text.to_ascii_uppercase()).ok());
        prop_assert_ne!(text.parse(), Ok(Mix { zero: 0, files: 0, random: 0 }));
    }

    #[test]
    fn an_accepted_address_is_safe_in_a_uri(text in made_of(ADDRESS)) {
        if let Ok(address) = text.parse::<Address>() {
            prop_assert!(!address.to_string().contains([',', '=', ' ', '/']));
            prop_assert_eq!(address.to_string().parse(), Ok(address));
        }
        prop_assert_ne!(text.parse(), Ok(QmpAddress::Unix("".into())));
    }

    #[test]
    fn a_message_is_read_from_within_its_length(start in prop::sample::select(OPENING), rest in made_of(JSON)) {
        let bytes = [start, &rest].concat().into_bytes();
        if let Ok(Some((message, length))) = Message::parse(&bytes) {
            prop_assert_eq!(Message::parse(&bytes[..length]), Ok(Some((message, length))));
        }
    }

    #[test]
    fn a_table_has_no_more_blocks_than_lines(text in made_of(TABLE)) {
        prop_assert!(parse_ram_blocks(&text).len() <= text.lines().count());
    }
}
