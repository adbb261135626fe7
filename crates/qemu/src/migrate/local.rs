//! What `/proc` tells about a QEMU on this host and QMP does not: its device's counters and errors, and its log.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::move_into_link_name_space;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::probe;
use crate::environment::Settings;

/// The memfd in which the library that `pageferry run` preloads keeps its [`DeviceStatus`].
const STATUS_FILE: &str = "/memfd:pageferry-status (deleted)";
const LOG_LINES: usize = 8;
const LONGEST_READ: usize = 16 << 10;

/// The state of the device inside a QEMU. Counters cover all that the process has sent.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct DeviceStatus {
    pub device: Option<String>,
    pub security: Option<String>,
    pub open_connections: u64,
    pub qemu_connections: u64,
    #[serde(flatten)]
    pub sent: Wire,
    pub last_error: Option<String>,
}

/// What a soft device has sent.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Wire {
    pub payload_bytes: u64,
    pub wire_bytes: u64,
    pub zero_bytes: u64,
    pub unchanged_bytes: u64,
    pub compression_saved_bytes: u64,
}

impl Wire {
    /// What it has sent since `before`; `None` if that is nothing.
    pub(super) fn since(&self, before: &Self) -> Option<Self> {
        let growth = |count: fn(&Self) -> u64| count(self).checked_sub(count(before));
        Some(Self {
            payload_bytes: growth(|it| it.payload_bytes).filter(|&bytes| bytes > 0)?,
            wire_bytes: growth(|it| it.wire_bytes)?,
            zero_bytes: growth(|it| it.zero_bytes)?,
            unchanged_bytes: growth(|it| it.unchanged_bytes)?,
            compression_saved_bytes: growth(|it| it.compression_saved_bytes)?,
        })
    }
}

/// How a QEMU was started, and what it has to work with.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Situation {
    /// `soft` or `nic`; `None` if `pageferry run` did not start it.
    pub device: Option<String>,
    pub has_kernel_device: bool,
    /// Its soft device encrypts.
    pub has_key: bool,
    /// Its key file, if that is no longer there.
    pub lost_key_file: Option<PathBuf>,
    pub stall_timeout: Option<Duration>,
    /// How many more files it may open.
    pub spare_descriptors: Option<usize>,
}

/// What only the host of a QEMU can answer. An answer that cannot be had is null.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Question {
    /// Its [`Situation`].
    Situation,
    /// Its [`DeviceStatus`].
    Device,
    /// The first lines that it has logged since we came.
    Log,
    /// [`probe::relay_to`], in its network.
    Relay { target: SocketAddr },
    /// [`probe::call`], from its network.
    Call { target: SocketAddr, greets: bool },
}

/// A QEMU on this host. Its files are held open, so that they can be read after it has exited.
#[derive(Debug)]
pub(super) struct LocalQemu {
    folder: PathBuf,
    handle: OwnedFd,
    status: Option<File>,
    /// Its standard error, if that is a file, and how long it was when we came.
    log: Option<(File, u64)>,
}

impl LocalQemu {
    /// `None` unless `peer` owns `vcpu_thread`: a monitor's socket may also belong to a tunnel.
    pub(super) fn find(peer: Pid, vcpu_thread: u64) -> Option<Self> {
        let folder = PathBuf::from(format!("/proc/{}", peer.as_raw_nonzero()));
        let handle = pidfd_open(peer, PidfdFlags::empty()).ok()?;
        fs::metadata(folder.join(format!("task/{vcpu_thread}"))).ok()?;
        let stderr = folder.join("fd/2");
        let file = fs::metadata(&stderr).ok().filter(fs::Metadata::is_file);
        let log = file.and_then(|file| Some((File::open(&stderr).ok()?, file.len())));
        Some(Self { folder, handle, status: None, log })
    }

    pub(super) fn answer(&mut self, question: Question) -> Value {
        match question {
            Question::Situation => json!(self.situation()),
            Question::Device => json!(self.device_status()),
            Question::Log => json!(self.new_log_lines()),
            Question::Relay { target } => json!(self.in_its_network(|| probe::relay_to(target))),
            Question::Call { target, greets } => {
                json!(self.in_its_network(|| probe::call(target, greets)))
            }
        }
    }

    /// Whether the process has ended. Its sockets close a little earlier, so this waits for a moment.
    pub(super) fn has_exited(&self) -> bool {
        crate::process::ends_within(&self.handle, Duration::from_secs(1))
    }

    fn situation(&self) -> Option<Situation> {
        let Settings { device, stall_timeout, key_file, .. } = Settings::of(&self.folder).ok()?;
        Some(Situation {
            has_kernel_device: !self.lacks(Path::new("/dev/infiniband/rdma_cm")),
            has_key: key_file.is_some() && device.as_deref() == Some("soft"),
            lost_key_file: key_file.filter(|key| self.lacks(key)),
            spare_descriptors: self.spare_descriptors(),
            device,
            stall_timeout,
        })
    }

    /// True if it is certain that this QEMU finds no file at `path`.
    fn lacks(&self, path: &Path) -> bool {
        let seen = path.strip_prefix("/").map_or_else(
            |_| self.folder.join("cwd").join(path),
            |inside| self.folder.join("root").join(inside),
        );
        matches!(seen.try_exists(), Ok(false))
    }

    fn spare_descriptors(&self) -> Option<usize> {
        let limits = fs::read_to_string(self.folder.join("limits")).ok()?;
        let row = limits.lines().find_map(|line| line.strip_prefix("Max open files"))?;
        let limit: usize = row.split_whitespace().next()?.parse().ok()?;
        Some(limit.saturating_sub(fs::read_dir(self.folder.join("fd")).ok()?.count()))
    }

    /// Runs `work` in this QEMU's network namespace; `None` if we may not enter it.
    fn in_its_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Option<T> {
        let theirs = self.folder.join("ns/net");
        if fs::read_link(&theirs).ok()? == fs::read_link("/proc/thread-self/ns/net").ok()? {
            return Some(work());
        }
        let namespace = File::open(theirs).ok()?;
        let enter = || move_into_link_name_space(namespace.as_fd(), None).ok().map(|()| work());
        std::thread::scope(|scope| scope.spawn(enter).join().ok()?)
    }

    pub(super) fn device_status(&mut self) -> Option<DeviceStatus> {
        if self.status.is_none() {
            let mut descriptors =
                fs::read_dir(self.folder.join("fd")).ok()?.flatten().map(|entry| entry.path());
            let path = descriptors
                .find(|path| fs::read_link(path).is_ok_and(|to| to == Path::new(STATUS_FILE)))?;
            self.status = File::open(path).ok();
        }
        let file = self.status.as_ref()?;
        // A read that meets a write may be torn.
        (0..3).find_map(|_| serde_json::from_str(&read_at(file, 0)?).ok())
    }

    /// The first lines that QEMU has logged since we came; later ones tend to be consequences.
    pub(super) fn new_log_lines(&self) -> Vec<String> {
        let text =
            self.log.as_ref().and_then(|(file, start)| read_at(file, *start)).unwrap_or_default();
        text.lines().take(LOG_LINES).map(str::to_owned).collect()
    }
}

fn read_at(file: &File, offset: u64) -> Option<String> {
    let mut bytes = vec![0; LONGEST_READ];
    let length = file.read_at(&mut bytes, offset).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
}
