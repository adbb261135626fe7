//! The host's huge-page pools and settings.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use crate::PageSize;

const POOLS: &str = "/sys/kernel/mm/hugepages";
const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";

/// The hugetlb pages of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HugePool {
    /// The size of each page.
    pub page_size: PageSize,
    /// Pages in the pool.
    pub total: usize,
    /// Pages not in use.
    pub free: usize,
    /// Free pages that are promised to a mapping.
    pub reserved: usize,
}

impl HugePool {
    /// The pool of `page_size`, if the host has one.
    pub fn of(page_size: PageSize) -> Option<Self> {
        Self::read(&Path::new(POOLS).join(format!("hugepages-{}kB", page_size.bytes() >> 10)))
    }

    /// Pages that a new mapping can get.
    pub fn available(&self) -> usize {
        self.free.saturating_sub(self.reserved)
    }

    fn read(directory: &Path) -> Option<Self> {
        let size = directory.file_name()?.to_str()?.strip_prefix("hugepages-")?;
        Some(Self {
            page_size: PageSize::new(crate::maps::kibibytes(size)?)?,
            total: number(directory.join("nr_hugepages"))?,
            free: number(directory.join("free_hugepages"))?,
            reserved: number(directory.join("resv_hugepages"))?,
        })
    }
}

/// The first number in one of the kernel's files.
pub(crate) fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.split_whitespace().next()?.parse().ok()
}

/// The first word after `key` in a table such as `/proc/PID/status`.
pub(crate) fn field<'a>(table: &'a str, key: &str) -> Option<&'a str> {
    table.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()
}

/// Every pool, empty ones too, smallest pages first.
pub fn huge_pools() -> Vec<HugePool> {
    let entries = fs::read_dir(POOLS).into_iter().flatten().flatten();
    let mut pools: Vec<_> = entries.filter_map(|entry| HugePool::read(&entry.path())).collect();
    pools.sort_by_key(|pool| pool.page_size);
    pools
}

/// The size of a transparent huge page, if the kernel has them.
pub fn transparent_page_size() -> Option<PageSize> {
    PageSize::new(number(Path::new(TRANSPARENT).join("hpage_pmd_size"))?)
}

/// When the kernel uses transparent huge pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum TransparentMode {
    /// Wherever they fit.
    Always,
    /// Where the program asks for them.
    Madvise,
    /// Nowhere.
    Never,
}

impl TransparentMode {
    /// The mode for private anonymous memory.
    pub fn anonymous() -> Self {
        Self::read("enabled")
    }

    /// The mode for memfds and shared anonymous memory.
    pub fn shared() -> Self {
        Self::read("shmem_enabled")
    }

    fn read(switch: &str) -> Self {
        let choices = fs::read_to_string(Path::new(TRANSPARENT).join(switch)).unwrap_or_default();
        match choices.split_whitespace().find(|choice| choice.starts_with('[')) {
            Some("[always]" | "[within_size]" | "[force]") => Self::Always,
            Some("[madvise]" | "[advise]") => Self::Madvise,
            _ => Self::Never,
        }
    }
}
