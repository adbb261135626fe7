//! Gives libFuzzer the checks that the tests make of every parser.
//!
//! A fuzzer covers one group of parsers, and the first byte of an input picks one of them.

#[path = "../../crates/pageferry/tests/command/parsers/mod.rs"]
mod parsers;

use std::fs;
use std::path::Path;

use self::parsers::{GROUPS, Parser};

fn parsers(group: &str) -> &'static [Parser] {
    GROUPS.iter().find(|(name, _)| *name == group).expect("a group of parsers").1
}

/// Adds the seeds to the group's corpus.
pub fn sow(group: &str) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(group);
    fs::create_dir_all(&corpus).expect("a folder for the corpus");
    for (choice, parser) in (0..).zip(parsers(group)) {
        for (number, seed) in (parser.seeds)().iter().enumerate() {
            let path = corpus.join(format!("seed-{choice}-{number}"));
            fs::write(path, [&[choice], &seed[..]].concat()).expect("a writable corpus");
        }
    }
}

/// Panics if a parser of the group is wrong about `input`.
pub fn check(group: &str, input: &[u8]) {
    let parsers = parsers(group);
    if let Some((&choice, bytes)) = input.split_first() {
        (parsers[usize::from(choice) % parsers.len()].check)(bytes);
    }
}
