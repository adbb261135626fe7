//! The environment variables in which `pageferry run` leaves its settings, read back from a process.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pageferry_verbs::Policy;

/// `soft` or `nic`.
pub const DEVICE: &str = "PAGEFERRY_DEVICE";
/// The path of the key file.
pub const KEY_FILE: &str = "PAGEFERRY_KEY_FILE";
/// How long a peer may be silent, such as `10s`.
pub const STALL_TIMEOUT: &str = "PAGEFERRY_STALL_TIMEOUT";

/// What a running process was started with.
#[derive(Debug, Default)]
pub struct Settings {
    /// `soft` or `nic`; `None` if `pageferry run` did not start it.
    pub device: Option<String>,
    /// How memory is registered on a NIC.
    pub policy: Policy,
    /// The soft device's, if one was given.
    pub stall_timeout: Option<Duration>,
    /// The key with which the soft device encrypts.
    pub key_file: Option<PathBuf>,
    /// The last library that it preloads, which under `pageferry run` is ours.
    pub library: Option<PathBuf>,
}

impl Settings {
    /// Those of the process with this folder in `/proc`.
    pub fn of(process: &Path) -> io::Result<Self> {
        let bytes = fs::read(process.join("environ"))?;
        let environment = String::from_utf8_lossy(&bytes);
        let variable = |name| {
            environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
        };
        Ok(Self {
            device: variable(DEVICE).map(str::to_owned),
            key_file: variable(KEY_FILE).map(PathBuf::from),
            library: variable("LD_PRELOAD")
                .and_then(|list| list.rsplit(':').next())
                .map(PathBuf::from),
            policy: variable(Policy::VARIABLE)
                .and_then(|text| text.parse().ok())
                .unwrap_or_default(),
            stall_timeout: variable(STALL_TIMEOUT)
                .and_then(|text| pageferry_units::input::duration(text).ok()),
        })
    }
}
