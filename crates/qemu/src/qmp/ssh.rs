//! Reaching a monitor on another host through the user's own `ssh`, which starts `pageferry agent` there.
//!
//! We send the socket's path as a JSON string on one line, so no shell sees it. The agent opens the socket and answers
//! with [`READY`]. QMP follows.

use std::io::{self, ErrorKind, IsTerminal, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use pageferry_units::input::SshAddress;

use crate::interrupt::Interrupt;
use crate::process::Owned;

/// The number rises with any change that an earlier release could misread.
pub(crate) const READY: &str = "pageferry-agent 1\n";
/// Ctrl-C reaches our whole process group, and we need the connection to cancel. ssh keeps ignoring what it inherits.
const LOCAL: &str = r#"trap '' INT TERM HUP; exec ssh "$@""#;
/// A command's path under sshd lacks the places that pageferry is installed in. Any login shell can read this.
const REMOTE: &str = "sh -c 'PATH=$PATH:/usr/local/bin:$HOME/.cargo/bin:/usr/local/libexec/pageferry; exec pageferry agent'";
/// For somebody to type a password.
const PATIENCE_AT_A_TERMINAL: Duration = Duration::from_secs(120);
const INTERRUPT_POLL: Duration = Duration::from_millis(100);
/// The exit status of a shell that finds no such command, and of a pageferry that lacks the subcommand.
const NO_AGENT: [i32; 2] = [127, 2];

pub(super) fn open(
    address: &SshAddress,
    patience: Duration,
    interrupt: &Interrupt,
) -> io::Result<(OwnedFd, Owned)> {
    let ((mut ours, theirs), mut complaints) = (UnixStream::pair()?, tempfile::tempfile()?);
    writeln!(ours, "{}", serde_json::to_string(&address.path)?)?;
    let child = Command::new("/bin/sh")
        .args(["-c", LOCAL, "sh", "-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none"])
        .arg(format!("-oConnectTimeout={}", patience.as_secs().max(1)))
        .args(address.login())
        .arg(REMOTE)
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .stderr(complaints.try_clone()?)
        .spawn();
    let mut ssh = Owned(child?);
    let login = if io::stdin().is_terminal() { PATIENCE_AT_A_TERMINAL } else { Duration::ZERO };
    if await_agent(&ours, Instant::now() + login + patience * 2, interrupt)? {
        ours.set_write_timeout(Some(patience))?;
        return Ok((ours.into(), ssh));
    }

    // It closes its output just before it ends.
    let deadline = Instant::now() + Duration::from_secs(1);
    while ssh.0.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    let status = ssh.0.try_wait()?.and_then(|status| status.code());
    let mut said = Vec::new();
    complaints.rewind().and_then(|()| complaints.read_to_end(&mut said))?;
    let said = String::from_utf8_lossy(&said);
    let mut lines = said.lines().map(str::trim).filter(|line| !line.is_empty());
    Err(io::Error::other(match lines.next_back() {
        Some(line) if line.ends_with("ssh: not found") => "ssh is not installed here".to_owned(),
        _ if status.is_some_and(|code| NO_AGENT.contains(&code)) => format!(
            "{} has no pageferry that knows ssh://; install this release there, in /usr/local/bin",
            address.host.host
        ),
        Some(line) => line.trim_start_matches("pageferry: ").to_owned(),
        None => "ssh ended without a word".to_owned(),
    }))
}

/// Reads up to the end of [`READY`], past whatever a login script prints. False if ssh has ended.
fn await_agent(mut ssh: &UnixStream, deadline: Instant, interrupt: &Interrupt) -> io::Result<bool> {
    ssh.set_read_timeout(Some(INTERRUPT_POLL))?;
    let (mut tail, mut byte) = ([0; READY.len()], [0]);
    while tail != READY.as_bytes() {
        if interrupt.happened() {
            return Err(io::Error::other("interrupted"));
        } else if Instant::now() >= deadline {
            return Err(io::Error::other("ssh has not logged in and started pageferry in time"));
        }
        match ssh.read(&mut byte) {
            Ok(1) => {
                tail[0] = byte[0];
                tail.rotate_left(1);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => return Ok(false),
        }
    }
    Ok(true)
}
