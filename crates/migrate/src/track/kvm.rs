//! Writes of the guest's processors, from KVM's dirty log.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region as Slot};
use kvm_ioctls::VmFd;
use pageferry_verbs::memory::PageSize;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use crate::{BitmapTracker, DirtyPages, DirtyTracker, Error, Ram};

/// KVM's dirty log, merged with vm-memory's bitmaps so that emulated devices count too. KVM logs
/// base pages even under huge pages.
///
/// It relies on reading the log to clear it, so leave `KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2` and the
/// dirty ring off.
#[derive(Debug)]
pub struct KvmTracker {
    vm: Arc<VmFd>,
    /// Each with the guest address at which the memory has its first byte.
    slots: Vec<(Slot, GuestAddress)>,
    devices: BitmapTracker,
    /// The numbers of all the VM's slots when the tracker was made, given or not.
    slots_in_use: Vec<u32>,
}

impl KvmTracker {
    /// Tracks `memory`, which `slots` must cover. It switches logging on while a migration runs.
    ///
    /// # Safety
    /// Whenever the tracker is used, each of `slots` is set on `vm` just as it is given here, or
    /// else its number is free.
    pub unsafe fn new(
        vm: Arc<VmFd>,
        slots: &[Slot],
        memory: &GuestMemoryMmap<AtomicBitmap>,
    ) -> io::Result<Self> {
        for region in memory.iter() {
            let (start, end) = (region.start_addr().0, region.last_addr().0);
            let shift = (region.as_ptr() as u64).wrapping_sub(start);
            let maps_it =
                |slot: &&Slot| slot.userspace_addr.wrapping_sub(slot.guest_phys_addr) == shift;
            let overlap = |slot: &Slot| {
                let slot_end = slot.guest_phys_addr.saturating_add(slot.memory_size);
                slot_end.min(end + 1).saturating_sub(slot.guest_phys_addr.max(start))
            };
            if slots.iter().filter(maps_it).map(overlap).sum::<u64>() < region.len() {
                return Err(io::Error::other(format!(
                    "no KVM slot covers all of the memory at {start:#x}: pass every slot, and the \
                     memory that they map"
                )));
            }
        }
        // Other slots, such as a ROM's, are not the engine's to move.
        let slots = slots.iter().filter_map(|slot| place(slot, memory).transpose());
        let slots = slots.collect::<io::Result<Vec<_>>>()?;
        let slots_in_use = slots_in_use(&vm, &slots);
        Ok(Self { vm, slots, devices: BitmapTracker::new(memory), slots_in_use })
    }

    fn take_log(&self, slot: &Slot) -> io::Result<Vec<u64>> {
        let len = usize::try_from(slot.memory_size).map_err(io::Error::other)?;
        self.vm.get_dirty_log(slot.slot, len).map_err(|error| match error.errno() {
            libc::ENOENT => slots_changed(),
            _ => error.into(),
        })
    }

    fn set(&self, slot: Slot, flags: u32) -> io::Result<()> {
        // SAFETY: the slot is already set like this, so only its logging changes.
        Ok(unsafe { self.vm.set_user_memory_region(Slot { flags: slot.flags | flags, ..slot }) }?)
    }
}

impl DirtyTracker for KvmTracker {
    fn start(&mut self) -> io::Result<()> {
        self.slots.iter().try_for_each(|&(slot, _)| self.set(slot, KVM_MEM_LOG_DIRTY_PAGES))?;
        self.devices.start()
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        for (slot, start) in &self.slots {
            dirty.merge(*start, PageSize::base().bytes(), &self.take_log(slot)?);
        }
        self.devices.collect(dirty)
    }

    fn stop(&mut self) {
        for &(slot, _) in &self.slots {
            // Setting a slot that the VMM has removed meanwhile would bring it back.
            let is_gone = self.take_log(&slot).is_err_and(|e| e.kind() == io::ErrorKind::NotFound);
            if !is_gone && let Err(error) = self.set(slot, 0) {
                tracing::warn!(slot.slot, %error, "KVM still logs writes, which slows the guest");
            }
        }
    }

    fn check_tracks(&self, ram: &Ram) -> Result<(), Error> {
        if slots_in_use(&self.vm, &self.slots) != self.slots_in_use {
            return Err(Error::Tracker(slots_changed()));
        }
        self.devices.check_tracks(ram)
    }
}

fn slots_changed() -> io::Error {
    let why = "the VM's memory slots have changed: make a new `Ram` and tracker, and plug no memory \
               in or out while the guest moves";
    io::Error::new(io::ErrorKind::NotFound, why)
}

/// Where `memory` has the first byte of `slot`, if the slot shows any of it. That is not the slot's
/// own address if it is an alias, as of the BIOS area, through which the guest can write too.
fn place(
    slot: &Slot,
    memory: &GuestMemoryMmap<AtomicBitmap>,
) -> io::Result<Option<(Slot, GuestAddress)>> {
    let (start, end) = (slot.userspace_addr, slot.userspace_addr.saturating_add(slot.memory_size));
    let mut places = memory.iter().filter_map(|region| {
        let host = region.as_ptr() as u64;
        let place = region.start_addr().0.wrapping_add(start).wrapping_sub(host);
        (host < end && start < host + region.len()).then_some(GuestAddress(place))
    });
    let Some(first) = places.next() else { return Ok(None) };
    if places.any(|other| other != first) {
        let number = slot.slot;
        return Err(io::Error::other(format!(
            "KVM slot {number} joins regions that are apart in the guest: give each its own slot"
        )));
    }
    Ok(Some((*slot, first)))
}

/// KVM lists no slots. But asked to put one on top of a `known` slot, it answers `EEXIST` if the
/// number is free and `EINVAL` if it is taken.
fn slots_in_use(vm: &VmFd, known: &[(Slot, GuestAddress)]) -> Vec<u32> {
    /// VMMs number their slots upwards, so the search ends after this many free numbers.
    const FREE_IN_A_ROW: u32 = 16;
    /// Higher bits of a slot's number choose another address space.
    const NUMBERS: u32 = 1 << 16;
    let ordinary = known
        .iter()
        .map(|(slot, _)| slot)
        .filter(|slot| slot.slot < NUMBERS && slot.memory_size > 0);
    let Some(last) = ordinary.max_by_key(|slot| slot.slot) else { return Vec::new() };
    let memory_size = PageSize::base().bytes() as u64;
    let mut in_use = vec![last.slot];
    for slot in (0..NUMBERS).filter(|&slot| slot != last.slot) {
        if slot > last.slot.max(in_use[in_use.len() - 1]) + FREE_IN_A_ROW {
            break;
        }
        let probe = Slot { slot, flags: 0, memory_size, userspace_addr: 0, ..*last };
        // SAFETY: the probe overlaps `last`, so KVM refuses it. At worst it maps the null page.
        match unsafe { vm.set_user_memory_region(probe) } {
            Err(error) => in_use.extend((error.errno() == libc::EINVAL).then_some(slot)),
            // `last` has been removed.
            Ok(()) => {
                // SAFETY: this removes the probe, and maps nothing.
                let _ = unsafe { vm.set_user_memory_region(Slot { memory_size: 0, ..probe }) };
                return Vec::new();
            }
        }
    }
    in_use
}
