//! One mapping, as the kernel describes it.

use crate::{HostRange, PageSize};

/// The identity of a file, memfd or piece of shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    /// The file system's device number, as `stat` encodes it.
    pub device: u64,
    /// The inode number.
    pub inode: u64,
}

/// What holds a mapping's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Private memory with no file.
    Anonymous,
    /// A file. The kernel keeps shared anonymous memory and all hugetlb memory in files too.
    File {
        /// Which file.
        id: FileId,
        /// Where in it the mapping's range starts.
        offset: u64,
    },
    /// `/proc` is unreadable. The range is mapped; the other facts are guesses, so every access
    /// is first tried by the kernel.
    Unknown,
}

impl Backing {
    pub(crate) fn new(major: u32, minor: u32, inode: u64, offset: u64) -> Self {
        let id = FileId { device: rustix::fs::makedev(major, minor), inode };
        if id.device == 0 && inode == 0 { Self::Anonymous } else { Self::File { id, offset } }
    }
}

/// A stretch of addresses that are all mapped alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The addresses.
    pub range: HostRange,
    /// The size that every page is sure to have. Transparent huge pages come and go, so they
    /// count as base pages, except in [`page_size_now`](crate::Layout::page_size_now).
    pub page_size: PageSize,
    /// Whether the pages come from a hugetlb pool.
    pub hugetlb: bool,
    /// Whether it may be read.
    pub readable: bool,
    /// Whether it may be written.
    pub writable: bool,
    /// Whether stores reach the file, and so its other mappings.
    pub shared: bool,
    /// What holds the bytes.
    pub backing: Backing,
}

impl Mapping {
    /// The file behind the mapping and the offset of the range in it.
    pub fn file(&self) -> Option<(FileId, u64)> {
        match self.backing {
            Backing::File { id, offset } => Some((id, offset)),
            Backing::Anonymous | Backing::Unknown => None,
        }
    }

    /// The part of the mapping that is in `range`.
    pub(crate) fn clip(mut self, range: HostRange) -> Self {
        let range = self.range.intersection(range);
        if let Backing::File { offset, .. } = &mut self.backing {
            *offset = offset.wrapping_add((range.start().0 - self.range.start().0) as u64);
        }
        Self { range, ..self }
    }

    /// Records the page size that the kernel reports for the mapping called `name`.
    pub(crate) fn set_page_size(&mut self, page_size: PageSize, name: &[u8]) {
        self.page_size = page_size;
        // Device DAX is the only other memory that reports large pages.
        self.hugetlb = page_size > PageSize::base() && !name.starts_with(b"/dev/dax");
    }
}
