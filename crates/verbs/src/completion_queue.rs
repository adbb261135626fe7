//! Waiting for completions.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::mailbox::wait_for;
use crate::{Completion, Result, Wake, backend};

/// Where armed completion queues announce themselves. Its descriptor is readable while
/// [`try_next`](Self::try_next) has something to return. Clones share it.
#[derive(Clone)]
pub struct CompletionChannel(pub(crate) Arc<dyn backend::CompletionChannel>);

impl CompletionChannel {
    /// The tag of the next queue that announced itself. Never blocks.
    pub fn try_next(&self) -> Result<Option<u64>> {
        self.0.try_next()
    }

    /// Like [`try_next`](Self::try_next), but waits up to `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<u64> {
        wait_for(self.as_fd(), timeout, || self.try_next())
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Collects the completions of one or more queues. Clones share it; when the last is dropped,
/// its announcements vanish from the channel.
#[derive(Clone)]
pub struct CompletionQueue {
    pub(crate) backend: Arc<dyn backend::CompletionQueue>,
    pub(crate) channel: CompletionChannel,
}

impl CompletionQueue {
    /// The oldest completion, if there is one.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        self.backend.poll()
    }

    /// Makes the next completion that is added announce the queue on its channel, once.
    /// An announcement can also come without a completion.
    pub fn arm(&self, wake: Wake) -> Result<()> {
        self.backend.arm(wake)
    }

    /// Announces the queue now, if it is armed for any completion and still holds some. It is for
    /// programs that poll one batch for each announcement, and does nothing on a NIC.
    pub fn announce_leftovers(&self) {
        self.backend.announce_leftovers();
    }

    /// The channel on which the queue announces itself.
    pub fn channel(&self) -> &CompletionChannel {
        &self.channel
    }

    /// Sleeps up to `timeout` for the oldest completion. It uses up the channel's announcements,
    /// so it is for one thread at a time, on a queue with a channel of its own.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        wait_for(self.channel.as_fd(), timeout, || {
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            while self.channel.try_next()?.is_some() {}
            self.arm(Wake::Any)?;
            self.poll()
        })
    }
}
