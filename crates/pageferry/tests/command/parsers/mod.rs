//! What must hold of each parser on any input. The tests here and the fuzzers in `fuzz/` share it.

mod files;
mod input;
mod messages;
mod qemu_stream;
mod tls;
mod wire;

/// The parsers of each fuzzer.
pub(crate) const GROUPS: [(&str, &[Parser]); 4] = [
    ("files", files::PARSERS),
    ("input", input::PARSERS),
    ("messages", messages::PARSERS),
    ("wire", wire::PARSERS),
];

pub(crate) struct Parser {
    /// Panics if the parser is wrong about the input. `None` if it refuses it.
    pub(crate) check: fn(&[u8]) -> Option<()>,
    /// Inputs that it accepts.
    pub(crate) seeds: fn() -> Vec<Vec<u8>>,
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect()
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use fastrand::Rng;

    use super::*;

    const CASES: usize = 5000;
    const EXTREMES: [&[u8]; 6] =
        [&[0; 8], &[0xff; 8], b"18446744073709551615", b"\r\n", b" ", "µ".as_bytes()];

    fn mutate(dice: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = seeds[dice.usize(..seeds.len())].clone();
        for _ in 0..dice.u8(1..4) {
            let other = &seeds[dice.usize(..seeds.len())];
            let new = match dice.u8(..4) {
                0 => &[dice.u8(..)][..],
                1 => &[dice.u8(..4)],
                2 => EXTREMES[dice.usize(..EXTREMES.len())],
                _ => &other[dice.usize(..other.len())..],
            };
            let at = dice.usize(..=bytes.len());
            let replaced = [new.len(), new.len(), 0, dice.usize(..=bytes.len())][dice.usize(..4)];
            bytes.splice(at..bytes.len().min(at + replaced), new.iter().copied());
        }
        bytes
    }

    #[test]
    fn every_parser_is_right_about_its_seeds_and_their_mutations() {
        for (group, parsers) in GROUPS {
            for (index, Parser { check, seeds }) in parsers.iter().enumerate() {
                let accepts = |input: &[u8]| {
                    let blame = |_| panic!("{group} {index} on b\"{}\"", input.escape_ascii());
                    catch_unwind(|| check(input).is_some()).unwrap_or_else(blame)
                };
                let (seeds, mut dice) = (seeds(), Rng::with_seed(1));
                for seed in &seeds {
                    assert!(accepts(seed), "{group} {index} refuses {}", seed.escape_ascii());
                }
                let accepted = (0..CASES).filter(|_| accepts(&mutate(&mut dice, &seeds))).count();
                assert!((1..CASES).contains(&accepted), "{group} {index} accepts {accepted}");
            }
        }
    }
}
