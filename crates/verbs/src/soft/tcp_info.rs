//! The figures of `TCP_INFO` that no library exposes. Each is zero if the kernel does not say.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// The start of `struct tcp_info`, whose layout only ever grows.
#[repr(C)]
pub(super) struct TcpInfo {
    _earlier: [u32; 37],
    min_rtt_us: u32,
    _between: [u64; 2],
    busy_us: u64,
    rwnd_limited_us: u64,
}

impl TcpInfo {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Self {
        let mut info = Self {
            _earlier: [0; 37],
            min_rtt_us: 0,
            _between: [0; 2],
            busy_us: 0,
            rwnd_limited_us: 0,
        };
        let mut len = libc::socklen_t::try_from(size_of::<Self>()).expect("a small number");
        let (fd, room) = (socket.as_raw_fd(), (&raw mut info).cast());
        // SAFETY: the kernel writes at most `len` bytes, the size of `info`, which is all integers.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, room, &raw mut len) };
        info
    }

    pub(super) fn shortest_round_trip(&self) -> Duration {
        Duration::from_micros(self.min_rtt_us.into())
    }

    /// How long, in all, data has been on its way without waiting for the peer's receive window.
    pub(super) fn time_on_link(&self) -> Duration {
        Duration::from_micros(self.busy_us.saturating_sub(self.rwnd_limited_us))
    }
}
