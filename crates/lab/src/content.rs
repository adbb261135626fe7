//! What a test guest's RAM is filled with.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

use pageferry_units::input::UsageError;
use serde::Serialize;

use super::guest::{PAGE, WORKING_SET_START};

/// The longest run of one kind of content.
const LONGEST_RUN: usize = 2 << 20;

/// A guest's memory above the first MiB.
#[derive(Debug)]
pub enum Content {
    /// Runs of 4 KiB to 2 MiB, each of one kind.
    Mixed {
        /// The weights of the kinds.
        mix: Mix,
        /// The same seed gives the same content.
        seed: u64,
        /// Supplies the compressible runs.
        file: Vec<u8>,
    },
    /// A dump of a guest's RAM, which is as long as the guest.
    Image(File),
}

impl Content {
    /// Content by `mix`, whose files are pieces of `program`.
    pub(super) fn mixed(mix: Mix, seed: u64, program: &[u8]) -> Self {
        // Over a third of QEMU's program is zero pages, which would skew the weights.
        let pages: Vec<_> =
            program.as_chunks().0.iter().filter(|page| !is_zero(page)).copied().collect();
        Self::Mixed { mix, seed, file: pages.into_flattened() }
    }

    /// Calls `write` with the offset and bytes of each run that is not zero, in a guest of `size` bytes.
    pub fn pour(&self, size: u64, write: impl Fn(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let (mix, seed, file) = match self {
            Self::Mixed { mix, seed, file } => (mix, *seed, file),
            Self::Image(image) => return copy_data(image, size, write),
        };
        let [zero, files, random] = [mix.zero, mix.files, mix.random].map(u32::from);
        let (mut dice, mut noise, mut offset) =
            (fastrand::Rng::with_seed(seed), vec![0; LONGEST_RUN], WORKING_SET_START);
        while offset < size {
            let run = (PAGE << dice.u32(0..10)).min(size - offset);
            let length = usize::try_from(run).unwrap_or(LONGEST_RUN);
            match dice.u32(0..zero + files + random) {
                kind if kind < zero => {}
                kind if kind < zero + files && length <= file.len() => {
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

fn is_zero(page: &[u8; 4096]) -> bool {
    *page == [0; 4096]
}

fn copy_data(
    image: &File,
    size: u64,
    write: impl Fn(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut piece = vec![0; 1 << 20];
    for mut offset in (WORKING_SET_START..size).step_by(piece.len()) {
        image.read_exact_at(&mut piece, offset)?;
        for run in piece.as_chunks().0.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
            if !is_zero(&run[0]) {
                write(offset, run.as_flattened())?;
            }
            offset += size_of_val(run) as u64;
        }
    }
    Ok(())
}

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
