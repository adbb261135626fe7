//! Pinning pages without a NIC: the kernel pins an io_uring's buffers as it pins a region.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

use linux_raw_sys::io_uring::{io_uring_params, io_uring_register_op as Operation};
use pageferry_verbs::memory::Memory;

/// A ring to which nothing is ever submitted.
pub(super) struct Ring(OwnedFd);

fn checked(result: c_long) -> io::Result<RawFd> {
    RawFd::try_from(result).ok().filter(|&fd| fd >= 0).ok_or_else(io::Error::last_os_error)
}

impl Ring {
    pub(super) fn new() -> io::Result<Self> {
        let mut parameters = MaybeUninit::<io_uring_params>::zeroed();
        // SAFETY: the call takes this structure, in which zeros ask for the defaults.
        let fd = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr()) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        checked(fd).map(|fd| Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub(super) fn pin(&self, memory: &Memory) -> io::Result<()> {
        let buffer = libc::iovec { iov_base: memory.start().0 as *mut _, iov_len: memory.len() };
        self.register(Operation::IORING_REGISTER_BUFFERS, Some(&buffer))
    }

    pub(super) fn unpin(&self) -> io::Result<()> {
        self.register(Operation::IORING_UNREGISTER_BUFFERS, None)
    }

    fn register(&self, operation: Operation, buffer: Option<&libc::iovec>) -> io::Result<()> {
        let (list, count) =
            (buffer.map_or(ptr::null(), ptr::from_ref), u32::from(buffer.is_some()));
        // SAFETY: the list has `count` entries, and with no request the kernel touches no buffer.
        let result = unsafe {
            libc::syscall(
                libc::SYS_io_uring_register,
                self.0.as_raw_fd(),
                operation as u32,
                list,
                count,
            )
        };
        checked(result).map(drop)
    }
}
