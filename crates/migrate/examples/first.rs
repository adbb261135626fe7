//! Moves a guest between two machines of one process.

use pageferry_migrate::verbs::{Device, SoftConfig};
use pageferry_migrate::vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, bitmap::AtomicBitmap};
use pageferry_migrate::{
    BitmapTracker, DestinationVm, DirtyTracker, Handover, HookResult, Migration, Ram, SourceVm,
};

struct Machine {
    memory: GuestMemoryMmap<AtomicBitmap>,
    tracker: BitmapTracker,
    registers: Vec<u8>,
}

impl Machine {
    fn new() -> HookResult<Self> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 64 << 20)])?;
        Ok(Self { tracker: BitmapTracker::new(&memory), memory, registers: vec![0; 64] })
    }
}

impl SourceVm for Machine {
    fn ram(&self) -> HookResult<Ram> {
        Ok(Ram::new(&self.memory)?)
    }
    fn tracker(&mut self) -> &mut dyn DirtyTracker {
        &mut self.tracker
    }
    fn pause(&mut self) -> HookResult {
        Ok(()) // Stop the processors and the devices.
    }
    fn save(&mut self) -> HookResult<Vec<u8>> {
        Ok(self.registers.clone())
    }
    fn resume(&mut self) -> HookResult {
        Ok(()) // The guest stays, so run it again.
    }
}

impl DestinationVm for Machine {
    fn ram(&self) -> HookResult<Ram> {
        Ok(Ram::new(&self.memory)?.assume_zeroed())
    }
    fn load(&mut self, state: &[u8]) -> HookResult {
        self.registers = state.to_vec();
        Ok(())
    }
    fn resume(&mut self) -> HookResult {
        Ok(()) // Run the guest.
    }
}

fn main() -> HookResult {
    let (mut here, mut there) = (Machine::new()?, Machine::new()?);
    here.memory.write_obj(42_u8, GuestAddress(4096))?;

    let device = Device::soft(SoftConfig::default()); // or Device::nic(None)?
    let listener = device.listen("127.0.0.1:0".parse()?)?;
    let (address, arriving) = (listener.local_addr(), Migration::new(&device));
    let destination = std::thread::spawn(move || -> HookResult {
        match arriving.accept(&listener)?.arrive(&mut there)? {
            Handover::Moved(_) => assert_eq!(there.memory.read_obj::<u8>(GuestAddress(4096))?, 42),
            Handover::InDoubt(cause, _) => println!("keep it paused, and ask the source: {cause}"),
        }
        Ok(())
    });

    match Migration::new(&device).depart(address, &mut here)? {
        Handover::Moved(report) => println!("moved: {report}"),
        Handover::InDoubt(cause, _) => println!("keep it paused, and ask the destination: {cause}"),
    }
    destination.join().expect("the destination panicked")
}
