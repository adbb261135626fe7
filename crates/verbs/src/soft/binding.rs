//! Ties a queue pair to what serves it at the moment: a handshake, and then a link.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::counters::Counters;
use super::device::Shared;
use super::fault::Fault;
use super::link::{self, Link, Parts};
use super::qemu;
use super::queues::{Generation, Queues};
use super::reactor::Task;
use crate::backend::{self, Handler, own};
use crate::{Compression, ConnectionEvent, Error, Greeting, Result, Traffic};

pub(super) struct Binding {
    pub queues: Arc<Queues>,
    /// Of the newest generation. Its lock comes before the queues'.
    carrier: Mutex<(Generation, Carrier)>,
}

#[derive(Clone, Default)]
enum Carrier {
    #[default]
    None,
    Handshake(Arc<Task>),
    Link(Weak<Link>),
}

/// One connection of a queue pair, from its handshake on.
#[derive(Clone)]
pub(super) struct Attempt {
    pub binding: Arc<Binding>,
    pub task: Arc<Task>,
    pub handler: Handler<ConnectionEvent>,
    generation: Generation,
    counters: Arc<Counters>,
}

impl Binding {
    pub(super) fn new(queues: Queues) -> Arc<Self> {
        Arc::new(Self { queues: Arc::new(queues), carrier: Mutex::default() })
    }

    /// The one behind the program's handle, which must be of `device`.
    pub(super) fn of(
        queue_pair: Arc<dyn backend::QueuePair>,
        device: &Arc<Shared>,
    ) -> Result<Arc<Self>> {
        let binding = queue_pair.state_for_connection().and_then(|state| own::<Self>(state).ok());
        let binding = binding.filter(|binding| Arc::ptr_eq(&binding.queues.device, device));
        binding.ok_or(Error::Invalid("the queue pair belongs to another device"))
    }

    /// Claims the queue pair for a handshake. `qemu` is there if that is one of QEMU's.
    pub(super) fn begin(
        self: &Arc<Self>,
        qemu: Option<qemu::Peer>,
        handler: Handler<ConnectionEvent>,
    ) -> Result<Attempt> {
        let Queues { device, keys, shared_receives, .. } = &*self.queues;
        let (task, counters) = (Task::new()?, Counters::within(&device.counters));
        let qemu = qemu.filter(|_| shared_receives.is_none());
        let policy =
            qemu.map(|peer| qemu::Policy::new(peer, device, keys, &counters)).transpose()?;
        let mut carrier = self.carrier.lock();
        let generation = self.queues.begin(policy)?;
        *carrier = (generation, Carrier::Handshake(task.clone()));
        Ok(Attempt { binding: self.clone(), task, handler, generation, counters })
    }

    pub(super) fn link(&self) -> Option<Arc<Link>> {
        if let (_, Carrier::Link(link)) = &*self.carrier.lock() { link.upgrade() } else { None }
    }

    /// Ends the connection of `generation`, unless it has ended. The caller holds no lock.
    pub(super) fn end(&self, generation: Generation, fault: Option<Fault>) {
        let carrier = || {
            let (newest, carrier) = self.carrier.lock().clone();
            if newest == generation { carrier } else { Carrier::None }
        };
        self.queues.end(generation, fault, |fault| match carrier() {
            Carrier::Link(link) => link.upgrade().and_then(|link| link.close(fault)),
            _ => fault,
        });
        if let Carrier::Handshake(task) = carrier() {
            task.cancel();
        }
    }
}

impl Attempt {
    /// Connects `parts` to the queue pair and sets them going. With a `greeting`, it reports the
    /// connection as established, once the queue pair knows what the peer can do.
    pub(super) fn start_link(&self, parts: Parts, greeting: Option<Greeting>) -> Result<(), Fault> {
        let (queues, generation) = (&self.binding.queues, self.generation);
        let link = link::assemble(parts, queues, generation, &self.counters, &self.handler)?;
        let mut carrier = self.binding.carrier.lock();
        let is_wanted = queues.attach(generation, link.context.terms, &link.context.dispatcher);
        if is_wanted {
            carrier.1 = Carrier::Link(Arc::downgrade(&link));
        }
        drop(carrier);
        if !is_wanted {
            link.close(None);
        }
        if let Some(greeting) = greeting {
            (self.handler)(ConnectionEvent::Established(greeting));
        }
        link::start(&link);
        Ok(())
    }

    /// The handshake has failed, perhaps after the program was told that it is `established`.
    pub(super) fn fail(&self, fault: Fault, established: bool) {
        self.binding.end(self.generation, Some(fault.clone()));
        (self.handler)(match established {
            true => ConnectionEvent::Ended(Some(fault.error)),
            false => ConnectionEvent::Failed(fault.error),
        });
    }
}

/// The program's handle on an attempt.
pub(super) struct Connection(pub Attempt, pub std::net::SocketAddr);

impl backend::Connection for Connection {
    fn local_addr(&self) -> std::net::SocketAddr {
        self.1
    }

    fn traffic(&self) -> Traffic {
        self.0.counters.sent()
    }

    fn set_compression(&self, compression: Compression) {
        *self.0.binding.queues.compression.lock() = compression;
    }

    fn disconnect(&self) {
        self.0.binding.end(self.0.generation, None);
    }
}
