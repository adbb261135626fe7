//! Finding the holes of the tmpfs file or memfd behind a shared mapping.
#![allow(unsafe_code)]

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FileType, Mode, OFlags, SeekFrom, fstat, fstatfs, open, seek};
use rustix::io::Errno;

use crate::pagemap;
use crate::procfs::Own;
use crate::{FileId, MappingUsage, PageSize};

/// The file, opened anew: seeking on the program's own descriptor would move its position.
#[derive(Debug)]
pub(crate) struct SparseFile(Option<OwnedFd>);

impl SparseFile {
    pub(crate) fn behind(usage: &MappingUsage) -> Option<Self> {
        if usage.transparent_eligible && !collapsing_keeps_data_visible(usage) {
            return None;
        }
        let handle = handle_behind(usage)?;
        let is_tmpfs = i128::from(fstatfs(&handle).ok()?.f_type) == i128::from(libc::TMPFS_MAGIC);
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        is_tmpfs
            .then(|| open(link_to(&handle), flags, Mode::empty()).ok())?
            .map(|file| Self(Some(file)))
    }

    /// How many bytes from `position` on are certainly a hole. Swapped pages count as data.
    pub(crate) fn hole_len(&self, position: u64) -> usize {
        let Some(file) = &self.0 else { return 0 };
        let end = match seek(file, SeekFrom::Data(position)) {
            Ok(data) => data,
            // No more data. Beyond the file's end there are no zeros either.
            Err(Errno::NXIO) => fstat(file).map_or(0, |status| status.st_size.cast_unsigned()),
            Err(_) => 0,
        };
        let whole_pages = end - end % PageSize::base().bytes() as u64;
        usize::try_from(whole_pages.saturating_sub(position)).unwrap_or(0)
    }
}

/// Before Linux 6.4, data looks like a hole while it is being gathered into a huge page. Having
/// `PAGEMAP_SCAN` shows that the kernel is newer.
fn collapsing_keeps_data_visible(usage: &MappingUsage) -> bool {
    let page = usage.mapping.range.part(0, PageSize::base().bytes());
    Own::Pagemap.descriptor().and_then(|pagemap| pagemap::huge_ranges(pagemap, page)).is_ok()
}

fn leads_to(link: &Path, usage: &MappingUsage) -> bool {
    fs::read_link(link).is_ok_and(|target| target == usage.name)
}

fn link_to(handle: &OwnedFd) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

/// An `O_PATH` descriptor of the regular file that is mapped. Opening and closing one has no
/// effect on a file, whatever it turns out to be.
pub(crate) fn handle_behind(usage: &MappingUsage) -> Option<OwnedFd> {
    let ((id, _), range) = (usage.mapping.file()?, usage.mapping.range);
    // This link works only with privilege, and a memfd has no path, so look among the
    // program's descriptors too.
    let link = format!("/proc/self/map_files/{:x}-{:x}", range.start().0, range.end().0);
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut candidates = [PathBuf::from(link), usage.name.clone()]
        .into_iter()
        .chain(descriptors.map(|entry| entry.path()).filter(|path| leads_to(path, usage)));
    candidates.find_map(|path| {
        let handle = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let status = fstat(&handle).ok()?;
        // The name matters too: System V segments number their inodes apart from memfds.
        let is_it = FileId { device: status.st_dev, inode: status.st_ino } == id
            && leads_to(&link_to(&handle), usage)
            && FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        is_it.then_some(handle)
    })
}

/// Whether anybody, this process included, may hold a record lock on the file.
fn may_be_locked(file: &OwnedFd) -> bool {
    // SAFETY: zeros are a valid `flock`, which then spans the whole file, and the request takes one.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        lock.l_type = libc::F_WRLCK.try_into().unwrap_or_default();
        libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) != 0
            || i32::from(lock.l_type) != libc::F_UNLCK
    }
}

impl Drop for SparseFile {
    /// Closing any descriptor of a file drops the process's POSIX locks on it, so one that is
    /// locked stays open until a later drop finds it free.
    fn drop(&mut self) {
        static WAITING: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());
        let locked = self.0.take().filter(may_be_locked);
        // Never wait for the lock: a fork may have left it held.
        match WAITING.try_lock() {
            Ok(mut waiting) => {
                waiting.retain(may_be_locked);
                waiting.extend(locked);
            }
            Err(_) => std::mem::forget(locked),
        }
    }
}
