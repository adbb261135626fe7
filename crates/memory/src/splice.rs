//! Sending pages by reference, which spares the kernel's copy into the socket.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use crate::Source;

/// What the pipe is asked to hold, in bytes: the longest batch of a lane.
const PIPE_BYTES: libc::c_int = 512 << 10;

/// A pipe through which pages of a [`Memory`](crate::Memory) reach a socket.
///
/// The kernel reads such a page as late as when the peer receives it, so the peer may get bytes
/// that were stored after [`take`](Self::take). Unmapping the page meanwhile does no harm.
#[derive(Debug)]
pub struct Splicer {
    pipe: (PipeReader, PipeWriter),
    held_bytes: usize,
}

impl Splicer {
    /// Opens the pipe.
    pub fn new() -> io::Result<Self> {
        let pipe = io::pipe()?;
        rustix::fs::fcntl_setfl(&pipe.1, rustix::fs::OFlags::NONBLOCK)?;
        // SAFETY: it takes an integer. If it is refused, the pipe only needs more calls.
        unsafe { libc::fcntl(pipe.1.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_BYTES) };
        Ok(Self { pipe, held_bytes: 0 })
    }

    /// Takes as much of `sources` as fits, and says how much that was: slices as copies, and memory by
    /// reference. It stops without an error at pages that cannot be lent.
    pub fn take(&mut self, sources: &[Source<'_>]) -> usize {
        let before = self.held_bytes;
        for alike in sources.chunk_by(|one, next| one.is_slice() == next.is_slice()) {
            let vectors: Vec<_> = alike.iter().map(Source::iovec).collect();
            let (pipe, first, count) = (self.pipe.1.as_raw_fd(), vectors.as_ptr(), vectors.len());
            let call = if alike[0].is_slice() { libc::SYS_writev } else { libc::SYS_vmsplice };
            // SAFETY: a source borrows what keeps its bytes mapped, and both calls only read them.
            // `writev` ignores the fourth argument.
            let taken = unsafe { libc::syscall(call, pipe, first, count, libc::SPLICE_F_NONBLOCK) };
            let taken = usize::try_from(taken).unwrap_or(0);
            self.held_bytes += taken;
            if taken < alike.iter().map(Source::len).sum() {
                break;
            }
        }
        self.held_bytes - before
    }

    /// Moves all that it holds to `socket`. On a closed socket this raises SIGPIPE.
    pub fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while self.held_bytes > 0 {
            let (from, to, none) = (self.pipe.0.as_raw_fd(), socket.as_raw_fd(), null_mut::<i64>());
            let (len, flags) = (self.held_bytes, libc::SPLICE_F_NONBLOCK);
            // SAFETY: it takes two descriptors and no offsets, and touches none of our memory.
            let moved =
                unsafe { libc::syscall(libc::SYS_splice, from, none, to, none, len, flags) };
            self.held_bytes -= usize::try_from(moved).map_err(|_| io::Error::last_os_error())?;
        }
        Ok(())
    }
}
