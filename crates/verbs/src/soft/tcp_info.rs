//! The figures of `TCP_INFO` that no library exposes. Each is zero if the kernel does not say.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// The start of `struct tcp_info`, whose layout only ever grows.
#[derive(Default)]
#[repr(C)]
pub(super) struct TcpInfo {
    _states: [u8; 3],
    probes: u8,
    _options: [u32; 5],
    unacknowledged: u32,
    _losses: [u32; 7],
    last_acknowledgement_ms: u32,
    _metrics: [u32; 22],
    min_rtt_us: u32,
    _between: [u64; 2],
    busy_us: u64,
    rwnd_limited_us: u64,
}

const _: () = assert!(size_of::<TcpInfo>() == 184);

impl TcpInfo {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Self {
        let mut info = Self::default();
        let mut len = libc::socklen_t::try_from(size_of::<Self>()).expect("a small number");
        let (fd, room) = (socket.as_raw_fd(), (&raw mut info).cast());
        // SAFETY: the kernel writes at most `len` bytes, the size of `info`, which is all integers.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, room, &raw mut len) };
        info
    }

    /// Whether data or a probe is out, and the peer's host has acknowledged nothing for `time`.
    pub(super) fn is_unacknowledged_for(&self, time: Duration) -> bool {
        (self.unacknowledged > 0 || self.probes > 0)
            && Duration::from_millis(self.last_acknowledgement_ms.into()) >= time
    }

    pub(super) fn shortest_round_trip(&self) -> Duration {
        Duration::from_micros(self.min_rtt_us.into())
    }

    /// How long, in all, data has been on its way without waiting for the peer's receive window.
    pub(super) fn time_on_link(&self) -> Duration {
        Duration::from_micros(self.busy_us.saturating_sub(self.rwnd_limited_us))
    }
}
