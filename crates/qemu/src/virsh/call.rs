//! One run of `virsh`.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

pub(super) const NOT_INSTALLED: &str =
    "cannot run virsh: install libvirt (libvirt-daemon-system on Debian)";
pub(super) const NO_ANSWER: &str = "libvirt does not answer";

/// A `virsh` that may still be running.
pub(crate) struct Call {
    child: Child,
    handle: OwnedFd,
    /// Files, not pipes, so that a `virsh` that outlives us can end its migration.
    output: [File; 2],
}

/// What a `virsh` has printed, or if it has failed, its errors on one line.
pub(crate) type Answer = Result<String, String>;

/// A `virsh` for the daemon at `uri`, whose output we can read.
pub(super) fn virsh(uri: &str) -> Command {
    let mut command = Command::new("virsh");
    command.args(["--quiet", "--connect", uri]);
    command.env("LC_ALL", "C.UTF-8").env_remove("LANGUAGE").env_remove("VIRSH_DEBUG");
    // The terminal's Ctrl-C must not reach its ssh, which may be carrying a handover.
    command.process_group(0);
    command
}

/// `virsh`'s standard error on one line.
pub(super) fn one_line(complaint: &str) -> String {
    let lines = complaint.lines().map(|line| line.trim_start_matches("error: ").trim());
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join(": ")
}

impl Call {
    pub(crate) fn start(uri: &str, arguments: &[&str]) -> anyhow::Result<Self> {
        let output = [tempfile::tempfile()?, tempfile::tempfile()?];
        let child = virsh(uri)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(output[0].try_clone()?)
            .stderr(output[1].try_clone()?)
            .spawn()
            .context(NOT_INSTALLED)?;
        let handle = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { child, handle, output })
    }

    pub(crate) fn ends_within(&self, patience: Duration) -> bool {
        crate::process::ends_within(&self.handle, patience)
    }

    /// Kills it, with its ssh, unless it ends within `patience`.
    pub(crate) fn finish(mut self, patience: Duration) -> anyhow::Result<Answer> {
        let has_ended = self.ends_within(patience);
        if !has_ended {
            kill_process_group(Pid::from_child(&self.child), Signal::KILL)?;
        }
        let status = self.child.wait()?;
        ensure!(has_ended, NO_ANSWER);
        let [text, complaint] = self.output.map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
        });
        let error = one_line(&String::from_utf8_lossy(&complaint?));
        let error = if error.is_empty() { status.to_string() } else { error };
        let text = String::from_utf8(text?)?;
        Ok(if status.success() { Ok(text) } else { Err(error) })
    }
}
