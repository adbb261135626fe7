//! What a test guest's RAM is filled with.

use std::str::FromStr;

use serde::Serialize;

use super::guest::PAGE;
use crate::exit::UsageError;

/// The longest run of one kind of content.
const LONGEST_RUN: usize = 2 << 20;

/// The weights of the three kinds of content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Mix {
    /// Pages that were never written.
    pub zero: u16,
    /// Program code and data, which compress.
    pub files: u16,
    /// Bytes that do not compress.
    pub random: u16,
}

impl Mix {
    /// A third of each.
    pub const EVEN: Self = Self { zero: 1, files: 1, random: 1 };

    /// Calls `write` with the offset and bytes of each run, of 4 KiB to 2 MiB, that is not zero.
    ///
    /// `file` supplies the compressible runs. The same `seed` gives the same content.
    pub fn generate<E>(
        self,
        size: u64,
        file: &[u8],
        seed: u64,
        mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let [zero, files, random] = [self.zero, self.files, self.random].map(u32::from);
        let file = file.repeat(LONGEST_RUN.div_ceil(file.len().max(1)));
        let (mut dice, mut noise, mut offset) =
            (fastrand::Rng::with_seed(seed), vec![0; LONGEST_RUN], 0);
        while offset < size {
            let run = (PAGE << dice.u32(0..10)).min(size - offset);
            let length = usize::try_from(run).unwrap_or(LONGEST_RUN);
            match dice.u32(0..zero + files + random) {
                kind if kind < zero => {}
                kind if kind < zero + files && !file.is_empty() => {
                    write(offset, &file[dice.usize(0..=file.len() - length)..][..length])?;
                }
                _ => {
                    dice.fill(&mut noise[..length]);
                    write(offset, &noise[..length])?;
                }
            }
            offset += run;
        }
        Ok(())
    }
}

impl FromStr for Mix {
    type Err = UsageError;

    fn from_str(text: &str) -> Result<Self, UsageError> {
        let weights: Result<Vec<u16>, _> =
            text.split(':').map(|weight| weight.trim().parse()).collect();
        match weights.as_deref() {
            Ok(&[zero, files, random]) if zero | files | random != 0 => {
                Ok(Self { zero, files, random })
            }
            _ => Err(UsageError(format!(
                "{text:?} is not three weights ZERO:FILES:RANDOM, such as 1:1:1"
            ))),
        }
    }
}
