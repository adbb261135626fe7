//! What the two hosts say to each other, over a chunked transfer.
//!
//! ```text
//! source                               destination
//!   Hello              ───────▶        checks the version and the layout
//!                      ◀───────          Welcome
//!   memory, in rounds  ═══════▶
//!   pauses the guest
//!   the last pages     ═══════▶
//!   State              ───────▶        loads it
//!                      ◀───────          Loaded
//!   Commit             ───────▶        resumes the guest
//!                      ◀───────          Running
//! ```
//!
//! A guest that was paused before gets `PausedState` in place of `State`, and is not resumed.
//!
//! A message is a tag byte and its fields; numbers are little-endian. `Hello` starts with the
//! version, and unlike versions refuse each other. An end that gives up aborts the channel with
//! its reason, but only when it is sure that the guest stays on the source.

use vm_memory::GuestAddress;

use crate::GuestRange;
use crate::error::{Error, Result};

const VERSION: u32 = 1;

/// One message of the migration protocol. It is public for fuzzers and analysers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Message<'a> {
    /// The source's regions, and what its VMM wants the destination's to know.
    Hello { layout: Vec<GuestRange>, description: &'a [u8] },
    /// The destination takes the guest.
    Welcome,
    /// The paused guest's processors and devices. All its memory is in place.
    State(&'a [u8]),
    /// The same, of a guest that was paused before and is not to be resumed.
    PausedState(&'a [u8]),
    /// The destination could run the guest.
    Loaded,
    /// The source gives the guest up.
    Commit,
    /// The guest runs at the destination.
    Running,
}

impl<'a> Message<'a> {
    /// The message in `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match bytes {
            [0, rest @ ..] => Self::parse_hello(rest),
            [1] => Ok(Self::Welcome),
            [2, state @ ..] => Ok(Self::State(state)),
            [3] => Ok(Self::Loaded),
            [4] => Ok(Self::Commit),
            [5] => Ok(Self::Running),
            [6, state @ ..] => Ok(Self::PausedState(state)),
            _ => Err(Error::Protocol),
        }
    }

    fn parse_hello(mut rest: &'a [u8]) -> Result<Self> {
        let version = u32::from_le_bytes(take(&mut rest)?);
        if version != VERSION {
            return Err(Error::Versions(version, VERSION));
        }
        let mut word = || take(&mut rest).map(u64::from_le_bytes);
        let layout = (0..word()?).map(|_| {
            let (start, len) = (word()?, word()?);
            let len = start.checked_add(len).and_then(|_| len.try_into().ok());
            Ok(GuestRange { start: GuestAddress(start), len: len.ok_or(Error::Protocol)? })
        });
        Ok(Self::Hello { layout: layout.collect::<Result<_>>()?, description: rest })
    }

    /// The bytes of the message.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Hello { layout, description } => {
                let regions = layout.iter().flat_map(|region| [region.start.0, region.len as u64]);
                let words = std::iter::once(layout.len() as u64).chain(regions);
                let words: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
                [&[0][..], &VERSION.to_le_bytes(), &words, description].concat()
            }
            Self::Welcome => vec![1],
            Self::State(state) => [&[2], *state].concat(),
            Self::Loaded => vec![3],
            Self::Commit => vec![4],
            Self::Running => vec![5],
            Self::PausedState(state) => [&[6], *state].concat(),
        }
    }

    /// Refuses `bytes` of a VMM's own that no message holds.
    pub(crate) fn check_len(what: &'static str, bytes: &[u8]) -> Result<()> {
        if bytes.len() < 64 << 20 { Ok(()) } else { Err(Error::TooLong { what, len: bytes.len() }) }
    }

    /// Fails unless `bytes` are this message.
    pub(crate) fn expect_in(&self, bytes: &[u8]) -> Result<()> {
        if Message::parse(bytes)? == *self { Ok(()) } else { Err(Error::Protocol) }
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk().ok_or(Error::Protocol)?;
    *bytes = rest;
    Ok(*first)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_hello_is_refused_or_means_what_it_says(
            damage in prop::collection::vec((0..48_usize, any::<u8>()), 0..3),
            len in 0..80_usize,
        ) {
            let layout = vec![GuestRange { start: GuestAddress(1 << 32), len: 4096 }; 2];
            let mut bytes = Message::Hello { layout, description: b"abc" }.to_bytes();
            let is_whole = damage.is_empty() && len >= bytes.len();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(len);
            match Message::parse(&bytes) {
                Ok(message) => prop_assert_eq!(message.to_bytes(), &bytes[..]),
                Err(_) => prop_assert!(!is_whole),
            }
        }
    }
}
