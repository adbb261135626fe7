//! Notices when two addresses of a domain lead to the same real memory.
//!
//! Lanes keep Writes to one address in order. That is the order of real memory only while each
//! byte has one address, so a domain with aliases gives up placing lanes side by side.

use std::collections::HashMap;
use std::ops::Range;

use pageferry_memory::{FileId, Memory};

use crate::DeviceAddr;

/// Beyond this many views, the domain is taken to have aliases.
const MAX_VIEWS: usize = 512;

/// For each object and each distance between address and position: the positions seen so.
/// Nothing is forgotten, which can only err on the side of order.
#[derive(Default)]
pub(super) struct Views(HashMap<(Option<FileId>, u64), Range<u64>>);

impl Views {
    /// Adds a region that peers can write, and says whether it may alias itself or an earlier one.
    pub(super) fn add(&mut self, memory: &Memory, addr: DeviceAddr) -> bool {
        !memory.layout().is_known()
            || memory.homes().any(|home| {
                let shift = addr.offset(home.offset).0.wrapping_sub(home.position);
                let new = home.position..home.position + home.len as u64;
                let seen = self.0.entry((home.object, shift)).or_insert(new.clone());
                *seen = seen.start.min(new.start)..seen.end.max(new.end);
                self.0.len() > MAX_VIEWS
                    || self.0.iter().any(|(&(object, other_shift), other)| {
                        (object == home.object && other_shift != shift)
                            && (other.start < new.end && new.start < other.end)
                    })
            })
    }
}
