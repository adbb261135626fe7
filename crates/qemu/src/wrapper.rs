//! The scripts that start libvirt's QEMUs under pageferry, and the QEMUs that they have started.

use std::fs;

use crate::environment::Settings;

/// A wrapper repeats its emulator's whole path below this, so every host gives it the same name.
pub const FOLDER: &str = "/usr/local/lib/pageferry/wrap";

/// The emulator behind `path`, if that is a wrapper.
pub fn wrapped(path: &str) -> Option<&str> {
    path.strip_prefix(FOLDER).filter(|emulator| emulator.starts_with('/'))
}

/// The copy of `wrapper` that only a host has which switches all its guests. Other hosts can see
/// it through libvirt, by asking what this emulator can do.
pub fn invitation(wrapper: &str) -> String {
    format!("{wrapper}.adopts")
}

/// What the QEMU of the guest `uuid` was started with, if it runs on this host. Any user's process can
/// look like that QEMU, so there may be several.
pub fn settings_of(uuid: &str) -> impl Iterator<Item = Settings> + use<> {
    let option = format!("\0-uuid\0{uuid}\0");
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.path());
    let qemus = processes.filter(move |process| {
        fs::read(process.join("cmdline"))
            .is_ok_and(|words| String::from_utf8_lossy(&words).contains(&option))
    });
    qemus.map(|process| Settings::of(&process).unwrap_or_default())
}

/// Whether the QEMU of the guest `uuid` is seen to have a key.
pub(crate) fn has_key(uuid: &str) -> bool {
    settings_of(uuid).map(|it| it.key_file.is_some()).min() == Some(true)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::has_key;
    use crate::environment::KEY_FILE;

    #[test]
    fn a_look_alike_with_a_key_does_not_vouch_for_a_qemu_without() {
        let uuid = fastrand::u128(..).to_string();
        let start = |variable| {
            let mut shell = Command::new("sh");
            shell.args(["-c", "echo; read _", "sh", "-uuid", &uuid]).env(variable, "/key");
            let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
            child
        };
        assert!(!has_key(&uuid));
        let mut keyed = start(KEY_FILE);
        assert!(has_key(&uuid));
        let mut clear = start("NO_KEY");
        assert!(!has_key(&uuid));
        for child in [&mut keyed, &mut clear] {
            child.wait().unwrap();
        }
    }
}
