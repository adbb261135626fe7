//! Cancels the copy if this process is killed. QEMU would otherwise finish it, and wait with the guest paused.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use super::settings::Settings;
use crate::qmp::Monitor;

/// Its input ends with our process. QEMU refuses capabilities until the copy has ended, and drops the commands of a
/// client that has gone, hence the pauses.
const SCRIPT: &str = r#"read -r _; for line; do printf '%s\n' "$line"; sleep 0.5; done"#;

/// A shell that shares our connection to the source's monitor, until this is dropped.
pub(super) struct Watchdog(Child);

impl Watchdog {
    /// After it has cancelled, it applies `undo`.
    pub(super) fn start(source: &Monitor, undo: &Settings) -> io::Result<Self> {
        let commands = [("migrate_cancel", json!({}))].into_iter().chain(undo.commands());
        let lines =
            commands.map(|(name, arguments)| json!({"execute": name, "arguments": arguments}));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "pageferry-watchdog"]).args(lines.map(|line| line.to_string()));
        shell.stdin(Stdio::piped()).stdout(source.share()?).stderr(Stdio::null());
        // A signal to our process group must leave it alive.
        shell.process_group(0).spawn().map(Self)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
