//! What happens to a Write's bytes on a lane. The link sees only an [`Encoder`] and a [`Decoder`].
//!
//! | stage | from version | leaves out |
//! |---|---|---|
//! | zeros, in `piece` | 1 | pages of zeros |
//! | `differences` | 2 | blocks that a migration's target holds already |
//! | `compression` | 1 | what zstd can, of the rest |

#[cfg_attr(not(feature = "compression"), path = "no_compression.rs")]
mod compression;
mod decoder;
mod differences;
mod encoder;
mod governor;
mod piece;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use pageferry_iwarp::envelope;
use pageferry_iwarp::lane::Secret;

pub(super) use self::compression::Compressor;
pub(super) use self::decoder::Decoder;
use self::differences::{Answers, Differences, Digester};
pub(super) use self::encoder::Encoder;
use self::encoder::Role;
use super::core::Terms;
use super::counters::Counters;

/// The stages of one lane, for the version that the two ends have agreed.
pub(super) fn for_lane(
    terms: Terms,
    is_initiator: bool,
    secret: &Secret,
    counters: &Arc<Counters>,
) -> (Encoder, Decoder) {
    let (Terms { version, lanes, .. }, answers) = (terms, Arc::<Answers>::default());
    // If both ends asked, each one's answers could be stuck behind Writes that wait for the other's.
    let role = match is_initiator {
        _ if version < envelope::FIRST_VERSION => Role::Neither,
        true => Role::Asks(Box::new(Differences::new(lanes, secret, answers.clone()))),
        false => Role::Answers(answers.clone()),
    };
    let digester = (!is_initiator).then(|| Digester::new(secret));
    let (counters, decompressor) = (counters.clone(), Default::default());
    let encoder = Encoder::new(lanes, version, role, counters.clone());
    (encoder, Decoder { version, digester, answers, counters, decompressor })
}
