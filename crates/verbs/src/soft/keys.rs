//! A domain's keys. Every access to memory, local or remote, is checked here.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pageferry_iwarp::{Place, Refusal};
use pageferry_memory::{HostAddr, Intent, Memory, prefault};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use smallvec::SmallVec;

use super::aliases::Views;
use super::fault::{Fault, Outcome};
use super::quota::Share;
use super::revocable::{self, Revocable};
use crate::{Access, DeviceAddr, LocalKey, LocalSlice, RemoteKey, Result, backend};

#[derive(Default)]
pub(super) struct Keys {
    /// Its keys are random already, so a quick hash will do.
    regions: RwLock<FxHashMap<u32, Arc<Region>>>,
    views: Mutex<Views>,
    aliased: AtomicBool,
}

struct Region {
    memory: Revocable<Arc<Memory>>,
    addr: u64,
    len: usize,
    access: Access,
}

/// Keeps a key valid.
pub(super) struct Registration {
    keys: Arc<Keys>,
    key: u32,
    region: Arc<Region>,
    _share: Share,
}

/// Part of a region that has passed the checks. Its memory is reached only through a lease.
#[derive(Clone)]
pub(super) struct Slice {
    region: Arc<Region>,
    pub(super) offset: usize,
    pub(super) len: usize,
}

pub(super) type Slices = SmallVec<[Slice; 1]>;
/// Holds off deregistration, so it must not be held while waiting.
pub(super) type Lease<'a> = revocable::Lease<'a, Arc<Memory>>;

impl Keys {
    pub(super) fn register(
        self: &Arc<Self>,
        memory: Arc<Memory>,
        addr: DeviceAddr,
        access: Access,
        share: Share,
    ) -> Result<Registration> {
        if access.contains(Access::REMOTE_WRITE)
            && !self.has_aliases()
            && self.views.lock().add(&memory, addr)
        {
            self.aliased.store(true, Ordering::SeqCst);
        }
        let region =
            Region { len: memory.len(), memory: Revocable::new(memory), addr: addr.0, access };
        loop {
            let key = u32::from_ne_bytes(super::shared::random()?);
            // Programs take key 0 for no key at all.
            if let (1.., Entry::Vacant(slot)) = (key, self.regions.write().entry(key)) {
                let region = slot.insert(Arc::new(region)).clone();
                return Ok(Registration { keys: self.clone(), key, region, _share: share });
            }
        }
    }

    pub(super) fn prefetch(&self, piece: LocalSlice, intent: Intent) -> Result<()> {
        let needs = if intent == Intent::Write { Access::LOCAL_WRITE } else { Access::empty() };
        let place = Place { key: piece.key.0, addr: piece.addr.0 };
        // The numbers that the kernel gives.
        let slice = self.resolve(place, piece.len, needs).map_err(|refusal| match refusal {
            Refusal::Key => Errno::NOENT,
            Refusal::Rights => Errno::PERM,
            _ => Errno::FAULT,
        })?;
        // A lease would hold deregistration up for as long as the faults take.
        let memory = slice.region.memory.lease().as_deref().cloned().ok_or(Errno::NOENT)?;
        Ok(prefault(Memory::slice(&memory, slice.offset, slice.len)?.layout(), intent)?)
    }

    pub(super) fn has_aliases(&self) -> bool {
        self.aliased.load(Ordering::SeqCst)
    }

    pub(super) fn resolve(&self, at: Place, len: usize, needs: Access) -> Result<Slice, Refusal> {
        let region = self.regions.read().get(&at.key).cloned().ok_or(Refusal::Key)?;
        if !region.access.contains(needs) {
            return Err(Refusal::Rights);
        }
        let offset = (at.addr.checked_sub(region.addr))
            .and_then(|offset| usize::try_from(offset).ok())
            .filter(|&offset| offset <= region.len && len <= region.len - offset)
            .ok_or(Refusal::Bounds)?;
        Ok(Slice { region, offset, len })
    }

    /// The keys of empty slices are not checked.
    pub(super) fn resolve_local(
        &self,
        slices: &[LocalSlice],
        needs: Access,
    ) -> Result<Slices, Refusal> {
        (slices.iter().filter(|slice| slice.len > 0))
            .map(|slice| {
                self.resolve(Place { key: slice.key.0, addr: slice.addr.0 }, slice.len, needs)
            })
            .collect()
    }
}

impl Registration {
    pub(super) fn into_region(self) -> backend::Region {
        let (local_key, remote_key) = (LocalKey(self.key), RemoteKey(self.key));
        backend::Region { local_key, remote_key, _guard: Box::new(self) }
    }

    pub(super) fn whole(&self) -> Slice {
        Slice { region: self.region.clone(), offset: 0, len: self.region.len }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.keys.regions.write().remove(&self.key);
        self.region.memory.revoke();
    }
}

impl Slice {
    pub(super) fn lease(&self) -> Outcome<Lease<'_>> {
        self.region
            .memory
            .lease()
            .ok_or_else(|| Fault::local("a region was deregistered while in use"))
    }

    /// Where it starts in this process, unless its region is scattered or gone.
    pub(super) fn host_addr(&self) -> Option<HostAddr> {
        Some(HostAddr(self.lease().ok()?.range()?.start().0 + self.offset))
    }

    /// `range` must lie within the slice.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self { region: self.region.clone(), offset: self.offset + range.start, len: range.len() }
    }

    pub(super) fn append_to(&self, buffer: &mut Vec<u8>) -> Outcome {
        self.lease()?.append_to(self.offset, self.len, buffer).map_err(Fault::memory)
    }
}

/// The bytes `range` of `slices` laid end to end, as far as they reach.
pub(super) fn cut(slices: &[Slice], range: Range<usize>) -> impl Iterator<Item = Slice> {
    let mut next_start = 0;
    slices.iter().filter_map(move |slice| {
        let start = next_start;
        next_start += slice.len;
        let (from, to) = (range.start.max(start), range.end.min(next_start));
        (from < to).then(|| slice.part(from - start..to - start))
    })
}

/// Stores `bytes` over `slices` so that a program that polls sees the last ones last.
pub(super) fn publish(slices: impl Iterator<Item = Slice>, mut bytes: &[u8]) -> Outcome {
    for slice in slices {
        let (now, later) = bytes.split_at(slice.len);
        slice.lease()?.publish(slice.offset, now).map_err(Fault::memory)?;
        bytes = later;
    }
    Ok(())
}
