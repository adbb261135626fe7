//! Asking libvirt, and redefining its guests, through `virsh`.
//!
//! Guests are named to it by their UUIDs, as it would take a name such as `7` for an id.

mod answers;
mod call;
mod login;
pub mod rpc;
mod shell;
pub mod uri;

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tempfile::{NamedTempFile, TempDir};

pub use self::answers::{Job, State, parse_list, parse_qemu_version, parse_stats};
use self::call::Answer;
pub(crate) use self::call::Call;
pub(crate) use self::login::private_folder;
use self::shell::Shell;
use crate::xml::{Confinement, Definition};

/// Just over the 30 s for which libvirt waits for a busy guest, so that its own error comes first.
const PATIENCE: Duration = Duration::from_secs(35);

/// A guest that is defined, running or both.
pub struct Guest {
    /// Its name in libvirt.
    pub name: String,
    /// The same on every host.
    pub uuid: String,
    /// What its next start will use.
    pub defined: Option<Definition>,
    /// What it runs with now.
    pub running: Option<Definition>,
}

/// A libvirt daemon, on this host or another.
#[derive(Debug)]
pub struct Virsh {
    pub(crate) uri: String,
    /// Those that are idle, if connections are kept. A command that waits holds up no other.
    shells: Option<Mutex<Vec<Shell>>>,
    _login: Option<TempDir>,
}

/// A file that only its owner can read, as a definition may hold passwords.
pub(crate) fn file_with(xml: &str) -> anyhow::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(xml.as_bytes())?;
    Ok(file)
}

impl Virsh {
    /// The URI of this host's daemon.
    pub const LOCAL: &str = "qemu:///system";

    /// The daemon at `uri`. Each command connects anew.
    pub fn new(uri: &str) -> Self {
        let mut uri = uri.trim().to_owned();
        // Our virsh runs in the background, where an ssh that asks for a password would stop.
        if uri::uses_ssh(&uri) && uri::parameter(&uri, "no_tty").is_none() {
            uri = uri::with_parameter(&uri, "no_tty", "1");
        }
        Self { uri, shells: None, _login: None }
    }

    /// The same, but connections are kept, and all that use its `uri` share one ssh login.
    pub(crate) fn kept(uri: &str) -> Self {
        let plain = Self::new(uri).uri;
        let (shared, _login) = login::shared(&plain).unzip();
        Self { uri: shared.unwrap_or(plain), shells: Some(Mutex::default()), _login }
    }

    /// This host's.
    pub fn local() -> Self {
        Self::new(Self::LOCAL)
    }

    fn answer(&self, arguments: &[&str]) -> anyhow::Result<Answer> {
        let Some((shells, line)) = self.shells.as_ref().zip(shell::line_of(arguments)) else {
            return Call::start(&self.uri, arguments)?.finish(PATIENCE);
        };
        let idle = || shells.lock().expect("no holder of the lock can panic");
        let kept = std::iter::from_fn(|| idle().pop()).find(Shell::is_connected);
        let mut shell = kept.map_or_else(|| Shell::start(&self.uri), Ok)?;
        let answer = shell.run(&line, PATIENCE)?;
        idle().push(shell);
        Ok(answer)
    }

    /// Runs one command. Its arguments may be any text.
    pub(crate) fn run(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let answer = self.answer(arguments)?;
        tracing::trace!("{} has answered {arguments:?}", self.uri);
        answer.map_err(|error| anyhow!("`virsh {}` failed: {error}", arguments[0]))
    }

    /// Whether the guest `uuid` is among those that `virsh list` selects with `flags`.
    pub(crate) fn lists(&self, uuid: &str, flags: &[&str]) -> anyhow::Result<bool> {
        Ok(self.run(&[&["list", "--uuid"], flags].concat())?.contains(uuid))
    }

    /// A guest's state, and its job.
    pub(crate) fn look(&self, uuid: &str) -> anyhow::Result<(State, Job)> {
        let ask = || {
            // The job first: once that has ended, the state stays as it is.
            let job = Job::parse(&self.run(&["domjobinfo", "--rawstats", uuid])?);
            Ok((State::parse(&self.run(&["domstate", "--reason", uuid])?), job))
        };
        match ask() {
            // virsh has the same words for a guest that is not there and for a lost connection.
            Err(_) if !self.lists(uuid, &[])? => Ok((State::Absent, Job::default())),
            seen => seen,
        }
    }

    /// The last job that has ended.
    pub(crate) fn last_job(&self, uuid: &str) -> anyhow::Result<Job> {
        let words = ["domjobinfo", "--rawstats", "--completed", "--keep-completed", uuid];
        Ok(Job::parse(&self.run(&words)?))
    }

    /// Sets QEMU's downtime limit, before a migration or during one.
    pub(crate) fn set_max_downtime(&self, uuid: &str, limit: Duration) -> anyhow::Result<()> {
        self.run(&["migrate-setmaxdowntime", uuid, &limit.as_millis().max(1).to_string()]).map(drop)
    }

    /// Whether libvirt can run `emulator`. The first time, it starts it to learn what it can do.
    pub(crate) fn can_run(&self, emulator: &str, arch: Option<&str>) -> bool {
        let mut words = vec!["domcapabilities", "--emulatorbin", emulator];
        words.extend(arch.into_iter().flat_map(|arch| ["--arch", arch]));
        self.run(&words).is_ok()
    }

    /// How libvirt confines its QEMUs.
    pub fn confinement(&self) -> anyhow::Result<Confinement> {
        let capabilities = self.run(&["capabilities"])?;
        Confinement::parse(&capabilities).context("cannot read libvirt's capabilities")
    }

    /// All guests, sorted by name.
    pub fn guests(&self) -> anyhow::Result<Vec<Guest>> {
        let defined = self.run(&["list", "--uuid", "--all", "--persistent"])?;
        let running = self.run(&["list", "--uuid"])?;
        let uuids =
            BTreeSet::from_iter(defined.split_whitespace().chain(running.split_whitespace()));
        let mut guests = Vec::new();
        for uuid in uuids {
            let read = |list: &str, flags: &[&str]| {
                let words = [&["dumpxml", uuid], flags].concat();
                let xml = list.contains(uuid).then(|| self.run(&words));
                let definition = xml.map(|xml| Definition::parse(&xml?)).transpose();
                definition.with_context(|| format!("cannot read the guest {uuid}"))
            };
            // Without --security-info, redefining a guest would drop its display's password.
            let (defined, running) =
                (read(&defined, &["--inactive", "--security-info"])?, read(&running, &[])?);
            let name = defined.iter().chain(&running).map(|guest| guest.name.clone()).next();
            guests.push(Guest {
                name: name.unwrap_or_default(),
                uuid: uuid.into(),
                defined,
                running,
            });
        }
        guests.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(guests)
    }

    /// Changes what a guest's next start uses. libvirt first runs its emulator, to check it.
    pub fn define(&self, xml: &str) -> anyhow::Result<()> {
        self.run(&["define", &file_with(xml)?.path().to_string_lossy()]).map(drop)
    }
}
