//! Moving bytes between memory and a socket with no copy of ours.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::span::Span;
use crate::unbacked::note_socket_fault;

/// The most pieces that one [`send`] or [`receive`] takes; it ignores the rest.
pub const IOV_MAX: usize = libc::UIO_MAXIOV as usize;

/// Bytes to send: a slice, or part of a [`Memory`](crate::Memory).
#[derive(Clone, Copy, Debug)]
pub struct Source<'a>(Bytes<'a, &'a [u8]>);

/// Room to receive into: a slice, or part of a [`Memory`](crate::Memory).
#[derive(Debug)]
pub struct Target<'a>(Bytes<'a, &'a mut [u8]>);

#[derive(Clone, Copy, Debug)]
enum Bytes<'a, S> {
    Slice(S),
    Memory(Span<'a>),
}

impl<'a, S: AsRef<[u8]>> Bytes<'a, S> {
    fn span(&self) -> Option<Span<'a>> {
        if let Self::Memory(span) = self { Some(*span) } else { None }
    }

    fn len(&self) -> usize {
        match self {
            Self::Slice(slice) => slice.as_ref().len(),
            Self::Memory(span) => span.range().len(),
        }
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Bytes::Slice(bytes))
    }
}

impl<'a> Source<'a> {
    pub(crate) fn of(span: Span<'a>) -> Self {
        Self(Bytes::Memory(span))
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What follows the first `count` bytes, which may be nothing.
    #[must_use]
    pub fn skip(self, count: usize) -> Self {
        Self(match self.0 {
            Bytes::Slice(slice) => Bytes::Slice(slice.get(count..).unwrap_or_default()),
            Bytes::Memory(span) => Bytes::Memory(span.clip(span.range().part(count, usize::MAX))),
        })
    }

    /// The first `count` bytes, or all if there are fewer.
    #[must_use]
    pub fn take(self, count: usize) -> Self {
        Self(match self.0 {
            Bytes::Slice(slice) => Bytes::Slice(slice.get(..count).unwrap_or(slice)),
            Bytes::Memory(span) => Bytes::Memory(span.clip(span.range().part(0, count))),
        })
    }

    /// Copies the bytes to the end of `buffer`. Fails only for memory that cannot be backed.
    pub fn append_to(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        match self.0 {
            Bytes::Slice(slice) => buffer.extend_from_slice(slice),
            Bytes::Memory(span) => span.load()?.append_to(buffer),
        }
        Ok(())
    }

    pub(crate) fn is_slice(&self) -> bool {
        self.0.span().is_none()
    }

    pub(crate) fn iovec(&self) -> libc::iovec {
        let start = match self.0 {
            Bytes::Slice(slice) => slice.as_ptr().cast_mut(),
            Bytes::Memory(span) => span.range().start().as_ptr(),
        };
        libc::iovec { iov_base: start.cast(), iov_len: self.len() }
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    fn from(room: &'a mut [u8]) -> Self {
        Self(Bytes::Slice(room))
    }
}

impl<'a> Target<'a> {
    pub(crate) fn of(span: Span<'a>) -> Self {
        Self(Bytes::Memory(span))
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is no room.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What follows the first `count` bytes, which may be nothing.
    #[must_use]
    pub fn skip(self, count: usize) -> Self {
        Self(match self.0 {
            Bytes::Slice(slice) => Bytes::Slice(slice.get_mut(count..).unwrap_or_default()),
            Bytes::Memory(span) => Bytes::Memory(span.clip(span.range().part(count, usize::MAX))),
        })
    }

    /// Copies `bytes` to the start. Fails if they do not fit, or the memory cannot be backed.
    pub fn fill_from(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > self.len() {
            let message = format!("{} bytes do not fit in a target of {}", bytes.len(), self.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        match &mut self.0 {
            Bytes::Slice(slice) => slice[..bytes.len()].copy_from_slice(bytes),
            Bytes::Memory(span) => {
                span.clip(span.range().part(0, bytes.len())).store()?.copy_from(bytes);
            }
        }
        Ok(())
    }

    fn iovec(&mut self) -> libc::iovec {
        let start = match &mut self.0 {
            Bytes::Slice(slice) => slice.as_mut_ptr(),
            Bytes::Memory(span) => span.range().start().as_ptr(),
        };
        libc::iovec { iov_base: start.cast(), iov_len: self.len() }
    }
}

/// Sends from `sources` in one `sendmsg`, and says how many bytes went. Never raises SIGPIPE.
pub fn send(socket: BorrowedFd<'_>, sources: &[Source<'_>]) -> io::Result<usize> {
    let pieces = sources.iter().map(Source::iovec);
    // SAFETY: a source borrows what keeps its bytes mapped, and `sendmsg` only reads them.
    let sent = unsafe { transfer(libc::SYS_sendmsg, socket, pieces, libc::MSG_NOSIGNAL) };
    if is_fault(&sent) {
        note_socket_fault(sources.iter().find_map(|source| source.0.span()?.load().err()));
    }
    sent
}

/// Receives into `targets` in one `recvmsg`, and says how many bytes came.
pub fn receive(socket: BorrowedFd<'_>, targets: &mut [Target<'_>]) -> io::Result<usize> {
    let pieces = targets.iter_mut().map(Target::iovec);
    // SAFETY: a target is a unique borrow, or a part of a `Memory`, to which no reference exists.
    let received = unsafe { transfer(libc::SYS_recvmsg, socket, pieces, 0) };
    if is_fault(&received) {
        note_socket_fault(targets.iter().find_map(|target| target.0.span()?.store().err()));
    }
    received
}

fn is_fault(outcome: &io::Result<usize>) -> bool {
    outcome.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

/// Makes the raw call, because libc's wrappers are points where a thread can be cancelled.
///
/// # Safety
/// `call` is `sendmsg` or `recvmsg`, and may use the memory of `pieces`.
unsafe fn transfer(
    call: libc::c_long,
    socket: BorrowedFd<'_>,
    pieces: impl Iterator<Item = libc::iovec>,
    flags: libc::c_int,
) -> io::Result<usize> {
    let mut vectors = [const { MaybeUninit::<libc::iovec>::uninit() }; IOV_MAX];
    // SAFETY: zeros are a message with no address, pieces or control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    for (vector, piece) in vectors.iter_mut().zip(pieces) {
        vector.write(piece);
        message.msg_iovlen += 1;
    }
    message.msg_iov = vectors.as_mut_ptr().cast();
    loop {
        // SAFETY: the message counts only initialised vectors, for which the caller vouches.
        let moved = unsafe { libc::syscall(call, socket.as_raw_fd(), &raw mut message, flags) };
        match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
