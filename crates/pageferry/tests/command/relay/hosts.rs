//! Two hosts as network namespaces, with a link between them and relays on them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

pub(super) const DESTINATION: &str = "10.0.0.2";
pub(super) const DESTINATION_V6: &str = "[fd00::2]";

/// A child that ends with this, and whose standard error is kept.
pub(super) struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Process {
    fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        Self { child: command.stderr(log.reopen().unwrap()).spawn().unwrap(), log }
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub(super) fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    #[track_caller]
    pub(super) fn wait_for_line(&mut self, words: &str) {
        wait_until(&format!("it says {words:?}"), || {
            self.child.try_wait().unwrap().is_some() || self.log().contains(words)
        });
        assert_says(self.log(), words);
    }

    pub(super) fn exit_code(&mut self) -> Option<i32> {
        wait_until("it has ended", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(super) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A network namespace, kept by a process that waits for its input to end.
pub(super) struct Host(Process);

impl Host {
    /// `unshare` has all its options but `--net`.
    fn start(mut unshare: Command) -> Option<Self> {
        unshare.args(["--net", "sh", "-c", "echo && exec cat"]);
        let mut keeper = Process::start(unshare.stdin(Stdio::piped()).stdout(Stdio::piped()));
        keeper.child.stdout.as_mut()?.read_exact(&mut [0]).ok()?;
        Some(Self(keeper))
    }

    /// The words that run a program there.
    pub(super) fn wrapper(&self) -> Vec<OsString> {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        let words = format!("nsenter --target {} --net {user} --", self.0.pid());
        words.split_whitespace().map(Into::into).collect()
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let words = self.wrapper();
        let mut command = Command::new(&words[0]);
        let path = std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin";
        command.args(&words[1..]).arg(program).env("PATH", path);
        command
    }

    #[track_caller]
    pub(super) fn shell(&self, script: &str) -> String {
        let output = self.command("bash").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", output.stderr.escape_ascii());
        String::from_utf8(output.stdout).unwrap()
    }
}

pub(super) struct Hosts {
    pub source: Host,
    pub destination: Host,
    pub key: String,
    pub folder: TempDir,
}

impl Hosts {
    /// `None` if the test has to be skipped.
    pub(super) fn new() -> Option<Self> {
        let mut unshare = Command::new("unshare");
        unshare.args((!is_root()).then_some("--map-root-user"));
        let works = |host: &Host| {
            let tools = host.command("sh").args(["-c", "nft list tables && dumpcap -v"]).output();
            tools.is_ok_and(|output| output.status.success())
        };
        let source = Host::start(unshare).filter(works);
        if lacks("nftables, tshark, and network namespaces", source.is_some()) {
            return None;
        }
        let source = source?;
        let destination = Host::start(source.command("unshare"))?;
        source
            .shell(&format!("ip link add eth0 type veth peer eth0 netns {}", destination.0.pid()));
        for (host, number) in [(&source, 1), (&destination, 2)] {
            host.shell(&format!(
                "ip address add 10.0.0.{number}/24 dev eth0; ip address add fd00::{number}/64 dev eth0 nodad
                 ip link set lo up; ip link set eth0 up"
            ));
        }
        let folder = tempfile::tempdir().unwrap();
        let key = keygen(folder.path(), "key");
        // Keeps the settings of the machine that runs the tests out of them.
        fs::write(folder.path().join("relay.conf"), format!("format = 1\nkey = {key}\n")).unwrap();
        Some(Self { source, destination, key, folder })
    }

    pub(super) fn start_relay(&self, host: &Host, options: &[&str]) -> Process {
        let config = self.folder.path().join("relay.conf");
        Process::start(
            host.command(PAGEFERRY).args(["relay", "--config"]).arg(config).args(options),
        )
    }

    /// The exit status and all output of a command of pageferry's on the source.
    pub(super) fn pageferry(&self, arguments: &[&str]) -> (i32, String) {
        let output = self.source.command(PAGEFERRY).args(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    }

    /// A relay that is ready.
    pub(super) fn relay(&self, host: &Host, options: &[&str]) -> Process {
        let mut relay = self.start_relay(host, options);
        relay.wait_for_line("relaying ports");
        relay
    }

    /// Those of the source and of the destination.
    pub(super) fn relays(&self, options: &[&str]) -> [Process; 2] {
        [&self.source, &self.destination].map(|host| self.relay(host, options))
    }

    /// Starts recording the link.
    pub(super) fn capture(&self) -> Capture<'_> {
        let path = self.folder.path().join("capture");
        let mut dumpcap = self.source.command("dumpcap");
        dumpcap.args(["-q", "-i", "eth0", "-B", "128", "-w", "-"]);
        let _dumpcap = Process::start(dumpcap.stdout(File::create(&path).unwrap()));
        let capture = Capture { _dumpcap, path, source: &self.source };
        capture.catch_up("start of the capture");
        capture
    }
}

pub(super) struct Capture<'a> {
    _dumpcap: Process,
    path: PathBuf,
    source: &'a Host,
}

impl Capture<'_> {
    fn has(&self, text: &str) -> bool {
        Command::new("grep").args(["-qaF", text]).arg(&self.path).status().unwrap().success()
    }

    /// Returns once a packet with `text`, and so every earlier one, is in the file.
    fn catch_up(&self, text: &str) {
        wait_until("the capture has caught up", || {
            self.source.shell(&format!("echo '{text}' >/dev/udp/{DESTINATION}/9; sleep 0.05"));
            self.has(text)
        });
    }

    /// Whether `text` has crossed the link.
    pub(super) fn shows(self, text: &str) -> bool {
        self.catch_up("end of the capture");
        self.has(text)
    }
}
