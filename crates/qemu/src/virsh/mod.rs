//! Asking libvirt, and redefining its guests, through `virsh`.
//!
//! Guests are named to it by their UUIDs, as it would take a name such as `7` for an id.

mod answers;
mod call;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use tempfile::NamedTempFile;

pub use self::answers::{Job, State, parse_list, parse_qemu_version, parse_stats};
pub(crate) use self::call::Call;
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
#[derive(Clone, Debug)]
pub struct Virsh {
    uri: String,
}

/// Whether `virsh` is on the path.
pub fn is_installed() -> bool {
    which::which("virsh").is_ok()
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

    /// The daemon at `uri`.
    pub fn new(uri: &str) -> Self {
        let uri = uri.trim();
        // Our virsh runs in the background, where an ssh that asks for a password would stop.
        if uri.contains("+ssh://") && !uri.contains("no_tty=") {
            let joint = if uri.contains('?') { '&' } else { '?' };
            return Self { uri: format!("{uri}{joint}no_tty=1") };
        }
        Self { uri: uri.into() }
    }

    /// This host's.
    pub fn local() -> Self {
        Self::new(Self::LOCAL)
    }

    pub(crate) fn uri(&self) -> &str {
        &self.uri
    }

    pub(crate) fn start(&self, arguments: &[&str]) -> anyhow::Result<Call> {
        Call::start(&self.uri, arguments)
    }

    /// Runs one command. Its arguments may be any text.
    pub(crate) fn run(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let answer = self.start(arguments)?.finish(PATIENCE)?;
        match answer.error {
            Some(error) => bail!("`virsh {}` failed: {error}", arguments[0]),
            None => Ok(answer.text),
        }
    }

    /// Runs several commands over one connection. `virsh` parses them, so they hold no user's text.
    pub(crate) fn run_all<const N: usize>(&self, lines: [&str; N]) -> anyhow::Result<[String; N]> {
        let mark = format!("{:032x}", fastrand::u128(..));
        let answer = self.start(&[&lines.join(&format!("; echo {mark}; "))])?.finish(PATIENCE)?;
        if let Some(error) = answer.error {
            // Each command reports a lost connection anew.
            let again = ": failed to connect to the hypervisor";
            bail!("{}", error.split(again).next().unwrap_or_default());
        }
        let parts = answer.text.split(&mark).map(|part| part.trim_start_matches('\n').to_owned());
        Vec::from_iter(parts).try_into().map_err(|_| anyhow!("virsh's answer is cut short"))
    }

    /// A guest's state, and its job.
    pub(crate) fn look(&self, uuid: &str) -> anyhow::Result<(State, Job)> {
        let questions =
            [format!("domstate --reason {uuid}"), format!("domjobinfo --rawstats {uuid}")];
        match self.run_all([&questions[0], &questions[1]]) {
            Ok([state, job]) => Ok((State::parse(&state), Job::parse(&job))),
            // virsh has the same words for a guest that is not there and for a lost connection.
            Err(error) if self.run(&["list", "--uuid"])?.contains(uuid) => Err(error),
            Err(_) => Ok((State::Absent, Job::default())),
        }
    }

    /// The last job that has ended. libvirt forgets it when it cancels a migration after the copy.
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
        let mut uuids: Vec<_> =
            defined.split_whitespace().chain(running.split_whitespace()).collect();
        uuids.sort_unstable();
        uuids.dedup();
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
