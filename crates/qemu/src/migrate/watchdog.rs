//! Cancels the copy if this process is killed. QEMU would otherwise finish it, and wait with the guest paused.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::json;

use super::settings::Settings;
use crate::process::Owned;

/// Its input ends with our process. QEMU refuses capabilities until the copy has ended, and drops the commands of a
/// client that has gone, hence the pauses.
const SCRIPT: &str = r#"read -r _; for line; do printf '%s\n' "$line"; sleep 0.5; done"#;

/// The commands that cancel a copy and apply `undo`.
pub(super) fn lines(undo: &Settings) -> Vec<String> {
    let commands = [("migrate_cancel", json!({}))].into_iter().chain(undo.commands());
    commands
        .map(|(name, arguments)| json!({"execute": name, "arguments": arguments}).to_string())
        .collect()
}

/// A shell that shares our connection to the source's monitor, until this is dropped.
pub(super) struct Watchdog(Owned);

impl Watchdog {
    /// `None` if there are no `lines` to write to `monitor`, or no shell can be started.
    pub(super) fn start(monitor: impl AsFd, lines: &[String]) -> Option<Self> {
        lines.first()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "pageferry-watchdog"]).args(lines);
        // A signal to our process group must leave it alive.
        shell.stdin(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let child = monitor.as_fd().try_clone_to_owned().and_then(|it| shell.stdout(it).spawn());
        child
            .inspect_err(|error| tracing::warn!("pageferry: cannot start a watchdog: {error}"))
            .ok()
            .map(|child| Self(Owned(child)))
    }

    /// Has it write its lines now.
    pub(super) fn set_off(mut self) {
        let _ = self.0.0.wait();
    }
}
