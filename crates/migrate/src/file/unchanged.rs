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

use super::holes;

/// What a file was like at one time.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Fingerprint {
    len: u64,
    modified: Option<SystemTime>,
    /// `None` if nobody could write to it.
    digest: Option<u64>,
}

impl Fingerprint {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        Self::take(file, may_have_writer(file))
    }

    /// Whether `file` is still like this. A writer that has come since counts as a change.
    pub(super) fn matches(&self, file: &File) -> io::Result<bool> {
        let with_digest = self.digest.is_some();
        Ok((with_digest || !may_have_writer(file)) && *self == Self::take(file, with_digest)?)
    }

    fn take(file: &File, with_digest: bool) -> io::Result<Self> {
        let status = file.metadata()?;
        let digest = with_digest.then(|| digest(file, status.len())).transpose()?;
        Ok(Self { len: status.len(), modified: status.modified().ok(), digest })
    }
}

/// The kernel grants a read lease only on a file that nobody has open, or mapped, for writing.
fn may_have_writer(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    let fd = file.as_raw_fd();
    // SAFETY: these requests take integers. A writer that comes during the lease raises a signal,
    // so one is chosen that is ignored by default.
    unsafe {
        libc::fcntl(fd, F_SETSIG, libc::SIGURG) != 0
            || libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) != 0
            || libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK) != 0
    }
}

/// Blocks of zeros are left out, so a hole counts the same whether or not it gets a page.
fn digest(file: &File, len: u64) -> io::Result<u64> {
    const BLOCK: usize = 4096;
    const READ_LEN: u64 = 256 << 10;
    let (mut hasher, mut buffer, mut start) = (DefaultHasher::new(), Vec::new(), 0);
    let holes = holes::find(file, len)?.into_iter().map(|hole| (hole.start.0, hole.len as u64));
    for (end, hole_len) in holes.chain([(len, 0)]) {
        start -= start % BLOCK as u64;
        while start < end {
            let wanted = (end.next_multiple_of(BLOCK as u64).min(len) - start).min(READ_LEN);
            buffer.resize(wanted.try_into().map_err(io::Error::other)?, 0);
            file.read_exact_at(&mut buffer, start)?;
            for block in buffer.chunks(BLOCK) {
                if *block != [0; BLOCK][..block.len()] {
                    hasher.write_u64(start);
                    hasher.write(block);
                }
                start += block.len() as u64;
            }
        }
        start = start.max(end + hole_len);
        if start == len {
            break;
        }
    }
    Ok(hasher.finish())
}
