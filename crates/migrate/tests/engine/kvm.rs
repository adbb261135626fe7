//! The example's guest on real KVM.

#[path = "../../examples/vmm/machine.rs"]
mod machine;

use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region as Slot;
use machine::{Machine, guest_memory};
use pageferry_migrate::vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use pageferry_migrate::{
    BitmapTracker, DirtyPages, DirtyTracker, HookResult, KvmTracker, Pinning, Ram, SourceVm,
};

use crate::fixture::{
    GuestMemory, HIGH, Hosts, MIB, Puppet, REGION, empty_memory, handed_over, need, stayed,
};

pub(crate) fn machines() -> Option<[Machine; 2]> {
    let new = || Machine::new(guest_memory(32 * MIB).unwrap(), 100 << 20);
    let mut first = need("/dev/kvm", new())?;
    first.boot(8 << 20).unwrap();
    first.run_a_lap().unwrap();
    Some([first, new().unwrap()])
}

#[test]
fn a_guest_that_checks_its_memory_goes_there_and_back() {
    let Some([mut from, mut to]) = machines() else { return };
    for pinning in
        [Pinning::Auto, Pinning::Auto, Pinning::Within(8 << 20), Pinning::Within(2 << 20)]
    {
        let mut hosts = Hosts::new();
        hosts.source.pinning = pinning;
        handed_over(hosts.hand_over(&mut from, &mut to));
        assert!(to.run_a_lap().unwrap() > from.lap().unwrap());
        std::mem::swap(&mut from, &mut to);
    }
}

/// Tracks only the devices, and pauses when the guest has rewritten every page that has gone.
struct Dawdler<'a>(BitmapTracker, &'a mut Machine);

impl SourceVm for Dawdler<'_> {
    fn ram(&self) -> HookResult<Ram> {
        self.1.ram()
    }

    fn tracker(&mut self) -> &mut dyn DirtyTracker {
        &mut self.0
    }

    fn pause(&mut self) -> HookResult {
        self.1.run_a_lap().and_then(|_| self.1.pause())
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.1.save()
    }

    fn resume(&mut self) -> HookResult {
        self.1.resume()
    }
}

#[test]
fn the_guest_notices_when_its_writes_were_not_tracked() {
    let Some([mut from, mut to]) = machines() else { return };
    let mut from = Dawdler(BitmapTracker::new(&from.memory), &mut from);
    handed_over(Hosts::new().hand_over(&mut from, &mut to));
    assert!(to.run_a_lap().unwrap_err().to_string().contains("stale"));
}

#[test]
fn the_log_has_the_processors_writes_and_the_devices() {
    let Some([mut machine, _]) = machines() else { return };
    let mut dirty = DirtyPages::new(Ram::new(&machine.memory).unwrap().layout());
    machine.tracker().start().unwrap();
    machine.run_a_lap().unwrap();
    machine.pause().unwrap();
    machine.memory.write_obj(1_u8, GuestAddress(HIGH)).unwrap();
    machine.tracker().collect(&mut dirty).unwrap();
    // Some KVMs log the guest's page tables too.
    let runs: Vec<_> =
        dirty.runs().filter(|(region, run)| *region == 1 || run.start >= MIB).collect();
    assert_eq!(runs, [(0, 2 * MIB..6 * MIB), (1, 0..4096), (1, 2 * MIB..6 * MIB)]);
}

fn slot(slot: u32, memory: &GuestMemory, at: u64, guest_phys_addr: u64) -> Slot {
    let userspace_addr = memory.get_host_address(GuestAddress(at)).unwrap() as u64;
    Slot { slot, flags: 0, guest_phys_addr, memory_size: REGION as u64, userspace_addr }
}

#[test]
#[allow(unsafe_code)]
fn slots_of_other_memory_are_refused_and_a_new_slot_keeps_the_guest_here() {
    let (from, plugged) = (empty_memory(), empty_memory());
    let Some(kvm) = need("/dev/kvm", kvm_ioctls::Kvm::new()) else { return };
    let vm = Arc::new(kvm.create_vm().unwrap());
    let slots = [slot(0, &from, 0, 0), slot(2, &from, HIGH, HIGH)];
    // SAFETY: the VM has no processor, and these slots stay as they are.
    let tracker = |memory| unsafe {
        slots.iter().for_each(|&slot| vm.set_user_memory_region(slot).unwrap());
        KvmTracker::new(vm.clone(), &slots, memory)
    };
    assert!(tracker(&plugged).unwrap_err().to_string().contains("the memory that they map"));

    for number in [1, 3] {
        let (mut tracker, mut hosts) = (tracker(&from).unwrap(), Hosts::new());
        let (vm, new) = (vm.clone(), slot(number, &plugged, 0, (u64::from(number) + 1) * HIGH));
        // SAFETY: the VM has no processor.
        hosts.source.on_progress =
            Some(Arc::new(move |_| unsafe { vm.set_user_memory_region(new) }.unwrap()));
        let to = (&empty_memory(), &mut Puppet::new() as _);
        for cause in stayed(hosts.migrate_with(&mut tracker, (&from, &mut Puppet::new()), to)) {
            assert!(cause.contains("slots have changed"), "{cause}");
        }
    }
}

#[test]
#[allow(unsafe_code)]
fn a_slot_that_is_removed_keeps_the_guest_here_and_stays_removed() {
    let Some(kvm) = need("/dev/kvm", kvm_ioctls::Kvm::new()) else { return };
    for in_mid_copy in [false, true] {
        let (from, vm, mut hosts) =
            (empty_memory(), Arc::new(kvm.create_vm().unwrap()), Hosts::new());
        let slots = [slot(0, &from, 0, 0), slot(1, &from, HIGH, HIGH)];
        let (own, gone) = (vm.clone(), Slot { memory_size: 0, ..slots[1] });
        // SAFETY: the VM has no processor.
        let set = move |slot| unsafe { own.set_user_memory_region(slot) };
        slots.into_iter().try_for_each(&set).unwrap();
        // SAFETY: no slot is replaced.
        let mut tracker = unsafe { KvmTracker::new(vm, &slots, &from) }.unwrap();
        let remove = set.clone();
        if in_mid_copy {
            hosts.source.on_progress = Some(Arc::new(move |_| _ = remove(gone)));
        } else {
            remove(gone).unwrap();
        }
        let to = (&empty_memory(), &mut Puppet::new() as _);
        for cause in stayed(hosts.migrate_with(&mut tracker, (&from, &mut Puppet::new()), to)) {
            assert!(cause.contains("slots have changed"), "{cause}");
        }
        // KVM would refuse this if any slot were left at that address.
        set(Slot { slot: 30, ..slots[1] }).unwrap();
    }
}

#[test]
#[allow(unsafe_code)]
fn a_write_through_an_alias_of_the_memory_is_logged_at_its_place() {
    let Some(kvm) = need("/dev/kvm", kvm_ioctls::Kvm::new()) else { return };
    let (memory, vm) = (empty_memory(), Arc::new(kvm.create_vm().unwrap()));
    let low = Slot { memory_size: 4096, ..slot(2, &memory, HIGH + 8192, 1 << 30) };
    let slots = [slot(0, &memory, 0, 0), slot(1, &memory, HIGH, HIGH), low];
    // SAFETY: the memory outlives the VM's one run, and these slots stay as they are.
    let mut tracker = unsafe {
        slots.iter().for_each(|&slot| vm.set_user_memory_region(slot).unwrap());
        KvmTracker::new(vm.clone(), &slots, &memory).unwrap()
    };
    // In real mode: inc byte [0]; out 0, al.
    memory.write_slice(b"\xfe\x06\x00\x00\xe6\x00", GuestAddress(0)).unwrap();
    let mut vcpu = vm.create_vcpu(0).unwrap();
    let mut system = vcpu.get_sregs().unwrap();
    (system.cs.base, system.cs.selector, system.ds.base) = (0, 0, low.guest_phys_addr);
    vcpu.set_sregs(&system).unwrap();
    vcpu.set_regs(&kvm_bindings::kvm_regs { rflags: 2, ..Default::default() }).unwrap();
    tracker.start().unwrap();
    vcpu.run().unwrap();
    assert_eq!(memory.read_obj::<u8>(GuestAddress(HIGH + 8192)).unwrap(), 1);
    let mut dirty = DirtyPages::new(Ram::new(&memory).unwrap().layout());
    tracker.collect(&mut dirty).unwrap();
    assert!(dirty.runs().any(|run| run == (1, 8192..12288)));
}
