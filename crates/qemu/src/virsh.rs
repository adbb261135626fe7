//! Asking libvirt, and redefining its guests, through `virsh`.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::xml::{Confinement, Definition};

/// A guest that is defined, running or both.
pub struct Guest {
    /// Its name in libvirt.
    pub name: String,
    /// What its next start will use.
    pub defined: Option<Definition>,
    /// What it runs with now.
    pub running: Option<Definition>,
}

fn virsh(arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new("virsh")
        .args(["--quiet", "--connect", "qemu:///system"])
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .context("cannot run virsh: install libvirt (libvirt-daemon-system on Debian)")?;
    let complaint = String::from_utf8_lossy(&output.stderr).replace("error: ", "");
    ensure!(
        output.status.success(),
        "`virsh {}` failed: {}",
        arguments[0],
        complaint.trim().replace('\n', ": ")
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Whether `virsh` is on the path.
pub fn is_installed() -> bool {
    which::which("virsh").is_ok()
}

/// How libvirt confines its QEMUs.
pub fn confinement() -> anyhow::Result<Confinement> {
    Confinement::parse(&virsh(&["capabilities"])?).context("cannot read libvirt's capabilities")
}

/// All guests, sorted by name.
pub fn guests() -> anyhow::Result<Vec<Guest>> {
    let defined = virsh(&["list", "--uuid", "--all", "--persistent"])?;
    let running = virsh(&["list", "--uuid"])?;
    let mut uuids: Vec<_> = defined.split_whitespace().chain(running.split_whitespace()).collect();
    uuids.sort_unstable();
    uuids.dedup();
    let mut guests = Vec::new();
    for uuid in uuids {
        let read = |list: &str, flags: &[&str]| {
            let xml = list.contains(uuid).then(|| virsh(&[&["dumpxml", uuid], flags].concat()));
            let definition = xml.map(|xml| Definition::parse(&xml?)).transpose();
            definition.with_context(|| format!("cannot read the guest {uuid}"))
        };
        // Without --security-info, redefining a guest would drop its display's password.
        let (defined, running) =
            (read(&defined, &["--inactive", "--security-info"])?, read(&running, &[])?);
        let name = defined.iter().chain(&running).map(|guest| guest.name.clone()).next();
        guests.push(Guest { name: name.unwrap_or_default(), defined, running });
    }
    guests.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(guests)
}

/// Changes what a guest's next start uses. libvirt first runs `emulator` as QEMU's user, to check it.
pub fn set_emulator(guest: &Definition, emulator: &str) -> anyhow::Result<()> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(guest.with_emulator(emulator).as_bytes())?;
    virsh(&["define", &file.path().to_string_lossy()]).map(drop)
}
