//! `pageferry migrate` as a child process.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Child, Command};

use pageferry_lab::Qemu;
use serde_json::Value;

use super::{PAGEFERRY, free_address, wait_until};

pub(crate) struct Migration {
    child: Child,
    outputs: [File; 2],
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Migration {
    /// Starts it with `--json`, and with a free port unless `options` name one.
    pub(crate) fn start(source: &Qemu, destination: &Qemu, options: &[&str]) -> Self {
        Self::between(
            &source.spare_monitor(),
            &destination.spare_monitor(),
            &[options, &["--json"]].concat(),
        )
    }

    pub(crate) fn between(from: &Path, to: &Path, options: &[&str]) -> Self {
        Self::under(&[], from, to, options)
    }

    /// `wrapper` goes before the command, and must end in `exec`.
    pub(crate) fn under(wrapper: &[OsString], from: &Path, to: &Path, options: &[&str]) -> Self {
        let mut command = Command::new("env");
        command.args(wrapper).args([PAGEFERRY, "migrate"]);
        command.arg("--from").arg(from).arg("--to").arg(to).args(options);
        if !options.contains(&"--address") {
            command.args(["--address", &free_address()]);
        }
        Self::spawn(command)
    }

    pub(crate) fn spawn(mut command: Command) -> Self {
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(outputs[0].try_clone().unwrap()).stderr(outputs[1].try_clone().unwrap());
        Self { child: command.spawn().unwrap(), outputs }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What it has written there so far.
    pub(crate) fn stderr(&self) -> String {
        read(&self.outputs[1])
    }

    #[track_caller]
    pub(crate) fn end(mut self) -> Ended {
        wait_until("pageferry migrate ends", || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] = self.outputs.each_ref().map(read);
        Ended { status: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

/// Opens it anew, as the child shares this descriptor's position.
fn read(output: &File) -> String {
    fs::read_to_string(format!("/proc/self/fd/{}", output.as_raw_fd())).unwrap()
}

impl Drop for Migration {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("pageferry migrate said: {}", self.outputs.each_ref().map(read).concat());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub(crate) fn report(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no report: {self:?}"))
    }

    /// The report, once it is sure to give `outcome` with the exit status that goes with it.
    #[track_caller]
    pub(crate) fn expect(&self, outcome: &str) -> Value {
        let status = [("moved", 0), ("stayed", 1), ("in-doubt", 3)]
            .into_iter()
            .find(|(name, _)| *name == outcome);
        let report = self.report();
        assert_eq!(
            report["outcome"].as_str().zip(self.status),
            status,
            "{}{}",
            self.stdout,
            self.stderr
        );
        report
    }
}
