//! Noticing that a file changes while it is sent.
//!
//! A write through a mapping may change neither its length nor its modification time. So a file
//! that anybody has open for writing is also read before and after, and its digests compared.
#![allow(unsafe_code)]

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use linux_raw_sys::general::F_SETSIG;
use pageferry_verbs::memory::file_holes;

/// What a file was like at one time.
#[derive(Debug)]
pub(super) struct Fingerprint {
    pub(super) len: usize,
    modified: Option<SystemTime>,
    /// `None` if nobody could write to it.
    digest: Option<u64>,
}

impl Fingerprint {
    /// Of a `file` that was found to have `len` bytes.
    pub(super) fn of(file: &File, len: usize) -> io::Result<Self> {
        let modified = file.metadata()?.modified().ok();
        Ok(Self {
            len,
            modified,
            digest: may_have_writer(file).then(|| digest(file, len)).transpose()?,
        })
    }

    /// Whether `file` is still like this. A writer that has come since counts as a change.
    pub(super) fn matches(&self, file: &File) -> io::Result<bool> {
        let now = file.metadata()?;
        Ok((now.len(), now.modified().ok()) == (self.len as u64, self.modified)
            && match self.digest {
                Some(before) => before == digest(file, self.len)?,
                None => !may_have_writer(file),
            })
    }
}

/// The kernel grants a read lease only on a file that nobody has open, or mapped, for writing.
fn may_have_writer(file: &File) -> bool {
    let fd = file.as_raw_fd();
    // SAFETY: these requests take integers. A writer that comes during the lease raises a signal,
    // so one is chosen that is ignored by default.
    unsafe {
        libc::fcntl(fd, F_SETSIG.cast_signed(), libc::SIGURG) != 0
            || libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) != 0
            || libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK) != 0
    }
}

/// Blocks of zeros are left out, so a hole counts the same whether or not it gets a page.
fn digest(file: &File, len: usize) -> io::Result<u64> {
    const BLOCK_LEN: usize = 4096;
    let (mut hasher, mut buffer, mut start) = (DefaultHasher::new(), vec![0; 64 * BLOCK_LEN], 0);
    for hole in file_holes(file, len)?.into_iter().chain(std::iter::once(len..len)) {
        let end = len.min(hole.start.next_multiple_of(BLOCK_LEN));
        while start < end {
            let bytes = &mut buffer[..(end - start).min(64 * BLOCK_LEN)];
            file.read_exact_at(bytes, start as u64)?;
            for block in bytes.chunks(BLOCK_LEN) {
                if *block != [0; BLOCK_LEN][..block.len()] {
                    hasher.write_usize(start);
                    hasher.write(block);
                }
                start += block.len();
            }
        }
        start = start.max(if hole.end == len { len } else { hole.end - hole.end % BLOCK_LEN });
    }
    Ok(hasher.finish())
}
