//! Starting programs under `pageferry run`.

use std::fs::{self, File, Permissions};
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

const NOBODY: u32 = 65534;
const LISTENING: &str = "0A";
const PATIENCE: Duration = Duration::from_secs(60);

/// Whether all `programs` are installed. In CI they must be.
pub(crate) fn installed(programs: &[&str]) -> bool {
    programs.iter().all(|program| present(which::which(program).is_ok(), program))
}

pub(crate) fn present(is_there: bool, what: &str) -> bool {
    if !is_there {
        assert!(env::var_os("CI").is_none(), "{what} is missing");
        eprintln!("skipped: {what} is missing");
    }
    is_there
}

/// A folder in which the ordinary user may work.
pub(crate) fn scratch() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    folder
}

/// `pageferry run` with `arguments`, split as a shell would, for a user with no home.
pub(crate) fn run(arguments: &str) -> Command {
    // Through a descriptor, because that user may be unable to enter the build folder.
    static BINARY: LazyLock<File> =
        LazyLock::new(|| File::open(env!("CARGO_BIN_EXE_pageferry")).unwrap());
    let mut command = Command::new(format!("/proc/self/fd/{}", BINARY.as_raw_fd()));
    command
        .args(["run", "--device", "soft"])
        .args(shlex::split(arguments).unwrap())
        .current_dir("/");
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", "/nonexistent");
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// A running program, which is killed if the test ends first.
pub(crate) struct Running {
    child: Child,
    output: File,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let output = tempfile::tempfile().unwrap();
        command.stdin(Stdio::null());
        command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
        Self { child: command.spawn().unwrap(), output }
    }

    /// Starts a server, and waits until something listens on `port`.
    pub(crate) fn serve(command: &mut Command, port: u16) -> Self {
        let mut server = Self::start(command);
        server.wait_until("listen", |server| {
            assert!(server.child.try_wait().unwrap().is_none(), "{}", server.output());
            socket_states(port).iter().any(|state| state == LISTENING)
        });
        server
    }

    /// Its exit status and all that it printed.
    pub(crate) fn finish(mut self) -> (Option<i32>, String) {
        self.wait_until("end", |program| program.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap().code(), self.output())
    }

    #[track_caller]
    pub(crate) fn succeed(self) -> String {
        let (status, output) = self.finish();
        assert_eq!(status, Some(0), "{output}");
        output
    }

    fn wait_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let began = Instant::now();
        while !is_done(self) {
            assert!(began.elapsed() < PATIENCE, "it did not {what}:\n{}", self.output());
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn output(&mut self) -> String {
        let mut bytes = Vec::new();
        self.output.rewind().and_then(|()| self.output.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The states of the TCP sockets that have `port` as their own.
fn socket_states(port: u16) -> Vec<String> {
    let suffix = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).ok());
    let state = |socket: &str| {
        let fields: Vec<_> = socket.split_whitespace().collect();
        fields[1].ends_with(&suffix).then(|| fields[3].to_owned())
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(state).collect()
}

/// A free port below those that the kernel hands out. It is not tried out: a program that another
/// test starts meanwhile would inherit the socket, and hold the port until its `exec`.
pub(crate) fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(20_000..30_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|&port| socket_states(port).is_empty())
        .unwrap()
}

/// Runs a server and its client, with `PORT` filled in. Both must succeed; returns their output.
#[track_caller]
pub(crate) fn pair(server: &str, client: &str) -> [String; 2] {
    let port = free_port();
    let [mut server, mut client] =
        [server, client].map(|line| run(&line.replace("PORT", &port.to_string())));
    eprintln!("{client:?}");
    let server = Running::serve(&mut server, port);
    let client = Running::start(&mut client).succeed();
    [server.succeed(), client]
}
