//! Waiting for descriptors.

use std::io;
use std::time::Duration;

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

/// Returns when a descriptor is ready, `timeout` is over, or a signal has come.
pub(crate) fn sleep_on(watched: &mut [PollFd<'_>], timeout: Duration) -> io::Result<()> {
    match poll(watched, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
