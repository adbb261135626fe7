//! A QEMU that we start, and that ends when it is dropped.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::time::clock_getcpuclockid;
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::process::Owned;
use pageferry_qemu::qmp::{self, Monitor};
use pageferry_units::input::QmpAddress;
use tempfile::TempDir;

use crate::machine::{Machine, size_in};
use crate::ram::Ram;

/// The QEMU that is used unless `PAGEFERRY_QEMU` names another.
pub const DEFAULT_QEMU: &str = "qemu-system-x86_64";
/// Generous, for preallocating a large guest on a busy host.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(4);
/// For the emulator to translate a restored guest's code, so that it works at its full speed.
const WARM_UP: Duration = Duration::from_secs(2);

/// A running QEMU with two monitors: one for its owner, and one left free for `pageferry migrate`.
#[derive(Debug)]
pub struct Qemu {
    /// Our own monitor.
    pub monitor: Monitor,
    /// The guest's memory.
    pub ram: Ram,
    child: Owned,
    folder: TempDir,
}

impl Qemu {
    /// Starts a QEMU and waits until its guest runs. `wrapper` goes before QEMU's name, and must end in `exec`.
    pub fn source(machine: &Machine, wrapper: &[OsString]) -> anyhow::Result<Self> {
        if let Some(saved) = &machine.saved {
            return Self::destination(machine, wrapper)?.restore(saved);
        }
        let qemu = Self::start(machine, wrapper, &[])?;
        qemu.wait_for_a_tick()?;
        Ok(qemu)
    }

    /// Starts a QEMU that waits to be told where to listen.
    pub fn destination(machine: &Machine, wrapper: &[OsString]) -> anyhow::Result<Self> {
        Self::start(machine, wrapper, &["-incoming", "defer"])
    }

    fn restore(mut self, saved: &Path) -> anyhow::Result<Self> {
        std::os::unix::fs::symlink(saved, self.folder().join("saved"))?;
        let deadline = Instant::now() + PATIENCE;
        let mut load = || {
            self.monitor.call("migrate-incoming", serde_json::json!({"uri": "exec:cat saved"}))?;
            while self.run_state()? == "inmigrate" {
                ensure!(Instant::now() < deadline, "it takes too long");
                std::thread::sleep(POLL);
            }
            Ok(self.monitor.run("cont")?)
        };
        load().with_context(|| format!("cannot restore {}: {}", saved.display(), self.log()))?;
        std::thread::sleep(WARM_UP);
        Ok(self)
    }

    fn start(machine: &Machine, wrapper: &[OsString], more: &[&str]) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("pageferry-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir()?;
        fs::write(folder.path().join("guest"), machine.guest().firmware())?;
        let mut words = wrapper.iter().map(OsString::as_os_str).chain([machine.qemu.as_os_str()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        // File names are relative to the folder, so that no path has to be escaped for QEMU.
        command.args(words).args(machine.arguments()).args(more).current_dir(&folder);
        command.args([
            "-qmp",
            "unix:own,server=on,wait=off",
            "-qmp",
            "unix:spare,server=on,wait=off",
        ]);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(folder.path().join("log"))?);
        tracing::info!("starting {command:?}");
        let mut child = command
            .spawn()
            .map(Owned)
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;

        let mut monitor = connect(&mut child, folder.path())?;
        let ram = Ram::open(child.0.id(), machine, &mut monitor)?;
        Ok(Self { monitor, ram, child, folder })
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// The socket of the monitor that we do not use.
    pub fn spare_monitor(&self) -> PathBuf {
        self.folder().join("spare")
    }

    /// Its working directory, which is removed with it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        log_in(self.folder())
    }

    /// Such as `running`, `paused`, `inmigrate` or `postmigrate`.
    pub fn run_state(&mut self) -> Result<String, qmp::Error> {
        Ok(serde_json::from_value(self.monitor.run("query-status")?["status"].take())?)
    }

    /// Succeeds once the guest has shown that it runs.
    pub fn wait_for_a_tick(&self) -> anyhow::Result<()> {
        let (before, deadline) = (self.ram.ticks()?, Instant::now() + PATIENCE);
        while self.ram.ticks()? == before {
            ensure!(Instant::now() < deadline, "the guest does not run: {}", self.log());
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// The processor time that it has used, in the kernel too.
    pub fn processor_time(&self) -> io::Result<Duration> {
        Ok(clock_getcpuclockid(self.ram.owner)?.now()?.into())
    }

    /// The most memory that it has held, without hugetlb pages.
    pub fn peak_memory(&self) -> Option<u64> {
        size_in(&format!("/proc/{}/status", self.pid()), "VmHWM:")
    }
}

/// Waits for the monitor of the QEMU that runs in `folder`.
fn connect(child: &mut Owned, folder: &Path) -> anyhow::Result<Monitor> {
    let (address, deadline) = (QmpAddress::Unix(folder.join("own")), Instant::now() + PATIENCE);
    loop {
        match Monitor::connect(&address, PATIENCE, &Interrupt::default()) {
            Ok(monitor) => return Ok(monitor),
            Err(error) if child.0.try_wait()?.is_some() || Instant::now() > deadline => {
                let log = Some(log_in(folder)).filter(|log| !log.is_empty());
                bail!("QEMU did not start: {}", log.unwrap_or(error.to_string()));
            }
            Err(_) => std::thread::sleep(POLL),
        }
    }
}

fn log_in(folder: &Path) -> String {
    String::from_utf8_lossy(&fs::read(folder.join("log")).unwrap_or_default()).trim().to_owned()
}

/// Finds QEMU by name or path. The result is absolute, as QEMU runs in a folder of its own.
pub fn find_qemu(program: &Path) -> anyhow::Result<PathBuf> {
    let found = which::which(program).with_context(|| {
        format!(
            "cannot find {}; install QEMU (qemu-system-x86 on Debian) or set PAGEFERRY_QEMU",
            program.display()
        )
    });
    Ok(std::path::absolute(found?)?)
}
