//! A host below a temporary folder, with a stand-in for virsh.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use pageferry_verbs::KeyFile;
use tempfile::TempDir;

use crate::support::PAGEFERRY;

pub(super) const QEMU: &str = "usr/bin/qemu-system-x86_64";

pub(super) struct Host {
    _folder: TempDir,
    root: PathBuf,
    /// What is set up: `libvirt` at first.
    pub target: &'static str,
}

impl Host {
    pub(super) fn named(name: &str) -> Self {
        let folder = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let root = folder.path().canonicalize().unwrap().join(name);
        let host = Self { root, target: "libvirt", _folder: folder };
        for folder in ["etc", "usr/bin", "var/lib", "libvirt/defined", "libvirt/running"] {
            fs::create_dir_all(host.path(folder)).unwrap();
        }
        let virsh = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/setup/virsh");
        symlink(virsh, host.path("libvirt/virsh")).unwrap();
        symlink("/bin/echo", host.path(QEMU)).unwrap();
        KeyFile::generate(host.path("key")).unwrap();
        host.confine("none");
        host
    }

    /// As root, one that files do not get by themselves.
    pub(super) fn qemu_group() -> u32 {
        if rustix::process::geteuid().is_root() {
            65534
        } else {
            rustix::process::getegid().as_raw()
        }
    }

    pub(super) fn confine(&self, model: &str) {
        let xml = format!(
            "<capabilities><host><secmodel><model>{model}</model></secmodel><secmodel><model>dac</model>\
             <baselabel type='kvm'>+1:+{}</baselabel></secmodel></host></capabilities>",
            Self::qemu_group()
        );
        fs::write(self.path("libvirt/capabilities"), xml).unwrap();
    }

    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub(super) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub(super) fn wrapper(&self, emulator: &str) -> PathBuf {
        self.path(&format!("usr/local/lib/pageferry/wrap{}", self.path(emulator).display()))
    }

    /// `states` are `defined`, `running` or both.
    pub(super) fn add_guest(&self, uuid: &str, name: &str, emulator: &str, states: &[&str]) {
        let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
        let (name, emulator) = (escape(name), escape(self.path(emulator).to_str().unwrap()));
        let xml = format!(
            "<domain type='kvm'>\n<name>{name}</name>\n<uuid>{uuid}</uuid>\n\
             <metadata><a:b xmlns:a='a'><emulator>not this one</emulator></a:b></metadata>\n\
             <memory unit='KiB'>1048576</memory>\n<devices><emulator>{emulator}</emulator></devices>\n</domain>\n"
        );
        for state in states {
            fs::write(self.path(&format!("libvirt/{state}/{uuid}")), &xml).unwrap();
        }
    }

    pub(super) fn try_setup(&self, options: &[&str]) -> Output {
        Command::new("sh")
            .args(["-c", r#"umask 077; PATH=$PWD/libvirt:$PATH exec "$@""#, "sh"])
            .args([PAGEFERRY, "setup", self.target, "--root=."])
            .args(options)
            .current_dir(&self.root)
            .output()
            .unwrap()
    }

    #[track_caller]
    pub(super) fn setup(&self, options: &[&str]) -> String {
        let output = self.try_setup(options);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The message of a setup that must end with `status` and change nothing.
    #[track_caller]
    pub(super) fn refusal(&self, options: &[&str], status: i32) -> String {
        let (before, output) = (self.snapshot(), self.try_setup(options));
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert_eq!(self.snapshot(), before);
        String::from_utf8(output.stderr).unwrap()
    }

    /// Every entry's mode, group and, if it is small, content.
    pub(super) fn snapshot(&self) -> BTreeMap<PathBuf, (u32, u32, Option<String>)> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(path).into_iter().flatten();
            entries.flat_map(|entry| walk(&entry.unwrap().path())).chain([path.into()]).collect()
        }
        let describe = |path: PathBuf| {
            let entry = path.symlink_metadata().unwrap();
            let is_text = entry.is_file() && entry.len() < 1 << 16;
            let content = is_text.then(|| fs::read_to_string(&path).unwrap());
            (path, (entry.mode(), entry.gid(), content))
        };
        walk(&self.root).into_iter().map(describe).collect()
    }
}
