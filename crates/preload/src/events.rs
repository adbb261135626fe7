//! Events that name an object. The object must outlive each one that the program has fetched,
//! until it is acknowledged; those not yet fetched vanish with the object.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use pageferry_verbs::Mailbox;
use parking_lot::{Condvar, Mutex};

/// Counts the events of one object that the program holds.
#[derive(Default)]
pub(crate) struct Receipts {
    ledger: Mutex<Ledger>,
    settled: Condvar,
    subject: AtomicPtr<()>,
}

#[derive(Default)]
struct Ledger {
    held: u32,
    closed: bool,
}

impl Receipts {
    /// Says which C struct the events name. Comes before the first event.
    pub(crate) fn name<C>(&self, subject: *mut C) {
        self.subject.store(subject.cast(), Ordering::Release);
    }

    /// Counts an event as fetched and returns its object, unless that is being destroyed.
    pub(crate) fn hand_out<C>(&self) -> Option<*mut C> {
        let mut ledger = self.ledger.lock();
        (!ledger.closed).then(|| {
            ledger.held = ledger.held.saturating_add(1);
            self.subject.load(Ordering::Acquire).cast()
        })
    }

    /// Too many do no harm: fio acknowledges completions instead of events.
    pub(crate) fn acknowledge(&self, events: u32) {
        let mut ledger = self.ledger.lock();
        ledger.held = ledger.held.saturating_sub(events);
        self.settled.notify_all();
    }

    /// Hands out no more, and waits until the program holds none.
    pub(crate) fn close(&self) {
        let mut ledger = self.ledger.lock();
        ledger.closed = true;
        self.settled.wait_while(&mut ledger, |ledger| ledger.held > 0);
    }
}

/// The events of many objects, behind one descriptor.
pub(crate) type Inbox<Event> = Mailbox<(Arc<Receipts>, Event)>;

/// The oldest event in `inbox`, with the object that it names.
pub(crate) fn fetch<C, Event>(inbox: &Inbox<Event>) -> Option<(*mut C, Event)> {
    std::iter::from_fn(|| inbox.try_pop()).find_map(|(from, event)| Some((from.hand_out()?, event)))
}

/// Where one object's events go. Device threads keep it after the object is gone.
pub(crate) struct Outbox<Event> {
    pub(crate) receipts: Arc<Receipts>,
    /// Locked before the inbox's own lock. `None` once closed.
    inbox: Mutex<Option<Arc<Inbox<Event>>>>,
}

impl<Event> Outbox<Event> {
    pub(crate) fn new(inbox: &Arc<Inbox<Event>>) -> Arc<Self> {
        Arc::new(Self { receipts: Arc::default(), inbox: Mutex::new(Some(inbox.clone())) })
    }

    pub(crate) fn post(&self, event: Event) {
        if let Some(inbox) = &*self.inbox.lock() {
            inbox.push((self.receipts.clone(), event));
        }
    }

    /// Moves waiting and later events to another inbox.
    pub(crate) fn redirect(&self, target: &Arc<Inbox<Event>>) {
        let mut inbox = self.inbox.lock();
        if let Some(old) = inbox.replace(target.clone()) {
            self.withdraw(&old).for_each(|letter| target.push(letter));
        }
    }

    /// Drops waiting and later events, and waits until the program holds none.
    pub(crate) fn close(&self) {
        let inbox = self.inbox.lock().take();
        if let Some(inbox) = inbox {
            self.withdraw(&inbox).for_each(drop);
        }
        self.receipts.close();
    }

    fn withdraw(&self, inbox: &Inbox<Event>) -> impl Iterator<Item = (Arc<Receipts>, Event)> {
        inbox.extract(|(from, _)| ptr::eq(&**from, &*self.receipts)).into_iter()
    }
}
