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
        let mut next = addr;
        !memory.layout().is_known()
            || memory.layout().mappings().iter().any(|mapping| {
                // Where the bytes really live: in a shared file, or else in this address space.
                let (object, position) = match mapping.file().filter(|_| mapping.shared) {
                    Some((id, offset)) => (Some(id), offset),
                    None => (None, mapping.range.start().0 as u64),
                };
                let shift = next.0.wrapping_sub(position);
                next = next.offset(mapping.range.len());
                let new = position..position + mapping.range.len() as u64;
                let seen = self.0.entry((object, shift)).or_insert(new.clone());
                *seen = seen.start.min(new.start)..seen.end.max(new.end);
                self.0.len() > MAX_VIEWS
                    || self.0.iter().any(|(&(other_object, other_shift), other)| {
                        (other_object == object && other_shift != shift)
                            && (other.start < new.end && new.start < other.end)
                    })
            })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pageferry_memory::{FileAccess, PageSize, Pages, Part};

    use super::*;

    #[test]
    fn two_shared_mappings_of_one_file_are_aliases_unless_they_have_one_address() {
        let (page, file) = (PageSize::base().bytes(), tempfile::tempfile().unwrap());
        file.set_len(4 * page as u64).unwrap();
        let map =
            |access| Arc::new(Memory::map_file(&file, 2 * page as u64, page, access).unwrap());
        let other = Arc::new(Memory::allocate(page, Pages::Plain).unwrap());
        let parts = [other, map(FileAccess::Shared)].map(Part::from);
        let mut views = Views::default();
        assert!(!views.add(&Memory::scatter(&parts, PageSize::base(), 0).unwrap(), DeviceAddr(0)));
        assert!(!views.add(&map(FileAccess::Shared), DeviceAddr(page as u64)));
        assert!(!views.add(&map(FileAccess::Private), DeviceAddr(1 << 30)));
        assert!(views.add(&map(FileAccess::Shared), DeviceAddr(1 << 31)));
    }
}
