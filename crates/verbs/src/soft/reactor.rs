//! The threads that drive all sockets of the process, started when first needed.
//!
//! A task is a future that stays on one thread. It is polled when a socket that it watches changes,
//! when its alarm is due, and when it is woken.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Registry, Token};
use pageferry_memory::{PerProcess, spare_threads, spawn_quiet};
use parking_lot::Mutex;

/// An address has its one lane, so a lane that lags holds the rest up. With more threads than
/// cores, a small host's scheduler evens that out: on two cores, four lanes carry long Writes a
/// sixth faster than two.
const MIN_THREADS: u8 = 4;
const MAX_THREADS: u8 = 32;
const WAKER: Token = Token(usize::MAX);

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

/// How many threads there are at most.
pub(super) fn width() -> u8 {
    static WIDTH: OnceLock<u8> = OnceLock::new();
    *WIDTH.get_or_init(|| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        u8::try_from(cores).unwrap_or(u8::MAX).clamp(MIN_THREADS, MAX_THREADS)
    })
}

#[derive(Default)]
struct Pool {
    threads: Vec<Arc<Thread>>,
    /// [`width`], or fewer where the process is short of threads or address space.
    max_threads: usize,
    tasks: usize,
}

impl Pool {
    /// The thread for the next task. It fails only if not even one can be started.
    fn next_thread(&mut self) -> io::Result<Arc<Thread>> {
        if self.threads.is_empty() {
            self.max_threads = spare_threads()?.min(width().into());
        }
        let index = self.tasks % self.max_threads;
        if index == self.threads.len() {
            match Thread::start(index) {
                Ok(thread) => self.threads.push(thread),
                Err(error) if index == 0 => return Err(error),
                Err(_) => self.max_threads = index,
            }
        }
        Ok(self.threads[index % self.max_threads].clone())
    }
}

struct Thread {
    registry: Registry,
    waker: mio::Waker,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    started: Vec<(Arc<Task>, Work)>,
    woken: Vec<Token>,
    asleep: bool,
}

pub(super) struct Task {
    thread: Arc<Thread>,
    token: Token,
    woken: AtomicBool,
    hung_up: AtomicBool,
    cancelled: AtomicBool,
    alarm: Mutex<Option<Instant>>,
}

impl Task {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Self::spread(1)?.remove(0))
    }

    /// Tasks on as many different threads as possible.
    pub(super) fn spread(count: usize) -> io::Result<Vec<Arc<Self>>> {
        static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
        let mut pool = POOL.get().lock();
        let mut task = || {
            // A C program gets only an errno, so the cause goes to the log.
            let thread = pool.next_thread().inspect_err(|error| tracing::error!("{error}"))?;
            pool.tasks += 1;
            Ok(Arc::new(Self {
                thread,
                token: Token(pool.tasks),
                woken: AtomicBool::new(false),
                hung_up: AtomicBool::new(false),
                cancelled: AtomicBool::new(false),
                alarm: Mutex::new(None),
            }))
        };
        (0..count).map(|_| task()).collect()
    }

    pub(super) fn id(&self) -> usize {
        self.token.0
    }

    /// Runs `work` to its end. Call it once.
    pub(super) fn start(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        self.thread.post(|inbox| inbox.started.push((self.clone(), Box::pin(work))));
    }

    pub(super) fn wake(&self) {
        if !self.woken.swap(true, Ordering::AcqRel) {
            self.thread.post(|inbox| inbox.woken.push(self.token));
        }
    }

    /// Polls the task again by `when`. It holds until the next poll, and is for the task itself.
    pub(super) fn wake_at(&self, when: Instant) {
        let mut alarm = self.alarm.lock();
        *alarm = Some(alarm.map_or(when, |set| set.min(when)));
    }

    /// Asks the task to give up.
    pub(super) fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::SeqCst)
    }

    /// Whether the peer has closed a watched socket, perhaps behind data that is still unread.
    pub(super) fn saw_hangup(&self) -> bool {
        self.hung_up.load(Ordering::Relaxed)
    }

    /// Events are edge-triggered. For the task itself, so that none comes before it has started.
    pub(super) fn watch(&self, socket: impl AsFd) -> io::Result<()> {
        self.hung_up.store(false, Ordering::Relaxed);
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.thread.registry.register(
            &mut SourceFd(&socket.as_fd().as_raw_fd()),
            self.token,
            interest,
        )
    }

    /// Switches events for a watched socket's input off, or on again. For the task itself.
    pub(super) fn heed_input(&self, socket: impl AsFd, heed: bool) -> io::Result<()> {
        let interest =
            if heed { Interest::READABLE | Interest::WRITABLE } else { Interest::WRITABLE };
        let socket = socket.as_fd().as_raw_fd();
        self.thread.registry.reregister(&mut SourceFd(&socket), self.token, interest)
    }

    pub(super) fn unwatch(&self, socket: impl AsFd) -> io::Result<()> {
        self.thread.registry.deregister(&mut SourceFd(&socket.as_fd().as_raw_fd()))
    }
}

impl Thread {
    fn start(index: usize) -> io::Result<Arc<Self>> {
        let poll = mio::Poll::new()?;
        let (registry, waker) =
            (poll.registry().try_clone()?, mio::Waker::new(poll.registry(), WAKER)?);
        let thread = Arc::new(Self { registry, waker, inbox: Mutex::default() });
        let runner =
            Runner { thread: thread.clone(), poll, tasks: HashMap::new(), alarms: BTreeSet::new() };
        spawn_quiet(format!("pageferry-{index}"), move || runner.run())?;
        Ok(thread)
    }

    fn post(&self, add: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        add(&mut inbox);
        let asleep = std::mem::take(&mut inbox.asleep);
        drop(inbox);
        if asleep && let Err(error) = self.waker.wake() {
            tracing::error!("cannot wake a device thread: {error}");
        }
    }
}

struct Running {
    task: Arc<Task>,
    work: Work,
    alarm: Option<Instant>,
}

struct Runner {
    thread: Arc<Thread>,
    poll: mio::Poll,
    tasks: HashMap<Token, Running>,
    alarms: BTreeSet<(Instant, Token)>,
}

impl Runner {
    fn run(mut self) {
        let (mut events, mut due) = (Events::with_capacity(256), Vec::new());
        loop {
            let timeout = self.fall_asleep();
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return tracing::error!("a device thread cannot wait for its sockets: {error}");
                }
                _ => self.collect(&events, &mut due),
            }
            due.sort_unstable();
            due.dedup();
            due.drain(..).for_each(|token| self.give_turn(token));
        }
    }

    /// How long to wait for events.
    fn fall_asleep(&self) -> Option<Duration> {
        let mut inbox = self.thread.inbox.lock();
        inbox.asleep = inbox.started.is_empty() && inbox.woken.is_empty();
        let until_alarm =
            |&(when, _): &(Instant, Token)| when.saturating_duration_since(Instant::now());
        if inbox.asleep { self.alarms.first().map(until_alarm) } else { Some(Duration::ZERO) }
    }

    fn collect(&mut self, events: &Events, due: &mut Vec<Token>) {
        let mut inbox = self.thread.inbox.lock();
        inbox.asleep = false;
        due.append(&mut inbox.woken);
        for (task, work) in inbox.started.drain(..) {
            due.push(task.token);
            self.tasks.insert(task.token, Running { task, work, alarm: None });
        }
        drop(inbox);
        for event in events {
            due.push(event.token());
            if (event.is_read_closed() || event.is_error())
                && let Some(running) = self.tasks.get(&event.token())
            {
                running.task.hung_up.store(true, Ordering::Relaxed);
            }
        }
        due.extend(self.alarms.range(..=(Instant::now(), WAKER)).map(|&(_, token)| token));
    }

    fn give_turn(&mut self, token: Token) {
        let Some(running) = self.tasks.get_mut(&token) else { return };
        // A swap, so that what the waker did before waking is visible here.
        running.task.woken.swap(false, Ordering::AcqRel);
        let mut context = Context::from_waker(Waker::noop());
        // A task that panics is dropped, and the others go on.
        let polled = catch_unwind(AssertUnwindSafe(|| running.work.as_mut().poll(&mut context)));
        let goes_on = matches!(polled, Ok(Poll::Pending));
        let alarm = running.task.alarm.lock().take().filter(|_| goes_on);
        if alarm != running.alarm {
            if let Some(old) = std::mem::replace(&mut running.alarm, alarm) {
                self.alarms.remove(&(old, token));
            }
            self.alarms.extend(alarm.map(|when| (when, token)));
        }
        if !goes_on {
            self.tasks.remove(&token);
        }
    }
}
