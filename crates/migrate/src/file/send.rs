//! The end that has the file.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use pageferry_verbs::memory::file_holes;
use vm_memory::GuestAddress;

use super::unchanged::Fingerprint;
use super::{DENSE_FILE, SPARSE_FILE, cannot, holes, map};
use crate::error::{Error, Failure, Result, flatten};
use crate::{DirtyPages, DirtyTracker, GuestRange, HookResult, Migration, Ram, Report, SourceVm};

/// A file that is ready to be sent. Nothing may write to it meanwhile.
#[derive(Debug)]
pub struct Sender {
    file: File,
    path: PathBuf,
    before: Fingerprint,
    ram: Ram,
    holes: Vec<Range<usize>>,
}

impl Sender {
    /// Opens the file at `path`, and finds its holes.
    pub fn open(path: &Path) -> Result<Self> {
        // Without the flag, opening a pipe would wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.map_err(cannot("open", path))?;
        let before = file.metadata().map_err(cannot("open", path))?;
        // Those of /proc claim to be regular and empty.
        let hides_bytes = || before.len() == 0 && file.read_at(&mut [0], 0).is_ok_and(|n| n > 0);
        let len = usize::try_from(before.len()).ok().filter(|_| before.is_file() && !hides_bytes());
        let len = len.ok_or(io::Error::other("it is not a regular file"));
        let len = len.map_err(cannot("send", path))?;
        let ram = map(&file, path, len, libc::PROT_READ)?;
        let before = Fingerprint::of(&file, len).map_err(cannot("read", path))?;
        let holes = file_holes(&file, len).map_err(cannot("read", path))?;
        Ok(Self { file, path: path.to_owned(), before, ram, holes })
    }

    /// The file's length.
    pub fn total_bytes(&self) -> u64 {
        self.ram.total_bytes()
    }

    /// Copies the file to the [`Receiver`](super::Receiver) that listens at `to`. Success means
    /// that it is whole, flushed and under its name there.
    pub fn send(&mut self, migration: &Migration, to: SocketAddr) -> Result<Report, Failure> {
        let is_sparse = holes::are_at_risk(&self.holes, self.before.len);
        let description = if is_sparse { SPARSE_FILE } else { DENSE_FILE };
        let migration = Migration { description: description.to_vec(), ..migration.clone() };
        match flatten(migration.depart(to, &mut Original(self))) {
            // The device can only say that it could not read a file that was cut short.
            Err(Failure::Stayed(cause @ Error::Transfer(_))) => {
                Err(Failure::Stayed(self.check_unchanged().err().unwrap_or(cause)))
            }
            outcome => outcome,
        }
    }

    fn check_unchanged(&self) -> Result<()> {
        if self.before.matches(&self.file).map_err(cannot("read", &self.path))? {
            return Ok(());
        }
        let cause = io::Error::other("it changed meanwhile; stop what writes to it, and try again");
        Err(cannot("send", &self.path)(cause))
    }
}

/// The file as a guest that never writes, and as the tracker that knows its holes.
struct Original<'a>(&'a Sender);

impl DirtyTracker for Original<'_> {
    fn start(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn collect(&mut self, _: &mut DirtyPages) -> io::Result<()> {
        Ok(())
    }

    fn stop(&mut self) {}

    fn take_untouched(&mut self) -> Vec<GuestRange> {
        let file = GuestRange { start: GuestAddress(0), len: usize::MAX };
        self.0.holes.iter().map(|hole| file.part(hole.clone())).collect()
    }
}

impl SourceVm for Original<'_> {
    fn ram(&self) -> HookResult<Ram> {
        Ok(self.0.ram.clone())
    }

    fn tracker(&mut self) -> &mut dyn DirtyTracker {
        self
    }

    fn pause(&mut self) -> HookResult {
        Ok(())
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.0.check_unchanged()?;
        Ok(Vec::new())
    }

    fn resume(&mut self) -> HookResult {
        Ok(())
    }
}
