//! `pageferry send` and `pageferry receive`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// A folder with a sparse file called `from`.
fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    let file = File::create(folder.path().join("from")).unwrap();
    file.write_all_at(b"the end", 20 * MIB).unwrap();
    file.write_all_at(&[5; 100_000], 1).unwrap();
    folder
}

fn command(folder: &TempDir, line: &str) -> Command {
    let mut command = Command::new(PAGEFERRY);
    command.current_dir(folder).args(line.split_whitespace());
    command
}

fn run(folder: &TempDir, line: &str) -> Output {
    command(folder, line).output().unwrap()
}

fn is_copied(folder: &TempDir) -> bool {
    fs::read(folder.path().join("from")).ok() == fs::read(folder.path().join("to")).ok()
}

struct Receiving {
    child: Child,
    stderr: BufReader<ChildStderr>,
    port: String,
}

impl Receiving {
    fn start(folder: &TempDir, options: &str) -> Self {
        let mut command = command(folder, &format!("receive to --listen 127.0.0.1:0 {options}"));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut line) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        stderr.read_line(&mut line).unwrap();
        let port = line.trim().strip_prefix("Listening on 127.0.0.1:").expect(&line).to_owned();
        Self { child, stderr, port }
    }

    fn end(&mut self) -> (Option<i32>, String) {
        let mut said = String::new();
        self.stderr.read_to_string(&mut said).unwrap();
        (self.child.wait().unwrap().code(), said)
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn a_file_arrives_and_its_hole_does_not_travel() {
    let folder = folder();
    let mut receiving = Receiving::start(&folder, "");
    let sent = run(&folder, &format!("send from localhost:{} --json", receiving.port));
    assert!(sent.status.success(), "{sent:?}");
    assert_eq!(receiving.end().0, Some(0));
    let report: Value = serde_json::from_slice(&sent.stdout).unwrap();
    assert_eq!(report["file_bytes"], 20 * MIB + 7);
    assert!(report["wire_bytes"].as_u64().unwrap() < MIB && is_copied(&folder));
}

#[test]
fn only_a_sender_with_the_key_replaces_the_file() {
    let folder = folder();
    fs::write(folder.path().join("to"), "old").unwrap();
    assert!(
        ["right", "wrong"]
            .iter()
            .all(|key| run(&folder, &format!("keygen {key}")).status.success())
    );
    let mut receiving = Receiving::start(&folder, "--key right --overwrite");
    for (option, succeeds) in [("", false), ("--key wrong", false), ("--key right", true)] {
        let sent = run(&folder, &format!("send from 127.0.0.1:{} {option}", receiving.port));
        assert_eq!((sent.status.success(), is_copied(&folder)), (succeeds, succeeds), "{sent:?}");
    }
    assert_eq!(receiving.end().0, Some(0));
}

#[test]
fn a_receiver_that_is_stopped_leaves_nothing_behind() {
    for (how, status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let folder = folder();
        let mut receiving = Receiving::start(&folder, "");
        signal(receiving.child.id(), how);
        assert_eq!(receiving.end().0, status);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn what_cannot_work_is_refused_with_the_cure() {
    let (folder, nobody) = (folder(), free_address());
    for (line, status, words) in [
        ("receive from --listen 127.0.0.1:0", 1, "--overwrite"),
        ("receive . --listen 127.0.0.1:0", 1, "folder"),
        ("receive missing/to --listen 127.0.0.1:0", 1, "No such file"),
        ("receive to --listen 0.0.0.0:0", 1, "--insecure"),
        ("receive to --listen ::1", 2, "[::1]:4444"),
        (&format!("send missing {nobody}"), 1, "cannot open missing"),
        (&format!("send . {nobody}"), 1, "not a regular file"),
        (&format!("send from {nobody}"), 1, "start the other end first"),
    ] {
        let output = run(&folder, line);
        assert_eq!(output.status.code(), Some(status), "{line}: {output:?}");
        assert_says(String::from_utf8_lossy(&output.stderr), words);
    }
}
