//! One run of `virsh`.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

/// A `virsh` that may still be running.
pub(crate) struct Call {
    child: Child,
    handle: OwnedFd,
    /// Files, not pipes, so that a `virsh` that outlives us can end its migration.
    output: [File; 2],
}

/// What a `virsh` has printed.
pub(crate) struct Answer {
    pub text: String,
    /// Its errors on one line; `None` if all of its commands succeeded.
    pub error: Option<String>,
}

impl Call {
    pub(super) fn start(uri: &str, arguments: &[&str]) -> anyhow::Result<Self> {
        let output = [tempfile::tempfile()?, tempfile::tempfile()?];
        let child = Command::new("virsh")
            .args(["--quiet", "--connect", uri])
            .args(arguments)
            .env("LC_ALL", "C.UTF-8")
            .env_remove("LANGUAGE")
            .env_remove("VIRSH_DEBUG")
            .stdin(Stdio::null())
            .stdout(output[0].try_clone()?)
            .stderr(output[1].try_clone()?)
            // The terminal's Ctrl-C must not reach its ssh, which may be carrying a handover.
            .process_group(0)
            .spawn()
            .context("cannot run virsh: install libvirt (libvirt-daemon-system on Debian)")?;
        let handle = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { child, handle, output })
    }

    pub(crate) fn ends_within(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        loop {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            match poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], left.as_ref()) {
                Err(Errno::INTR) => {}
                ready => return ready == Ok(1),
            }
        }
    }

    /// Kills it, with its ssh, unless it ends within `patience`.
    pub(crate) fn finish(mut self, patience: Duration) -> anyhow::Result<Answer> {
        let has_ended = self.ends_within(patience);
        if !has_ended {
            kill_process_group(Pid::from_child(&self.child), Signal::KILL)?;
        }
        let status = self.child.wait()?;
        ensure!(has_ended, "libvirt does not answer");
        let [text, complaint] = self.output.map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
        });
        let complaint = String::from_utf8_lossy(&complaint?).into_owned();
        // Of several commands, only the last gives the exit status.
        let has_failed =
            !status.success() || complaint.lines().any(|line| line.starts_with("error: "));
        let error = complaint.replace("error: ", "").replace('\r', "");
        let lines: Vec<_> = error.lines().filter(|line| !line.trim().is_empty()).collect();
        let error = if lines.is_empty() { status.to_string() } else { lines.join(": ") };
        Ok(Answer { text: String::from_utf8(text?)?, error: has_failed.then_some(error) })
    }
}
