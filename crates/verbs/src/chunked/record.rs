//! What a writer and a target say to each other.
//!
//! A message is a sequence of records. Each is a tag byte, little-endian 64-bit words, and for
//! some as many bytes as the last word says.

use std::ops::Range;

use super::{ChunkError, Result};
use crate::{DeviceAddr, RemoteAddr, RemoteKey};

const VERSION: u32 = 1;
/// The most that a record takes besides its bytes, an offer apart.
pub(super) const OVERHEAD: usize = 1 + 4 * size_of::<u64>();

/// A piece of one of the memories.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Chunk {
    /// Which memory.
    pub part: usize,
    /// Which of its chunks.
    pub index: usize,
}

/// What one end has, wants and can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The length of each memory.
    pub lens: Vec<usize>,
    /// The largest page behind them.
    pub page_len: u64,
    /// The device's largest region.
    pub max_region_len: u64,
    /// Regions that may be registered at once.
    pub max_regions: u64,
    /// Bytes that may be registered at once.
    pub budget: u64,
    /// Whether it insists on registering everything first.
    pub pin_all: bool,
    /// Whether it prefers registering on first use.
    pub lazy: bool,
    /// Whether it is a target whose memory is all zero.
    pub zeroed: bool,
}

/// One statement of the [protocol](super). It is public for fuzzers and analysers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Record<'a> {
    /// The first record of either end.
    Offer(Offer),
    /// Asks the target to register a chunk.
    Register(Chunk),
    /// Says where the chunk is.
    Grant(Chunk, RemoteAddr),
    /// The writer has dropped the chunk's key.
    Release(Chunk),
    /// Makes a range of memory `part` read as zeros.
    Zero { part: usize, range: Range<usize> },
    /// Stores bytes in memory `part`.
    Copy { part: usize, offset: usize, bytes: &'a [u8] },
    /// Asks for `Synced`.
    Sync,
    /// Everything before the `Sync` is in place.
    Synced,
    /// A message of the program's own.
    Note(&'a [u8]),
}

impl<'a> Record<'a> {
    /// The first record of `bytes`, and what follows it.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let mut input = Input(bytes);
        let record = match input.bytes(1)?[0] {
            0 => Self::Offer(input.offer()?),
            1 => Self::Register(input.chunk()?),
            2 => {
                let chunk = input.chunk()?;
                let addr = DeviceAddr(input.word()?);
                Self::Grant(chunk, RemoteAddr { addr, key: RemoteKey(input.word()?) })
            }
            3 => Self::Release(input.chunk()?),
            4 => Self::Zero { part: input.word()?, range: input.word()?..input.word()? },
            5 => Self::Copy { part: input.word()?, offset: input.word()?, bytes: input.counted()? },
            6 => Self::Sync,
            7 => Self::Synced,
            8 => Self::Note(input.counted()?),
            _ => return Err(MALFORMED),
        };
        Ok((record, input.0))
    }

    /// Appends the record to `message`.
    pub fn append_to(&self, message: &mut Vec<u8>) {
        let wide = |value: &usize| *value as u64;
        let mut put = |tag, words: &[u64], bytes: &[u8]| {
            message.push(tag);
            words.iter().for_each(|word| message.extend(word.to_le_bytes()));
            message.extend_from_slice(bytes);
        };
        match self {
            Self::Offer(offer) => {
                let Offer { page_len, max_region_len, max_regions, budget, .. } = *offer;
                let mut words = vec![VERSION.into(), page_len, max_region_len, max_regions, budget];
                words.extend([offer.pin_all, offer.lazy, offer.zeroed].map(u64::from));
                words.extend([offer.lens.len()].iter().chain(&offer.lens).map(wide));
                put(0, &words, &[]);
            }
            Self::Register(Chunk { part, index }) => put(1, &[part, index].map(wide), &[]),
            Self::Grant(Chunk { part, index }, at) => {
                put(2, &[wide(part), wide(index), at.addr.0, at.key.0.into()], &[]);
            }
            Self::Release(Chunk { part, index }) => put(3, &[part, index].map(wide), &[]),
            Self::Zero { part, range } => put(4, &[part, &range.start, &range.end].map(wide), &[]),
            Self::Copy { part, offset, bytes } => {
                put(5, &[part, offset, &bytes.len()].map(wide), bytes);
            }
            Self::Sync => put(6, &[], &[]),
            Self::Synced => put(7, &[], &[]),
            Self::Note(bytes) => put(8, &[wide(&bytes.len())], bytes),
        }
    }

    /// The bytes that follow its words.
    pub(super) fn payload(&self) -> &[u8] {
        if let Self::Copy { bytes, .. } | Self::Note(bytes) = self { bytes } else { &[] }
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut message = Vec::new();
        self.append_to(&mut message);
        message
    }
}

const MALFORMED: ChunkError = ChunkError::Protocol("a malformed record");

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(MALFORMED)
    }

    fn word<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let bytes = self.bytes(size_of::<u64>())?.try_into().map_err(|_| MALFORMED)?;
        u64::from_le_bytes(bytes).try_into().map_err(|_| MALFORMED)
    }

    fn counted(&mut self) -> Result<&'a [u8]> {
        let len = self.word()?;
        self.bytes(len)
    }

    fn chunk(&mut self) -> Result<Chunk> {
        Ok(Chunk { part: self.word()?, index: self.word()? })
    }

    fn offer(&mut self) -> Result<Offer> {
        let version: u32 = self.word()?;
        if version != VERSION {
            return Err(ChunkError::Versions(version.min(VERSION), version.max(VERSION)));
        }
        Ok(Offer {
            page_len: self.word()?,
            max_region_len: self.word()?,
            max_regions: self.word()?,
            budget: self.word()?,
            pin_all: self.word::<u64>()? != 0,
            lazy: self.word::<u64>()? != 0,
            zeroed: self.word::<u64>()? != 0,
            lens: (0..self.word::<u64>()?).map(|_| self.word()).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Terms;
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_survives_a_round_trip_and_no_part_of_it_parses(
            tag in 0..10_u8,
            words in prop::collection::vec(prop_oneof![4 => 0..3_u64, 1 => any::<u64>()], 0..13),
        ) {
            let words = words.iter().flat_map(|word| word.to_le_bytes());
            let bytes: Vec<u8> = [tag].into_iter().chain(words).collect();
            if let Ok((record, rest)) = Record::parse(&bytes) {
                let again = record.to_bytes();
                prop_assert_eq!(again.len() + rest.len(), bytes.len());
                prop_assert!(Record::parse(&again[..again.len() - 1]).is_err());
                prop_assert_eq!(&Record::parse(&again).unwrap().0, &record);
                if let Record::Offer(offer) = record && let Ok(terms) = Terms::agree(&offer, &offer) {
                    prop_assert!(terms.slots > 0 && terms.chunk_len.is_power_of_two());
                }
            }
        }
    }

    #[test]
    fn another_version_is_refused_by_name() {
        let refusal = Record::parse(&[0, 9, 0, 0, 0, 0, 0, 0, 0]).unwrap_err();
        assert!(refusal.to_string().contains("versions 1 and 9"));
    }
}
