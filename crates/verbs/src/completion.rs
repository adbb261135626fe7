//! Completions, and waiting for them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::mailbox::wait_for;
use crate::{Error, QueuePairNumber, Result, Status, backend};

/// The outcome of a request. If it failed, only `id`, `status` and `queue_pair` count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The request's id.
    pub id: u64,
    /// How it went.
    pub status: Status,
    /// What it was.
    pub kind: Completed,
    /// Bytes received or read. The soft device counts those sent or written too.
    pub len: u32,
    /// The immediate value that came with a receive.
    pub immediate: Option<u32>,
    /// Where it was posted, or which queue pair used a shared receive.
    pub queue_pair: QueuePairNumber,
}

impl Completion {
    /// Turns a failure into an error.
    pub fn check(self) -> Result<Self> {
        match self.status {
            Status::Success => Ok(self),
            status => Err(Error::Failed { id: self.id, status }),
        }
    }
}

/// The kind of request that completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named after the operations")]
pub enum Completed {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
    /// A receive that a Send filled.
    Receive,
    /// A receive that a Write with an immediate value used up.
    ReceiveWrite,
}

/// Which completion makes an armed queue announce itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
    /// The next solicited receive or failure.
    Solicited,
    /// The next of any kind.
    Any,
}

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
