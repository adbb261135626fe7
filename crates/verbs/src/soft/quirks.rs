//! What the device does only because a known program or peer depends on it. QEMU has [`super::qemu`].

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::reactor::Task;

/// The kernel's siw replies before it is ready, and misses a frame that comes sooner than this.
pub(super) const SIW_SETTLES_AFTER_REPLYING: Duration = Duration::from_millis(50);
/// The kernel's siw drops a connection if a frame arrives before it has read our reply, and it
/// never says when it has. So we let it speak first, or wait this long.
pub(super) const SIW_READS_OUR_REPLY: Duration = Duration::from_millis(200);
/// perftest and qperf tell their client to connect just before they listen, and count on its being
/// slower than we are. So a refused connection is tried again after each of these pauses.
pub(super) const PERFTEST_REDIAL_PAUSES_MS: [u64; 7] = [1, 2, 4, 8, 16, 32, 64];
/// `ib_send_bw -e` sleeps on its send queue while it waits for a credit, which its peer writes as
/// this many bytes. Only an event without a completion, which the verbs allow, gets it going.
pub(super) const PERFTEST_CREDIT_BYTES: usize = size_of::<u32>();
/// QEMU fails a migration whose disconnect it notices before its last message. `ibv_rc_pingpong`
/// connects by hand, expects no disconnect at all, and fails on a flushed receive beside its last
/// good one. So on such connections a disconnect waits up to this long for receives to be polled.
pub(super) const DISCONNECT_LINGERS: Duration = Duration::from_millis(200);
/// A handshake that is stuck, or a stranger that says nothing, holds the next up no longer than this.
pub(super) const PERFTEST_LONGEST_WAIT_FOR_TURN: Duration = Duration::from_millis(150);

/// perftest starts many connections at once, and pairs its queue pairs by the order in which the
/// listener hears of them. So handshakes with one destination keep the order in which they began.
#[derive(Default)]
pub(super) struct HandshakeOrder(Mutex<VecDeque<(SocketAddr, Arc<Task>)>>);

/// A task's place in that order, which it leaves when this is dropped.
pub(super) struct Turn {
    order: Arc<HandshakeOrder>,
    destination: SocketAddr,
    task: Arc<Task>,
}

impl HandshakeOrder {
    pub(super) fn join(self: &Arc<Self>, destination: SocketAddr, task: &Arc<Task>) -> Turn {
        self.0.lock().push_back((destination, task.clone()));
        Turn { order: self.clone(), destination, task: task.clone() }
    }

    fn first(&self, destination: SocketAddr) -> Option<Arc<Task>> {
        self.0.lock().iter().find(|(to, _)| *to == destination).map(|(_, task)| task.clone())
    }
}

impl Turn {
    pub(super) fn has_come(&self) -> bool {
        self.order.first(self.destination).is_some_and(|first| Arc::ptr_eq(&first, &self.task))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.order.0.lock().retain(|(_, task)| !Arc::ptr_eq(task, &self.task));
        if let Some(next) = self.order.first(self.destination) {
            next.wake();
        }
    }
}
