//! One non-blocking TCP connection. Its calls return `None` where they would block.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};

use pageferry_memory::{Source, Target};
use socket2::Socket;

use super::fault::{Fault, Outcome};

/// What is queued at switchover is downtime, and a short queue stays in the cache.
const MAX_UNSENT: u32 = 512 << 10;

pub(super) struct Stream {
    socket: Socket,
}

impl Stream {
    pub(super) fn new(socket: Socket) -> Outcome<Self> {
        socket.set_tcp_nodelay(true).map_err(Fault::socket)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT).map_err(Fault::socket)?;
        Ok(Self { socket })
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// How many bytes have been copied out of `sources`.
    pub(super) fn send(&self, sources: &[Source<'_>]) -> Outcome<Option<usize>> {
        unless_blocked(pageferry_memory::send(self.as_fd(), sources))
    }

    /// How many bytes have arrived in `targets`; 0 at the end of the stream.
    pub(super) fn receive(&self, targets: &mut [Target<'_>]) -> Outcome<Option<usize>> {
        unless_blocked(pageferry_memory::receive(self.as_fd(), targets))
    }

    /// Leaves the socket's next byte where it is; `Some(None)` at the end of the stream.
    pub(super) fn peek(&self) -> Outcome<Option<Option<u8>>> {
        let mut byte = [0];
        let peeked = rustix::net::recv(self, &mut byte, rustix::net::RecvFlags::PEEK);
        unless_blocked(peeked.map(|(len, _)| (len > 0).then_some(byte[0])).map_err(io::Error::from))
    }

    /// Hands on what an earlier `send` has held back.
    pub(super) fn flush(&self) -> Outcome<Option<()>> {
        Ok(Some(()))
    }

    /// Ends the sending direction, behind all that has been sent.
    pub(super) fn finish(&self) -> Outcome<Option<()>> {
        unless_blocked(self.socket.shutdown(Shutdown::Write))
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) fn unless_blocked<T>(result: io::Result<T>) -> Outcome<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(Fault::socket(error)),
    }
}
