//! Putting an embedded library where the dynamic loader can open it, and nobody else can change it.
//!
//! A file serves every descendant of the program, whatever descriptors they close. Its name holds
//! its hash, so it is written once and never changes. A sealed memfd is the last resort.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, iter};

use anyhow::{Context, ensure};
use rustix::fs::{FlockOperation, MemfdFlags, Mode, SealFlags, StatVfsMountFlags};
use rustix::io::FdFlags;
use rustix::process::geteuid;

/// Libraries of other builds go once nothing has loaded them for this long.
const KEEP_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);

/// Above the descriptors that shells and libvirt assign by number.
const FIRST_KEPT_FD: i32 = 200;

const PREFIX: &str = "libpageferry-";

/// A shared library inside this binary.
pub(super) struct Library {
    name: &'static str,
    pub(super) bytes: &'static [u8],
    hash: u64,
}

/// A library that `LD_PRELOAD` can name, as long as this is not dropped before `exec`.
pub(super) struct Installed {
    pub(super) path: PathBuf,
    _inherited: Option<OwnedFd>,
}

impl Library {
    pub(super) const fn new(name: &'static str, (bytes, hash): (&'static [u8], u64)) -> Self {
        Self { name, bytes, hash }
    }

    pub(super) fn file_name(&self) -> String {
        format!("{PREFIX}{}-{:016x}.so", self.name, self.hash)
    }

    fn is_whole(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|file| {
            file.is_file()
                && is_ours(&file)
                && !is_shared(&file)
                && file.len() == self.bytes.len() as u64
        })
    }

    pub(super) fn install(&self) -> anyhow::Result<Installed> {
        // `setup libvirt` puts it there, as a confined QEMU may not load what it can write.
        let beside = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
        let beside = beside.filter(|folder| self.is_whole(&folder.join(self.file_name())));
        for folder in beside.into_iter().chain(candidate_folders()) {
            match self.install_in(&folder) {
                Ok(installed) => return Ok(installed),
                Err(error) => tracing::debug!("not using {}: {error:#}", folder.display()),
            }
        }
        self.install_in_memory().context(
            "found no place for the RDMA library: set XDG_CACHE_HOME to a folder of your own \
             on a file system that is not mounted noexec",
        )
    }

    fn install_in(&self, folder: &Path) -> anyhow::Result<Installed> {
        // Under sudo, HOME may be another user's, in which root should leave nothing.
        let existing = folder.ancestors().find_map(|path| path.canonicalize().ok());
        check_trusted(&existing.context("no part of it exists")?)?;
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let named = folder;
        let folder = named.canonicalize()?;
        // Another user could plant a link in /tmp, and so pick which of our folders is used.
        let itself = named.symlink_metadata()?;
        let is_target = folder.metadata().is_ok_and(|target| target.ino() == itself.ino());
        ensure!(is_ours(&itself) && (itself.is_symlink() || is_target), "it is another user's");
        let is_in_shared_folder = check_trusted(&folder)?;
        ensure!(!is_shared(&folder.metadata()?), "others can write to it");
        let flags = rustix::fs::statvfs(&folder)?.f_flag;
        ensure!(!flags.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
        let is_special = |byte| b" :$".contains(byte);
        ensure!(!folder.as_os_str().as_bytes().iter().any(is_special), "LD_PRELOAD cannot name it");

        // If a cleaner removed the folder from /tmp, anyone could make a new one in its place.
        // systemd-tmpfiles leaves a locked folder alone.
        let lock = is_in_shared_folder.then(|| lock(&folder)).transpose()?;
        let path = folder.join(self.file_name());
        if !self.is_whole(&path) {
            remove_unused(&folder);
            let mut file = tempfile::Builder::new().prefix(PREFIX).tempfile_in(&folder)?;
            file.write_all(self.bytes)?;
            file.as_file().set_permissions(Permissions::from_mode(0o444))?;
            file.as_file().sync_data()?;
            file.persist(&path)?;
        }
        Ok(Installed { path, _inherited: lock })
    }

    fn install_in_memory(&self) -> io::Result<Installed> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(rustix::fs::memfd_create("pageferry-library", flags)?);
        file.write_all(self.bytes)?;
        let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals)?;
        let inherited = inheritable(&file)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", inherited.as_raw_fd()));
        path.metadata()?;
        Ok(Installed { path, _inherited: Some(inherited) })
    }
}

fn candidate_folders() -> impl Iterator<Item = PathBuf> {
    let user = geteuid();
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    // Unlike root's home, this stays readable for a program that drops its privileges.
    let system = user.is_root().then(|| PathBuf::from("/var/cache"));
    let home = absolute("HOME").map(|home| home.join(".cache"));
    let caches = iter::once(absolute("XDG_CACHE_HOME")).chain([system, home]).flatten();
    let temporary = ["/var/tmp", "/tmp"].map(|tmp| format!("{tmp}/pageferry-{}", user.as_raw()));
    caches.map(|cache| cache.join("pageferry")).chain(temporary.map(PathBuf::from))
}

fn is_ours(entry: &fs::Metadata) -> bool {
    [0, geteuid().as_raw()].contains(&entry.uid())
}

fn is_shared(entry: &fs::Metadata) -> bool {
    Mode::from_raw_mode(entry.mode()).intersects(Mode::WGRP | Mode::WOTH)
}

/// Checks that only we and root can rename any part of the canonical path `folder`. Tells whether
/// it passes through a folder like /tmp, in which others may create things.
fn check_trusted(folder: &Path) -> anyhow::Result<bool> {
    let mut passes_shared = false;
    for part in folder.ancestors() {
        let entry = part.symlink_metadata()?;
        let is_sticky = Mode::from_raw_mode(entry.mode()).contains(Mode::SVTX);
        let is_safe = entry.is_dir() && is_ours(&entry) && (is_sticky || !is_shared(&entry));
        ensure!(is_safe, "another user can change {}", part.display());
        passes_shared |= is_shared(&entry);
    }
    Ok(passes_shared)
}

fn lock(folder: &Path) -> io::Result<OwnedFd> {
    let folder = File::open(folder)?;
    rustix::fs::flock(&folder, FlockOperation::NonBlockingLockShared)?;
    inheritable(&folder)
}

fn inheritable(file: &File) -> io::Result<OwnedFd> {
    let duplicate = |lowest| rustix::io::fcntl_dupfd_cloexec(file, lowest);
    let copy = duplicate(FIRST_KEPT_FD).or_else(|_| duplicate(0))?;
    rustix::io::fcntl_setfd(&copy, FdFlags::empty())?;
    Ok(copy)
}

fn remove_unused(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let idle = entry.metadata().ok().and_then(|file| file.accessed().ok()?.elapsed().ok());
        if entry.file_name().as_bytes().starts_with(PREFIX.as_bytes()) && idle > Some(KEEP_UNUSED) {
            let _best_effort = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIBRARY: Library = Library::new("test", (b"the library", 7));

    fn set_mode(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    fn private_folder() -> tempfile::TempDir {
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap()
    }

    #[test]
    fn it_is_written_once_and_again_if_cut_short() {
        let home = private_folder();
        let install = || LIBRARY.install_in(&home.path().join("a/b")).unwrap().path;
        let (path, inode) = (install(), install().metadata().unwrap().ino());
        assert_eq!(install().metadata().unwrap().ino(), inode);

        set_mode(&path, 0o644);
        fs::write(&path, b"the").unwrap();
        assert_eq!(fs::read(install()).unwrap(), b"the library");
    }

    #[test]
    fn folders_that_others_can_change_are_not_used() {
        let home = private_folder();
        let (open, link) = (home.path().join("open"), home.path().join("link"));
        fs::create_dir(&open).unwrap();
        std::os::unix::fs::symlink(&open, &link).unwrap();
        set_mode(&open, 0o777);
        for folder in [open.clone(), open.join("below"), link.join("below")] {
            assert!(LIBRARY.install_in(&folder).is_err(), "{}", folder.display());
        }
        set_mode(&open, 0o1777);
        assert!(LIBRARY.install_in(&open).is_err());
        assert!(LIBRARY.install_in(&open.join("below")).is_ok());
    }

    #[test]
    fn a_link_is_followed_only_if_it_is_ours() {
        let (home, elsewhere) = (private_folder(), private_folder());
        let link = home.path().join("link");
        std::os::unix::fs::symlink(&elsewhere, &link).unwrap();
        assert!(LIBRARY.install_in(&link).is_ok());
        if geteuid().is_root() {
            std::os::unix::fs::lchown(&link, Some(65534), None).unwrap();
            assert!(LIBRARY.install_in(&link).is_err());
        }
    }

    #[test]
    fn a_path_that_the_loader_would_split_is_not_used() {
        assert!(LIBRARY.install_in(&private_folder().path().join("my cache")).is_err());
    }

    #[test]
    fn the_copy_in_memory_cannot_be_changed() {
        let installed = LIBRARY.install_in_memory().unwrap();
        assert!(fs::write(&installed.path, b"another one").is_err());
        assert_eq!(fs::read(&installed.path).unwrap(), b"the library");
    }
}
