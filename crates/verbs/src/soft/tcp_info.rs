//! The one figure of `TCP_INFO` that no library exposes.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// `tcpi_rwnd_limited` is this `u64` of `struct tcp_info`, whose layout only ever grows.
const RWND_LIMITED: usize = 176 / 8;

/// How long, in all, sending has waited for the peer's receive window. Zero if it is not known.
pub(super) fn time_held_by_peer(socket: BorrowedFd<'_>) -> Duration {
    let mut info = [0u64; RWND_LIMITED + 1];
    let mut len = libc::socklen_t::try_from(size_of_val(&info)).expect("a small number");
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `info`.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    Duration::from_micros(info[RWND_LIMITED])
}
