//! The example's guest on real KVM.

#[path = "../../examples/vmm/machine.rs"]
mod machine;

use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region as Slot;
use machine::{Machine, guest_memory};
use pageferry_migrate::vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use pageferry_migrate::{DirtyPages, DirtyTracker, HookResult, KvmTracker, Pinning, Ram, Vm};

use crate::fixture::{
    GuestMemory, HIGH, Hosts, MIB, Puppet, REGION, empty_memory, moved, need, stayed,
};

fn machines() -> Option<[Machine; 2]> {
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
        let (here, there) = (from.memory.clone(), to.memory.clone());
        moved(hosts.migrate_with(
            &mut from.tracker().unwrap(),
            (&here, &mut from),
            (&there, &mut to),
        ));
        assert!(to.run_a_lap().unwrap() > from.lap().unwrap());
        std::mem::swap(&mut from, &mut to);
    }
}

/// Pauses only when the guest has rewritten every page that has gone.
struct Dawdler<'a>(&'a mut Machine);

impl Vm for Dawdler<'_> {
    fn pause(&mut self) -> HookResult {
        self.0.run_a_lap().and_then(|_| self.0.pause())
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.0.save()
    }

    fn load(&mut self, state: &[u8]) -> HookResult {
        self.0.load(state)
    }

    fn resume(&mut self) -> HookResult {
        self.0.resume()
    }
}

#[test]
fn the_guest_notices_when_its_writes_were_not_tracked() {
    let Some([mut from, mut to]) = machines() else { return };
    let (here, there) = (from.memory.clone(), to.memory.clone());
    moved(Hosts::new().migrate((&here, &mut Dawdler(&mut from)), (&there, &mut to)));
    assert!(to.run_a_lap().unwrap_err().to_string().contains("stale"));
}

#[test]
fn the_log_has_the_processors_writes_and_the_devices() {
    let Some([mut machine, _]) = machines() else { return };
    let mut tracker = machine.tracker().unwrap();
    let mut dirty = DirtyPages::new(Ram::new(&machine.memory).unwrap().layout());
    tracker.start().unwrap();
    machine.run_a_lap().unwrap();
    machine.pause().unwrap();
    machine.memory.write_obj(1_u8, GuestAddress(HIGH)).unwrap();
    tracker.collect(&mut dirty).unwrap();
    // Some KVMs log the guest's page tables too.
    let runs: Vec<_> =
        dirty.runs().filter(|(region, run)| *region == 1 || run.start >= MIB).collect();
    assert_eq!(runs, [(0, 2 * MIB..6 * MIB), (1, 0..4096), (1, 2 * MIB..6 * MIB)]);
}

#[test]
#[allow(unsafe_code)]
fn slots_of_other_memory_are_refused_and_a_new_slot_keeps_the_guest_here() {
    let (from, plugged) = (empty_memory(), empty_memory());
    let Some(kvm) = need("/dev/kvm", kvm_ioctls::Kvm::new()) else { return };
    let vm = Arc::new(kvm.create_vm().unwrap());
    let slot = |slot, memory: &GuestMemory, at, guest_phys_addr| {
        let userspace_addr = memory.get_host_address(GuestAddress(at)).unwrap() as u64;
        Slot { slot, flags: 0, guest_phys_addr, memory_size: REGION as u64, userspace_addr }
    };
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
