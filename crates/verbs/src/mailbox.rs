//! A queue of events with a descriptor to wait on.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::{Error, Result};

/// A queue whose descriptor is readable exactly while the queue holds something.
#[derive(Debug)]
pub struct Mailbox<T> {
    /// The descriptor changes only under this lock, so it never blocks, whatever its flags.
    queue: Mutex<VecDeque<T>>,
    signal: OwnedFd,
}

impl<T> Mailbox<T> {
    /// An empty mailbox.
    pub fn new() -> io::Result<Self> {
        Ok(Self { queue: Mutex::default(), signal: eventfd(0, EventfdFlags::CLOEXEC)? })
    }

    /// Adds `item` at the back.
    pub fn push(&self, item: T) {
        let mut queue = self.queue.lock();
        queue.push_back(item);
        if queue.len() == 1 {
            // An eventfd at 0 always takes a 1.
            let _ = rustix::io::write(&self.signal, &1u64.to_ne_bytes());
        }
    }

    /// Takes the oldest item, if there is one.
    pub fn try_pop(&self) -> Option<T> {
        let mut queue = self.queue.lock();
        let item = queue.pop_front()?;
        self.lower_signal_if_empty(&queue);
        Some(item)
    }

    /// Takes the oldest item, waiting for one up to `timeout`.
    pub fn pop(&self, timeout: Duration) -> Result<T> {
        wait_for(self.as_fd(), timeout, || Ok(self.try_pop()))
    }

    /// Takes out every item that is `wanted`, in order.
    pub fn extract(&self, wanted: impl FnMut(&T) -> bool) -> VecDeque<T> {
        let mut queue = self.queue.lock();
        let (taken, kept): (VecDeque<T>, _) = queue.drain(..).partition(wanted);
        *queue = kept;
        if !taken.is_empty() {
            self.lower_signal_if_empty(&queue);
        }
        taken
    }

    fn lower_signal_if_empty(&self, queue: &VecDeque<T>) {
        if queue.is_empty() {
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
        }
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

/// Repeats `attempt` whenever `fd` is readable, until it yields something or `timeout` is over.
pub(crate) fn wait_for<T>(
    fd: BorrowedFd<'_>,
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        let left = timeout.checked_sub(began.elapsed()).ok_or(Error::TimedOut(timeout))?;
        match poll(&mut [PollFd::new(&fd, PollFlags::IN)], Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}
