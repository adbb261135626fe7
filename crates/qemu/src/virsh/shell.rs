//! A `virsh` that stays connected and takes one command after another, each in about a millisecond.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process_group};

use super::call::{Answer, NO_ANSWER, NOT_INSTALLED, one_line, virsh};

/// A `virsh` that was built without readline reads 1024 bytes of a line, our marks included.
const LONGEST_LINE: usize = 800;

/// It ends, with its ssh, when this is dropped.
#[derive(Debug)]
pub(super) struct Shell {
    child: Child,
    stream: UnixStream,
    complaints: File,
    /// How much of `complaints` belongs to earlier commands.
    complaints_read: u64,
    has_lost_its_daemon: bool,
}

/// `words` as a line for a shell. `None` if they hold what its line editor would take for a key.
pub(super) fn line_of(words: &[&str]) -> Option<String> {
    let quoted = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    let line = Vec::from_iter(quoted).join(" ");
    (line.len() <= LONGEST_LINE && line.bytes().all(|it| matches!(it, b' '..=b'~'))).then_some(line)
}

impl Shell {
    pub(super) fn start(uri: &str) -> anyhow::Result<Self> {
        let ((stream, theirs), complaints) = (UnixStream::pair()?, tempfile::tempfile()?);
        let child = virsh(uri)
            // Neither the user's key bindings nor their history.
            .envs([("INPUTRC", "/dev/null"), ("XDG_CACHE_HOME", "/dev/null"), ("TERM", "dumb")])
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(complaints.try_clone()?)
            .spawn()
            .context(NOT_INSTALLED)?;
        Ok(Self { child, stream, complaints, complaints_read: 0, has_lost_its_daemon: false })
    }

    /// False once its connection has failed. It would connect again, but call that an error.
    pub(super) fn is_connected(&self) -> bool {
        !self.has_lost_its_daemon
            && self.complaints.metadata().is_ok_and(|it| it.len() == self.complaints_read)
    }

    /// Runs a line from [`line_of`]. After an error, the shell is of no more use.
    pub(super) fn run(&mut self, line: &str, patience: Duration) -> anyhow::Result<Answer> {
        // The quotes tell a mark from the echo of its command. A line that virsh cannot parse is not
        // run at all, so the last mark has its own.
        let mark = format!("{:032x}", fastrand::u128(..));
        let script = format!("echo {mark}''-; {line}; echo {mark}''-\necho {mark}''.\n");
        // If virsh has ended, its complaint says why.
        let _ = self.stream.write_all(script.as_bytes());
        let output = self.read_until(&format!("{mark}."), patience)?;

        let unread = self.complaints.metadata()?.len() - self.complaints_read;
        let mut complaint = vec![0; unread.try_into()?];
        self.complaints.read_exact_at(&mut complaint, self.complaints_read)?;
        self.complaints_read += unread;
        let complaint = String::from_utf8_lossy(&complaint);
        // As it ends, it cannot save its history.
        let complaint =
            complaint.split("error: Failed to create '/dev/null").next().unwrap_or_default();
        self.has_lost_its_daemon = output.is_none()
            || ["Disconnected from", "connect to the hypervisor", "Reconnected"]
                .iter()
                .any(|sign| complaint.contains(sign));
        let text = output.as_deref().and_then(|it| it.split(&format!("{mark}-")).nth(1));
        let has_failed = complaint.lines().any(|it| it.starts_with("error: "));
        let error = Some(one_line(complaint)).filter(|error| !error.is_empty());
        let error = error.unwrap_or("virsh has ended".into());
        Ok(text.filter(|_| !has_failed).map(str::to_owned).ok_or(error))
    }

    /// `None` if virsh ends first.
    fn read_until(&mut self, mark: &str, patience: Duration) -> anyhow::Result<Option<String>> {
        self.stream.set_read_timeout(Some(patience))?;
        let (mut output, mut bytes) = (Vec::new(), [0; 16 << 10]);
        loop {
            let searched = output.len().saturating_sub(mark.len());
            match self.stream.read(&mut bytes) {
                Ok(length @ 1..) => output.extend(&bytes[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => bail!(NO_ANSWER),
                _ => return Ok(None),
            }
            if output[searched..].windows(mark.len()).any(|it| it == mark.as_bytes()) {
                return Ok(Some(String::from_utf8(output)?));
            }
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_stays_text_is_typed() {
        let line = super::line_of(&["vol-path", "a'; destroy b #"]);
        assert_eq!(line.unwrap(), r"'vol-path' 'a'\''; destroy b #'");
        for word in ["a\nb", "a\tb", "\x1b", "é", &"a".repeat(1000)] {
            assert_eq!(super::line_of(&[word]), None);
        }
    }
}
