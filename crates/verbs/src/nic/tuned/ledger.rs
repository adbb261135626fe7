//! Which regions and queue pairs each domain has. It only remembers pointers, and follows none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pageferry_abi::{ibv_context, ibv_mr, ibv_pd, ibv_qp};
use pageferry_memory::PerProcess;
use parking_lot::{Mutex, MutexGuard};

use super::background::Ticket;
use crate::DeviceAttributes;
use crate::nic::ffi::Raw;

/// Taken before the lock of the releases, and never held while a region is released.
static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();

/// The domains whose regions a queue pair can reach: its own, and that of its shared receives.
pub(super) type Domains = [Raw<*mut ibv_pd>; 2];

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) domains: BTreeMap<Raw<*mut ibv_pd>, DomainEntry>,
    /// Small ones are not listed.
    pub(super) regions: BTreeMap<Raw<*mut ibv_mr>, RegionEntry>,
    queue_pairs: BTreeMap<Raw<*mut ibv_qp>, QueuePairEntry>,
    /// The process has queue pairs that are not listed here.
    pub(super) has_unlisted_queue_pairs: bool,
}

pub(super) struct DomainEntry {
    pub(super) device: Arc<DeviceAttributes>,
    pub(super) last_release: Ticket,
    pub(super) has_had_queue_pairs: bool,
    /// The device kept a region that the program believes to be released.
    pub(super) is_tainted: bool,
    pub(super) paging: Paging,
    /// A packet that lands just after a release does QEMU no harm: it reuses no memory before it
    /// has destroyed the queue pair, and it runs no guest whose pages were still arriving.
    serves_qemu: bool,
    context: Raw<*mut ibv_context>,
    /// Those that have not been seen in the error state since they were last changed.
    alive: BTreeSet<Raw<*mut ibv_qp>>,
    /// Calls under way that create, modify or destroy one.
    changes: usize,
}

/// Whether a domain has regions that are paged on demand although the program did not ask for it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Paging {
    Possible,
    InUse,
    /// It has had a queue pair that would not survive a page fault.
    Barred,
}

#[derive(Clone, Copy)]
pub(super) struct RegionEntry {
    pub(super) domain: Raw<*mut ibv_pd>,
    /// A wider region that has to outlive this one.
    pub(super) cover: Option<Raw<*mut ibv_mr>>,
    /// Whether libibverbs may have marked its pages to be kept from forked children.
    pub(super) is_marked: bool,
    /// Whether memory windows may be bound to it, in which case the device refuses to release it.
    pub(super) takes_windows: bool,
}

pub(super) struct QueuePairEntry {
    pub(super) number: u32,
    pub(super) domains: Domains,
}

/// While it lives, no release in its domains is deferred. Dropping it takes the ledger's lock.
pub(super) struct Change {
    domains: Domains,
    pub(super) last_release: Ticket,
}

impl Change {
    /// Whether a live queue pair would give peers a region that the program has released.
    pub(super) fn is_tainted(&self) -> bool {
        let ledger = Ledger::lock();
        self.domains.iter().filter_map(|pd| ledger.domains.get(pd)).any(|entry| entry.is_tainted)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        Ledger::lock().each(self.domains, |entry| entry.changes = entry.changes.saturating_sub(1));
    }
}

impl Ledger {
    pub(super) fn lock() -> MutexGuard<'static, Self> {
        LEDGER.get().lock()
    }

    fn each(&mut self, domains: Domains, mut update: impl FnMut(&mut DomainEntry)) {
        for pd in domains {
            self.domains.get_mut(&pd).map(&mut update);
        }
    }

    pub(super) fn domain(&mut self, pd: Raw<*mut ibv_pd>) -> Option<&mut DomainEntry> {
        self.domains.get_mut(&pd)
    }

    pub(super) fn has_device_that_pages(&self) -> bool {
        self.domains.values().any(|entry| !entry.device.on_demand.is_empty())
    }

    /// `None` if the domain is unknown, or so plainly in use that the kernel will say `EBUSY`.
    pub(super) fn remove_unused_domain(&mut self, pd: Raw<*mut ibv_pd>) -> Option<DomainEntry> {
        let busy = self.regions.values().any(|entry| entry.domain == pd)
            || self.queue_pairs.values().any(|entry| entry.domains.contains(&pd));
        if busy { None } else { self.domains.remove(&pd) }
    }

    /// Closing a device destroys whatever was left on it.
    pub(super) fn forget_device(&mut self, context: Raw<*mut ibv_context>) {
        let Self { domains, regions, queue_pairs, .. } = self;
        domains.retain(|_, entry| entry.context != context);
        regions.retain(|_, entry| domains.contains_key(&entry.domain));
        queue_pairs.retain(|_, entry| domains.contains_key(&entry.domains[0]));
    }

    /// Lists `qp` as alive, whatever was known of it.
    pub(super) fn add_queue_pair(&mut self, qp: Raw<*mut ibv_qp>, entry: QueuePairEntry) {
        self.each(entry.domains, |domain| {
            domain.alive.insert(qp);
            domain.has_had_queue_pairs = true;
        });
        self.queue_pairs.insert(qp, entry);
    }

    pub(super) fn remove_queue_pair(
        &mut self,
        qp: Raw<*mut ibv_qp>,
        entry: &QueuePairEntry,
    ) -> Option<Change> {
        self.queue_pairs.remove(&qp);
        self.each(entry.domains, |domain| _ = domain.alive.remove(&qp));
        self.begin_change(entry.domains)
    }

    /// Records who connects the queue pair `number`. False if that is not listed.
    pub(super) fn note_connection(&mut self, number: u32, is_qemu: bool) -> bool {
        let found = self.queue_pairs.values().find(|entry| entry.number == number);
        let Some(&QueuePairEntry { domains, .. }) = found else { return false };
        self.each(domains, |domain| domain.serves_qemu = is_qemu);
        true
    }

    /// Whether every queue pair that can reach the domain is known to survive a page fault.
    pub(super) fn may_page(&self, pd: Raw<*mut ibv_pd>) -> bool {
        !self.has_unlisted_queue_pairs
            && self.domains.get(&pd).is_some_and(|entry| entry.paging != Paging::Barred)
    }

    /// Records a region that was paged unasked, if that [may](Self::may_page) still be.
    pub(super) fn start_paging(&mut self, pd: Raw<*mut ibv_pd>) -> bool {
        let may = self.may_page(pd);
        if let Some(entry) = self.domain(pd).filter(|_| may) {
            entry.paging = Paging::InUse;
        }
        may
    }

    /// `None` if a domain is unknown: a parent domain, or an imported one, aliases another.
    pub(super) fn begin_change(&mut self, domains: Domains) -> Option<Change> {
        let [own, shared] = domains.map(|pd| self.domains.get(&pd).map(|entry| entry.last_release));
        let last_release = own?.max(shared?);
        self.each(domains, |entry| entry.changes += 1);
        Some(Change { domains, last_release })
    }

    /// The domain, if no queue pair can reach its regions. `is_dead` asks the device.
    pub(super) fn unreachable_domain(
        &mut self,
        pd: Raw<*mut ibv_pd>,
        is_dead: impl Fn(Raw<*mut ibv_qp>, &DeviceAttributes) -> bool,
    ) -> Option<&mut DomainEntry> {
        let entry = self
            .domains
            .get_mut(&pd)
            .filter(|entry| !self.has_unlisted_queue_pairs && entry.changes == 0)?;
        let error_state_suffices = entry.serves_qemu || !entry.device.places_after_error;
        while let Some(&qp) = entry.alive.first() {
            if !error_state_suffices || !is_dead(qp, &entry.device) {
                return None;
            }
            entry.alive.remove(&qp);
        }
        Some(entry)
    }
}

impl DomainEntry {
    pub(super) fn new(context: Raw<*mut ibv_context>, device: Arc<DeviceAttributes>) -> Self {
        Self {
            device,
            last_release: Ticket::default(),
            has_had_queue_pairs: false,
            is_tainted: false,
            paging: Paging::Possible,
            serves_qemu: false,
            context,
            alive: BTreeSet::new(),
            changes: 0,
        }
    }
}
