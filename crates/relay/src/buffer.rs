//! How much the socket from a program holds.
//!
//! The program's send buffer grows with this one, and what both hold at switchover is downtime.
//! A small one costs processor time, though: up to a third of all on a fast link.
//!
//! A buffer may only grow. One that shrank would drop packets for which it has offered room, and
//! the program would stand still for 200 ms.
#![allow(unsafe_code, reason = "no library wraps these two socket options")]

use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;

/// The values are KiB, which Linux doubles.
#[derive(Clone, Copy)]
pub(crate) enum Buffer {
    /// For one of several streams that share a link which may be slow.
    Small = 16,
    /// For one that may be alone on it.
    Medium = 32,
    /// For a fast link.
    Large = 128,
}

impl Buffer {
    pub(crate) fn apply(self, socket: &Socket) -> io::Result<()> {
        if socket.recv_buffer_size()? > (self as usize) << 11 {
            return Ok(());
        }
        socket.set_recv_buffer_size((self as usize) << 10)?;
        // Otherwise the window stays at what an earlier size allowed.
        set_option(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, (self as c_int) << 11)
    }

    /// Makes the connections of `listener` start small, with a window scale that lets them grow.
    pub(crate) fn start_small(listener: &Socket) -> io::Result<()> {
        listener.set_recv_buffer_size((Self::Small as usize) << 10)?;
        // Linux has this from 5.15 on. Without it, no window grows beyond 64 KiB.
        let _ = set_option(listener, libc::SOL_SOCKET, libc::SO_BUF_LOCK, 0);
        Ok(())
    }
}

fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel only reads the four bytes of `value`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
