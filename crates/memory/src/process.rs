//! The memory of a whole process, ours or another's. These calls are slow.

use std::path::{Path, PathBuf};
use std::{fs, io};

use linux_raw_sys::general::CAP_IPC_LOCK;

use crate::system::field;
use crate::{MappingUsage, MemoryError, maps};

/// A process to look at. Another user's needs the right to trace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    /// The caller.
    Current,
    /// The one with this process id.
    Id(u32),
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

    /// Every mapping, in order of address.
    pub fn mappings(self) -> Result<Vec<MappingUsage>, MemoryError> {
        self.read("smaps", |path| Ok(maps::parse_smaps(&fs::read(path)?)))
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
