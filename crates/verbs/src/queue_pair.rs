//! Queue pairs, where work is posted.

use std::sync::Arc;

use crate::backend::{self, Handler};
use crate::request::total_len;
use crate::{
    Access, CompletionQueue, ConnectionError, Data, Device, Error, Gid, LocalSlice, Operation,
    QueuePairNumber, QueuePairState, RemoteAddr, Request, RequestFlags, Result,
};

/// The shape of a queue pair. Start from [`new`](Self::new) and change the fields that matter.
#[derive(Clone)]
pub struct QueuePairConfig {
    /// Where Sends, Writes, Reads and atomics complete.
    pub send_completions: CompletionQueue,
    /// Where receives complete.
    pub receive_completions: CompletionQueue,
    /// Requests that may be posted and not yet polled.
    pub send_depth: u32,
    /// Receives that may be posted and not yet polled.
    pub receive_depth: u32,
    /// Slices in one request or receive.
    pub max_slices: u32,
    /// Bytes of [`Data::Inline`] in one request.
    pub max_inline: u32,
    /// Takes receives from this queue instead of its own.
    pub shared_receives: Option<SharedReceiveQueue>,
    /// Told when a fault, not a disconnect, puts the queue pair in the error state. It runs on the
    /// device's thread, so it must not block or call the device.
    pub on_fault: Option<Arc<dyn Fn(ConnectionError) + Send + Sync>>,
}

impl QueuePairConfig {
    /// 128 requests and 128 receives of one slice each, all completing on `completions`.
    pub fn new(completions: &CompletionQueue) -> Self {
        Self {
            send_completions: completions.clone(),
            receive_completions: completions.clone(),
            send_depth: 128,
            receive_depth: 128,
            max_slices: 1,
            max_inline: 64,
            shared_receives: None,
            on_fault: None,
        }
    }

    pub(crate) fn parts(&self) -> backend::QueuePairParts {
        backend::QueuePairParts {
            send_completions: self.send_completions.backend.clone(),
            receive_completions: self.receive_completions.backend.clone(),
            shared_receives: self.shared_receives.as_ref().map(|shared| shared.backend.clone()),
            send_depth: self.send_depth,
            receive_depth: self.receive_depth,
            max_slices: self.max_slices,
            max_inline: self.max_inline,
            on_fault: self.on_fault.clone(),
        }
    }
}

/// One end of a reliable connection. Dropping it disconnects.
pub struct QueuePair {
    pub(crate) backend: Arc<dyn backend::QueuePair>,
    pub(crate) config: QueuePairConfig,
    pub(crate) device: Device,
    pub(crate) max_message_len: u32,
}

impl QueuePair {
    /// Its number on the device.
    pub fn number(&self) -> QueuePairNumber {
        self.backend.number()
    }

    /// Where it is in its life.
    pub fn state(&self) -> QueuePairState {
        self.backend.state()
    }

    /// What it was created with.
    pub fn config(&self) -> &QueuePairConfig {
        &self.config
    }

    /// Posts a request. [`Error::QueueFull`] passes once a completion has been polled.
    pub fn post(&self, request: &Request<'_>) -> Result<()> {
        self.check(request)?;
        self.backend.post(request)
    }

    /// Posts all of `requests`, or none if it fails. Only the soft device supports this.
    pub fn post_all(&self, requests: &[Request<'_>]) -> Result<()> {
        requests.iter().try_for_each(|request| self.check(request))?;
        self.backend.post_all(requests)
    }

    #[inline]
    fn check(&self, request: &Request<'_>) -> Result<()> {
        let len = request.data.len() as u64;
        match request.data {
            Data::Registered(slices) => check_slices(slices, self.config.max_slices)?,
            Data::Inline(_) if request.operation.has_response() => {
                return Err(Error::Invalid("only Sends and Writes can carry inline data"));
            }
            Data::Inline(_) => {
                Error::check_limit("the inline data's length", len, self.config.max_inline.into())?;
            }
        }
        Error::check_limit("the request's length", len, self.max_message_len.into())?;
        let atomic =
            matches!(request.operation, Operation::FetchAdd { .. } | Operation::CompareSwap { .. });
        if atomic && len != 8 {
            return Err(Error::Invalid("an atomic needs exactly 8 bytes for its result"));
        }
        Ok(())
    }

    /// Posts buffers for one incoming Send. Receives are filled in posting order.
    pub fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        if self.config.shared_receives.is_some() {
            return Err(Error::Invalid("post receives to the queue pair's shared receive queue"));
        }
        check_slices(buffers, self.config.max_slices)?;
        self.backend.post_receive(id, buffers)
    }

    /// Posts a signalled Send of `from`.
    pub fn send(&self, id: u64, from: LocalSlice) -> Result<()> {
        self.post_signalled(id, Operation::Send { immediate: None }, from)
    }

    /// Posts a signalled Write of `from`.
    pub fn write(&self, id: u64, from: LocalSlice, to: RemoteAddr) -> Result<()> {
        self.post_signalled(id, Operation::Write { to, immediate: None }, from)
    }

    /// Posts a signalled Read that fills `into`.
    pub fn read(&self, id: u64, into: LocalSlice, from: RemoteAddr) -> Result<()> {
        self.post_signalled(id, Operation::Read { from }, into)
    }

    /// Posts `into` for one incoming Send.
    pub fn receive(&self, id: u64, into: LocalSlice) -> Result<()> {
        self.post_receive(id, &[into])
    }

    fn post_signalled(&self, id: u64, operation: Operation, slice: LocalSlice) -> Result<()> {
        let slices = [slice];
        let data = Data::Registered(&slices);
        self.post(&Request { id, operation, data, flags: RequestFlags::SIGNALLED })
    }

    /// Connects to queue pair `number` of the device `peer`, one of its [`Device::gids`], without
    /// a listener. The peer does the same; requests may be posted at once.
    pub fn connect_by_hand(&self, peer: Gid, number: QueuePairNumber) -> Result<()> {
        self.backend.connect_by_hand(peer, number)
    }

    /// Limits the peer to the remote rights in `access`, whatever the regions grant. At first it
    /// has them all. Only the soft device supports this.
    pub fn allow(&self, access: Access) -> Result<()> {
        self.backend.allow(access)
    }

    /// Enters the error state, which disconnects and flushes all that is posted.
    pub fn fail(&self) -> Result<()> {
        self.backend.fail()
    }

    /// Disconnects, forgets all that is posted, and becomes idle again.
    pub fn reset(&self) -> Result<()> {
        self.backend.reset()
    }
}

/// Receives that several queue pairs draw on. Clones share it.
#[derive(Clone)]
pub struct SharedReceiveQueue {
    pub(crate) backend: Arc<dyn backend::SharedReceiveQueue>,
    pub(crate) slices: u32,
}

impl SharedReceiveQueue {
    /// Posts buffers for one incoming Send on any of the queue pairs.
    pub fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        check_slices(buffers, self.slices)?;
        self.backend.post_receive(id, buffers)
    }

    /// Calls `handler` once, on the device's thread, when fewer than `limit` receives are left.
    /// It must not block or call the device.
    pub fn watch(&self, limit: u32, handler: impl Fn() + Send + Sync + 'static) -> Result<()> {
        let handler: Handler<()> = Arc::new(move |()| handler());
        self.backend.watch(limit, handler)
    }
}

fn check_slices(slices: &[LocalSlice], limit: u32) -> Result<()> {
    Error::check_limit("the number of slices", slices.len() as u64, limit.into())?;
    Error::check_limit("the slices' length", total_len(slices) as u64, u32::MAX.into())
}
