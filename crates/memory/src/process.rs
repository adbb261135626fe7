//! The memory of a whole process, ours or another's. These calls are slow.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use linux_raw_sys::general::CAP_IPC_LOCK;

use crate::system::field;
use crate::{
    HostRange, Layout, Mapping, MappingUsage, MemoryError, PageSize, maps, pagemap,
    transparent_page_size,
};

/// A process to look at. Another user's needs the right to trace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    /// The caller.
    Current,
    /// The one with this process id.
    Id(u32),
}

/// The transparent huge pages in a range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransparentParts {
    /// Their size.
    pub page_size: PageSize,
    /// The bytes that they hold. Before Linux 6.7, an estimate for part of a mapping.
    pub bytes: usize,
    /// Where they are, in order. Before Linux 6.7, only those of mappings that are full of them.
    pub ranges: Vec<HostRange>,
}

/// How much memory a process may pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memlock {
    /// The soft `RLIMIT_MEMLOCK`; `None` if unlimited.
    pub limit_bytes: Option<u64>,
    /// What counts against it now.
    pub pinned_bytes: u64,
    /// Whether the process has `CAP_IPC_LOCK`, which lifts the limit outside user namespaces.
    pub exempt: bool,
}

impl Memlock {
    /// Parses the text of `/proc/PID/limits` and `/proc/PID/status`.
    pub fn parse(limits: &str, status: &str) -> Option<Self> {
        let limit_bytes = match field(limits, "Max locked memory")? {
            "unlimited" => None,
            bytes => Some(bytes.parse().ok()?),
        };
        let pinned_kib = field(status, "VmPin:").and_then(|kib| kib.parse::<u64>().ok());
        Some(Self {
            limit_bytes,
            pinned_bytes: pinned_kib.and_then(|kib| kib.checked_mul(1024)).unwrap_or(0),
            exempt: u64::from_str_radix(field(status, "CapEff:")?, 16).ok()? & (1 << CAP_IPC_LOCK)
                != 0,
        })
    }

    /// How much more may be pinned; `None` if there is no limit.
    pub fn available_bytes(&self) -> Option<u64> {
        self.limit_bytes.filter(|_| !self.exempt).map(|all| all.saturating_sub(self.pinned_bytes))
    }
}

impl Process {
    fn read<T>(
        self,
        name: &str,
        read: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T, MemoryError> {
        let path = PathBuf::from(match self {
            Self::Current => format!("/proc/self/{name}"),
            Self::Id(pid) => format!("/proc/{pid}/{name}"),
        });
        read(&path).map_err(|cause| MemoryError::Unreadable { path, cause })
    }

    fn usage_of(self, range: HostRange) -> Result<Vec<MappingUsage>, MemoryError> {
        self.read("smaps", |path| maps::Reader::open(path)?.usage_of(range))
    }

    /// Every mapping, in order of address.
    pub fn mappings(self) -> Result<Vec<MappingUsage>, MemoryError> {
        self.read("smaps", |path| Ok(maps::parse_smaps(&fs::read(path)?)))
    }

    /// Which parts of `range` are transparent huge pages right now.
    pub fn transparent_parts(self, range: HostRange) -> Result<TransparentParts, MemoryError> {
        let page_size = transparent_page_size().unwrap_or_else(PageSize::base);
        let mut parts = TransparentParts { page_size, bytes: 0, ranges: Vec::new() };
        for usage in self.usage_of(range)?.iter().filter(|usage| usage.transparent_bytes > 0) {
            let room = usage.mapping.range.align_inward(page_size);
            let wanted = room.intersection(range);
            let found = if usage.transparent_bytes >= room.len() {
                vec![wanted]
            } else if let Some(found) = self.scan_for_huge_pages(wanted) {
                found
            } else {
                let share =
                    (wanted.len() as u128 * usage.transparent_bytes as u128) / room.len() as u128;
                parts.bytes += usize::try_from(share).unwrap_or(wanted.len());
                continue;
            };
            for huge in found.into_iter().map(|huge| huge.intersection(wanted)) {
                parts.bytes += huge.len();
                parts.ranges.extend((!huge.is_empty()).then_some(huge));
            }
        }
        Ok(parts)
    }

    fn scan_for_huge_pages(self, range: HostRange) -> Option<Vec<HostRange>> {
        let pages = range.align_outward(PageSize::base())?;
        self.read("pagemap", |path| pagemap::huge_ranges(File::open(path)?.as_fd(), pages)).ok()
    }

    /// Its limit on pinned memory.
    pub fn memlock(self) -> Result<Memlock, MemoryError> {
        let limits = self.read("limits", |path| fs::read_to_string(path))?;
        self.read("status", |path| {
            // The status begins with the process's name, which can be any bytes.
            Memlock::parse(&limits, &String::from_utf8_lossy(&fs::read(path)?))
                .ok_or_else(|| io::ErrorKind::InvalidData.into())
        })
    }
}

impl Layout {
    /// The same memory of `process`, with the parts that are transparent huge pages right now
    /// as mappings of that page size. Slow: it walks page tables.
    pub fn with_transparent(&self, process: Process) -> Result<Self, MemoryError> {
        let mut mappings = Vec::new();
        for mapping in &self.mappings {
            let parts = process.transparent_parts(mapping.range)?;
            let mut rest = mapping.range;
            for huge in parts.ranges {
                mappings.push(mapping.clip(HostRange::between(rest.start(), huge.start())));
                mappings.push(Mapping { page_size: parts.page_size, ..mapping.clip(huge) });
                rest = HostRange::between(huge.end(), rest.end());
            }
            mappings.push(mapping.clip(rest));
        }
        mappings.retain(|mapping| !mapping.range.is_empty());
        Ok(Self { mappings })
    }
}
