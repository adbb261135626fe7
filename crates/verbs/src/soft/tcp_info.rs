//! The figures of `TCP_INFO`, which no library exposes. Each is zero if the kernel does not say.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;

pub(super) struct TcpInfo(tcp_info);

impl TcpInfo {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Self {
        // SAFETY: the structure is all integers, for which zeros are valid.
        let mut info: tcp_info = unsafe { std::mem::zeroed() };
        let mut len = libc::socklen_t::try_from(size_of::<tcp_info>()).expect("a small number");
        let (fd, room) = (socket.as_raw_fd(), (&raw mut info).cast());
        // SAFETY: the kernel writes at most `len` bytes, the size of `info`, and any bytes are valid there.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, room, &raw mut len) };
        Self(info)
    }

    /// Whether data or a probe is out, and the peer's host has acknowledged nothing for `time`.
    pub(super) fn is_unacknowledged_for(&self, time: Duration) -> bool {
        (self.0.tcpi_unacked > 0 || self.0.tcpi_probes > 0)
            && Duration::from_millis(self.0.tcpi_last_ack_recv.into()) >= time
    }

    pub(super) fn has_received_within(&self, time: Duration) -> bool {
        Duration::from_millis(self.0.tcpi_last_data_recv.into()) < time
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.0.tcpi_notsent_bytes > 0
    }

    pub(super) fn acked_bytes(&self) -> u64 {
        self.0.tcpi_bytes_acked
    }

    pub(super) fn shortest_round_trip(&self) -> Duration {
        Duration::from_micros(self.0.tcpi_min_rtt.into())
    }

    /// Whether the peer is within one site.
    pub(super) fn is_nearby(&self) -> bool {
        self.shortest_round_trip() < Duration::from_millis(1)
    }

    /// How long, in all, data has waited for the link. Nearby, a full receive window is the peer's
    /// doing; on a long link it is the round trip's.
    pub(super) fn time_on_link(&self) -> Duration {
        let for_peer_us = if self.is_nearby() { self.0.tcpi_rwnd_limited } else { 0 };
        Duration::from_micros(self.0.tcpi_busy_time.saturating_sub(for_peer_us))
    }
}
