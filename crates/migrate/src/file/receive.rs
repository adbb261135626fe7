//! The end that gets the file.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pageferry_verbs::Listener;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat};
use tempfile::TempPath;

use super::{DENSE_FILE, SPARSE_FILE, cannot, holes, map};
use crate::error::{Error, Failure, Result, flatten};
use crate::{DestinationVm, HookResult, Incoming, Migration, Ram};

/// A file that has arrived.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Received {
    /// Its length.
    pub total_bytes: u64,
    /// How long it took.
    pub total: Duration,
}

/// Room for a file, which only its owner may read. It gets its name when it is whole and
/// flushed; until then, dropping this leaves nothing behind.
#[derive(Debug)]
pub struct Receiver {
    path: PathBuf,
    folder: PathBuf,
    overwrite: bool,
    file: File,
    /// Only where the file system has no nameless files.
    draft_name: Option<TempPath>,
}

impl Receiver {
    /// Prepares to receive `path`, which must not exist unless `overwrite` is set.
    pub fn create(path: &Path, overwrite: bool) -> Result<Self> {
        let refuse = |kind, why: &str| Err(cannot("create", path)(io::Error::new(kind, why)));
        let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        match path.symlink_metadata() {
            _ if path.is_dir() || names_folder || path.file_name().is_none() => {
                return refuse(io::ErrorKind::IsADirectory, "it names a folder, not a file");
            }
            // Also through a link, such as /dev/stdout.
            Ok(_) if path.metadata().is_ok_and(|found| !found.is_file()) => {
                return refuse(io::ErrorKind::InvalidInput, "it is not a regular file");
            }
            Ok(_) if !overwrite => return refuse(io::ErrorKind::AlreadyExists, "it exists"),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(cannot("create", path)(error));
            }
            _ => {}
        }
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let folder = parent.unwrap_or(Path::new(".")).to_owned();
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, draft_name) = match openat(CWD, &folder, flags, Mode::RUSR | Mode::WUSR) {
            Ok(nameless) => (nameless.into(), None),
            Err(rustix::io::Errno::OPNOTSUPP) => {
                let draft = drafts().tempfile_in(&folder).map_err(cannot("create", path))?;
                let (file, name) = draft.into_parts();
                (file, Some(name))
            }
            Err(errno) => return Err(cannot("create", path)(errno)),
        };
        Ok(Self { path: path.to_owned(), folder, overwrite, file, draft_name })
    }

    /// Waits for a [`Sender`](super::Sender), and takes its file.
    pub fn receive(mut self, migration: &Migration, listener: &Listener) -> Result<Received> {
        let cause = |(Failure::Stayed(cause) | Failure::InDoubt(cause))| cause;
        let incoming = migration.accept(listener).map_err(cause)?;
        let ram = match self.make_room(&incoming) {
            Ok(ram) => ram,
            Err(error) => return Err(cause(incoming.refuse(error))),
        };
        // The file is new and nameless, so it is zero.
        let ending = incoming.arrive_in(&ram, true, &mut Draft(&mut self, &ram));
        let arrival = flatten(ending).map_err(cause)?;
        if arrival.paused {
            return Err(Error::Protocol);
        }
        Ok(Received { total_bytes: ram.total_bytes(), total: arrival.total })
    }

    fn make_room(&self, incoming: &Incoming) -> Result<Ram> {
        if ![DENSE_FILE, SPARSE_FILE].contains(&incoming.description()) {
            return Err(Error::Refused("the receiver expects a file, not a guest".into()));
        }
        let len = incoming.layout().first().map_or(0, |region| region.len);
        if let Some(page) = huge_page_len(&self.file).filter(|&page| !len.is_multiple_of(page)) {
            return Err(cannot("create", &self.path)(io::Error::other(format!(
                "hugetlbfs holds only whole pages of {page} bytes, and the file has {len} bytes; \
                 receive it on another file system"
            ))));
        }
        self.file.set_len(len as u64).map_err(cannot("extend", &self.path))?;
        let ram = map(&self.file, &self.path, len, libc::PROT_READ | libc::PROT_WRITE)?;
        if incoming.description() == SPARSE_FILE {
            ram.parts.iter().for_each(|part| holes::preserve(part));
        }
        Ok(ram)
    }

    fn publish(&mut self) -> io::Result<()> {
        let nameless = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |to: &Path| Ok(linkat(CWD, &nameless, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        match (self.draft_name.take(), self.overwrite) {
            (None, false) => link(&self.path)?,
            (None, true) => drafts().make_in(&self.folder, link)?.persist(&self.path)?,
            (Some(name), false) => name.persist_noclobber(&self.path)?,
            (Some(name), true) => name.persist(&self.path)?,
        }
        // The file has its name, so this is no failure of the transfer any more.
        if let Err(error) = File::open(&self.folder).and_then(|folder| folder.sync_all()) {
            tracing::debug!(%error, "cannot flush the folder");
        }
        Ok(())
    }
}

/// The size of the pages, if `file` is on hugetlbfs.
fn huge_page_len(file: &File) -> Option<usize> {
    let system = rustix::fs::fstatfs(file).ok()?;
    let is_hugetlbfs = i128::from(system.f_type) == i128::from(libc::HUGETLBFS_MAGIC);
    system.f_bsize.try_into().ok().filter(|_| is_hugetlbfs)
}

fn drafts() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".pageferry-");
    builder
}

struct Draft<'a>(&'a mut Receiver, &'a Ram);

impl DestinationVm for Draft<'_> {
    fn ram(&self) -> HookResult<Ram> {
        Ok(self.1.clone())
    }

    fn load(&mut self, _: &[u8]) -> HookResult {
        Ok(self.0.file.sync_all().map_err(cannot("flush", &self.0.path))?)
    }

    fn resume(&mut self) -> HookResult {
        Ok(self.0.publish().map_err(cannot("create", &self.0.path))?)
    }
}
