//! How much the socket from a program holds.
//!
//! The program's send buffer grows with this socket's window, and what both hold at switchover is
//! downtime. A small window costs processor time, though: a third of all on a fast link.
#![allow(unsafe_code, reason = "no library wraps TCP_WINDOW_CLAMP")]

use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

/// A connection starts with a window of 64 KiB. A buffer that could not hold them would drop some,
/// and the program would stand still for 200 ms.
const LEAST_BUFFER_LEN: usize = 80 << 10;

/// The values are the window in KiB.
#[derive(Clone, Copy)]
pub(crate) enum Buffer {
    /// For one of several streams that share a link which may be slow.
    Small = 32,
    /// For one that may be alone on it.
    Medium = 64,
    /// For a fast link. A listener needs it too, as a window cannot outgrow its scale at the start.
    Large = 256,
}

impl Buffer {
    /// Linux resets the window whenever the size of the packets changes, so apply it often.
    pub(crate) fn apply(self, socket: &Socket) -> io::Result<()> {
        // Linux doubles this size.
        socket.set_recv_buffer_size(LEAST_BUFFER_LEN.max((self as usize) << 10) / 2)?;
        let window = (self as libc::c_int) << 10;
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP);
        // SAFETY: the descriptor is open, and the kernel only reads the four bytes of `window`.
        let status = unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const window).cast(), 4)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
