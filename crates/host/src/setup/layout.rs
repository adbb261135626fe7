//! Where things are installed.

use std::fs;
use std::path::{Component, Path};

use anyhow::Context;
use pageferry_qemu::wrapper;

/// Where things are installed. Paths are text here, as they go into XML, a script and JSON.
pub struct Layout {
    /// With no final slash, and so usually empty.
    root: String,
}

impl Layout {
    /// Below `root`, which only for tests is not `/`.
    pub fn below(root: &Path) -> anyhow::Result<Self> {
        let root = root.canonicalize().with_context(|| format!("cannot use {}", root.display()))?;
        Ok(Self {
            root: root.to_str().context("--root is not UTF-8")?.trim_end_matches('/').into(),
        })
    }

    /// False below `--root`, where the kernel must be left alone.
    pub fn is_this_host(&self) -> bool {
        self.root.is_empty()
    }

    /// The place of the system's file `path`.
    pub fn system(&self, path: &str) -> String {
        format!("{}{path}", self.root)
    }

    /// The settings of libvirt's QEMUs.
    pub fn config(&self) -> String {
        self.system("/etc/pageferry/libvirt.conf")
    }

    pub(super) fn key(&self) -> String {
        self.system("/etc/pageferry/libvirt.key")
    }

    pub(super) fn installed(&self, name: &str) -> String {
        self.system(&format!("/usr/local/lib/pageferry/{name}"))
    }

    pub(super) fn wrapper(&self, emulator: &str) -> String {
        self.system(&format!("{}{emulator}", wrapper::FOLDER))
    }

    /// The emulator behind `path`, if that is a wrapper.
    pub(super) fn wrapped<'a>(&self, path: &'a str) -> Option<&'a str> {
        wrapper::wrapped(path.strip_prefix(&self.root)?)
    }

    pub(super) fn script(&self, emulator: &str) -> String {
        let [command, config, emulator] =
            [&self.installed("pageferry"), &self.config(), emulator].map(quoted);
        format!(
            "#!/bin/sh\n# Written by `pageferry setup libvirt`.\n\
             exec {command} emulator --config {config} -- {emulator} \"$@\"\n"
        )
    }

    /// The QEMUs that distributions install.
    pub(super) fn usual_emulators(&self) -> Vec<String> {
        let names =
            ["x86_64", std::env::consts::ARCH].map(|arch| format!("/usr/bin/qemu-system-{arch}"));
        let paths =
            names.iter().map(String::as_str).chain(["/usr/bin/kvm", "/usr/libexec/qemu-kvm"]);
        paths.map(|path| self.system(path)).filter(|path| can_wrap(path)).collect()
    }
}

/// Whether `emulator` is a file, by a path that keeps its wrapper inside our folder.
pub(super) fn can_wrap(emulator: &str) -> bool {
    let path = Path::new(emulator);
    path.is_absolute()
        && path.components().all(|part| part != Component::ParentDir)
        && fs::metadata(path).is_ok_and(|file| file.is_file())
}

/// `text` as one word for a POSIX shell.
pub(super) fn quoted(text: &str) -> String {
    // Only a NUL cannot be quoted, and neither paths nor XML can hold one.
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
