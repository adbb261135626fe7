//! The one thread that waits for the events and deadlines of all NICs. It starts at first need.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pageferry_memory::{PerProcess, spawn_quiet};
use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

struct Reactor {
    epoll: OwnedFd,
    actions: Mutex<HashMap<u64, Arc<dyn Fn() + Send + Sync>>>,
}

/// Ends a [`watch`] when dropped. An action that has begun may still finish.
pub(super) struct Watch {
    reactor: Arc<Reactor>,
    /// Our own copy, which stays valid whatever its owner closes.
    fd: OwnedFd,
    token: u64,
}

/// Makes `fd` non-blocking, and runs `action` on the event thread whenever it is readable, for as
/// long as `owner` lives.
pub(super) fn watch<T: Send + Sync + 'static>(
    fd: BorrowedFd<'_>,
    owner: &Arc<T>,
    action: fn(&Arc<T>),
) -> io::Result<Watch> {
    rustix::io::ioctl_fionbio(fd, true)?;
    let owner = Arc::downgrade(owner);
    let action = move || owner.upgrade().iter().for_each(action);
    Watch::new(fd.try_clone_to_owned()?, EventFlags::IN, Arc::new(action))
}

/// Runs `action` once on the event thread, after `delay`.
pub(super) fn after(
    delay: Duration,
    action: impl Fn() + Send + Sync + 'static,
) -> io::Result<Watch> {
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    let it_value = Timespec::try_from(delay).map_err(io::Error::other)?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)?;
    Watch::new(timer, EventFlags::IN | EventFlags::ONESHOT, Arc::new(action))
}

impl Watch {
    fn new(
        fd: OwnedFd,
        flags: EventFlags,
        action: Arc<dyn Fn() + Send + Sync>,
    ) -> io::Result<Self> {
        static TOKENS: AtomicU64 = AtomicU64::new(0);
        let token = TOKENS.fetch_add(1, Ordering::Relaxed);
        let watch = Self { reactor: Reactor::get()?, fd, token };
        watch.reactor.actions.lock().insert(watch.token, action);
        epoll::add(&watch.reactor.epoll, &watch.fd, EventData::new_u64(watch.token), flags)?;
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.reactor.epoll, &self.fd);
        // The action may own other watches, so it is dropped outside the lock.
        let action = self.reactor.actions.lock().remove(&self.token);
        drop(action);
    }
}

impl Reactor {
    fn get() -> io::Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Option<Arc<Reactor>>>> = PerProcess::new();
        let mut current = CURRENT.get().lock();
        if let Some(reactor) = &*current {
            return Ok(reactor.clone());
        }
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let reactor = Arc::new(Self { epoll, actions: Mutex::default() });
        let served = reactor.clone();
        spawn_quiet("pf-nic-events", move || served.serve())?;
        Ok(current.insert(reactor).clone())
    }

    fn serve(&self) {
        let mut ready = Vec::with_capacity(16);
        loop {
            // With all signals blocked, only a debugger can interrupt this.
            let _ = epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut ready), None);
            for event in ready.drain(..) {
                let action = self.actions.lock().get(&{ event.data }.u64()).cloned();
                if let Some(action) = action {
                    action();
                }
            }
        }
    }
}
