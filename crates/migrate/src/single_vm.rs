//! The interface with one trait for both ends, and one error for both kinds of failure.

use std::net::SocketAddr;

use pageferry_verbs::Listener;

use crate::error::flatten;
use crate::{
    Arrival, DestinationVm, DirtyTracker, Failure, HookResult, Incoming, Migration, Ram, Report,
    SourceVm,
};

/// The hooks of both ends, for [`Migration::send`] and [`Migration::receive`]. [`SourceVm`] and
/// [`DestinationVm`] can do more, and are harder to misuse.
pub trait Vm {
    /// At the source: stops the processors and the devices. After it, only [`save`](Self::save)
    /// may write to the guest's memory.
    fn pause(&mut self) -> HookResult;

    /// At the source: the state of the paused processors and devices, in less than 64 MiB.
    fn save(&mut self) -> HookResult<Vec<u8>>;

    /// At the destination: takes on `state`, without running. All memory is in place.
    fn load(&mut self, state: &[u8]) -> HookResult;

    /// Runs the guest: at the destination when it has moved, at the source when it stays after a
    /// call of [`pause`](Self::pause), even a failed one.
    ///
    /// Fail only if the guest has not run at all, since the source then takes it back.
    fn resume(&mut self) -> HookResult;

    /// At the source: keeps the processors idle for `percent` of the time, up to 99; 0 ends that.
    /// Without it, a guest that writes faster than the link carries cannot move.
    fn throttle(&mut self, percent: u8) {
        let _ = percent;
    }

    /// The guest's memory as it is now, from a VMM that can plug memory in or out. It is asked
    /// while the guest is paused, and the guest stays unless this is what was moved.
    fn current_ram(&self) -> Option<Ram> {
        None
    }
}

impl Migration {
    /// Like [`depart`](Self::depart). Never resume the guest after [`Failure::InDoubt`].
    pub fn send(
        &self,
        to: SocketAddr,
        ram: &Ram,
        tracker: &mut dyn DirtyTracker,
        vm: &mut dyn Vm,
    ) -> Result<Report, Failure> {
        flatten(self.depart_with(to, ram, &mut Adapter { ram, vm, tracker }))
    }

    /// Waits for a source, and takes its guest into `ram`.
    pub fn receive(
        &self,
        listener: &Listener,
        ram: &Ram,
        vm: &mut dyn Vm,
    ) -> Result<Arrival, Failure> {
        self.accept(listener)?.receive(ram, vm)
    }
}

impl Incoming {
    /// Like [`arrive`](Self::arrive). Never discard the guest after [`Failure::InDoubt`].
    pub fn receive(self, ram: &Ram, vm: &mut dyn Vm) -> Result<Arrival, Failure> {
        flatten(self.arrive_in(ram, ram.take_zeroed(), &mut Adapter { ram, vm, tracker: () }))
    }
}

struct Adapter<'a, Tracker> {
    ram: &'a Ram,
    vm: &'a mut dyn Vm,
    tracker: Tracker,
}

impl<Tracker> Adapter<'_, Tracker> {
    fn current_ram(&self) -> Ram {
        self.vm.current_ram().unwrap_or_else(|| self.ram.clone())
    }
}

impl SourceVm for Adapter<'_, &mut dyn DirtyTracker> {
    fn ram(&self) -> HookResult<Ram> {
        Ok(self.current_ram())
    }

    fn tracker(&mut self) -> &mut dyn DirtyTracker {
        self.tracker
    }

    fn pause(&mut self) -> HookResult {
        self.vm.pause()
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.vm.save()
    }

    fn resume(&mut self) -> HookResult {
        self.vm.resume()
    }

    fn throttle(&mut self, percent: u8) -> bool {
        self.vm.throttle(percent);
        true
    }
}

impl DestinationVm for Adapter<'_, ()> {
    fn ram(&self) -> HookResult<Ram> {
        Ok(self.current_ram())
    }

    fn load(&mut self, state: &[u8]) -> HookResult {
        self.vm.load(state)
    }

    fn resume(&mut self) -> HookResult {
        self.vm.resume()
    }
}
