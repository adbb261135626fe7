//! Writes of the guest's processors, from KVM's dirty log.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region as Slot};
use kvm_ioctls::VmFd;
use pageferry_verbs::memory::PageSize;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use crate::{BitmapTracker, DirtyPages, DirtyTracker};

/// KVM's dirty log, merged with vm-memory's bitmaps so that emulated devices count too. KVM logs
/// base pages even under huge pages.
///
/// It relies on reading the log to clear it, so leave `KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2` and the
/// dirty ring off.
#[derive(Debug)]
pub struct KvmTracker {
    vm: Arc<VmFd>,
    slots: Vec<Slot>,
    devices: BitmapTracker,
}

impl KvmTracker {
    /// Tracks `memory`, which `slots` must cover. It switches logging on while a migration runs.
    ///
    /// # Safety
    /// Whenever the tracker is used, each of `slots` is set on `vm` just as it is given here.
    pub unsafe fn new(
        vm: Arc<VmFd>,
        slots: &[Slot],
        memory: &GuestMemoryMmap<AtomicBitmap>,
    ) -> io::Result<Self> {
        for region in memory.iter() {
            let (start, end) = (region.start_addr().0, region.last_addr().0);
            let overlap = |slot: &Slot| {
                let slot_end = slot.guest_phys_addr.saturating_add(slot.memory_size);
                slot_end.min(end + 1).saturating_sub(slot.guest_phys_addr.max(start))
            };
            if slots.iter().map(overlap).sum::<u64>() < region.len() {
                return Err(io::Error::other(format!(
                    "no KVM slot covers all of the memory at {start:#x}: pass every slot"
                )));
            }
        }
        Ok(Self { vm, slots: slots.to_vec(), devices: BitmapTracker::new(memory) })
    }

    fn set(&self, slot: Slot, flags: u32) -> io::Result<()> {
        // SAFETY: the slot is already set like this, so only its logging changes.
        Ok(unsafe { self.vm.set_user_memory_region(Slot { flags: slot.flags | flags, ..slot }) }?)
    }
}

impl DirtyTracker for KvmTracker {
    fn start(&mut self) -> io::Result<()> {
        self.slots.iter().try_for_each(|&slot| self.set(slot, KVM_MEM_LOG_DIRTY_PAGES))?;
        self.devices.start()
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        for slot in &self.slots {
            let len = usize::try_from(slot.memory_size).map_err(io::Error::other)?;
            let log = self.vm.get_dirty_log(slot.slot, len)?;
            dirty.merge(GuestAddress(slot.guest_phys_addr), PageSize::base().bytes(), &log);
        }
        self.devices.collect(dirty)
    }

    fn stop(&mut self) {
        for &slot in &self.slots {
            if let Err(error) = self.set(slot, 0) {
                tracing::warn!(slot.slot, %error, "KVM still logs writes, which slows the guest");
            }
        }
    }
}
