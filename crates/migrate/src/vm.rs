//! The VMM's part. The hooks run on the thread that migrates, and each must return within the other
//! host's [`stall_timeout`](crate::Migration::stall_timeout).

use crate::{DirtyTracker, GuestRange, HookResult, Ram};

/// The machine that a guest leaves.
pub trait SourceVm {
    /// All of the guest's memory as it is now. It is asked at the start and while the guest is
    /// paused, and the guest stays if the two differ.
    fn ram(&self) -> HookResult<Ram>;

    /// What reports the writes to that memory: a field, or `self`. It is the same at each call.
    fn tracker(&mut self) -> &mut dyn DirtyTracker;

    /// Stops the processors and the devices. After it, only [`save`](Self::save) may write to the
    /// guest's memory.
    fn pause(&mut self) -> HookResult;

    /// The state of the paused processors and devices, in less than 64 MiB.
    fn save(&mut self) -> HookResult<Vec<u8>>;

    /// Runs a guest that stays after a call of [`pause`](Self::pause), even a failed one.
    fn resume(&mut self) -> HookResult;

    /// Whether the guest is paused already. It is asked at the switchover, and such a guest is
    /// neither paused nor resumed, on either host.
    fn is_paused(&self) -> bool {
        false
    }

    /// Keeps the processors idle for `percent` of the time, up to 99, and says whether it does; 0
    /// ends that. Without it, only a deadline moves a guest that writes faster than the link carries.
    fn throttle(&mut self, percent: u8) -> bool {
        let _ = percent;
        false
    }

    /// Parts of the memory whose content is of no use, such as virtio-mem's unplugged blocks. It is
    /// asked once the tracker runs. They arrive as zeros and are not read, unless they are dirtied.
    fn unplugged(&self) -> Vec<GuestRange> {
        Vec::new()
    }
}

/// The machine that a guest moves into.
pub trait DestinationVm {
    /// All of the machine's memory as it is now. It is asked at the start and after
    /// [`load`](Self::load), and the guest stays on the source if the two differ.
    fn ram(&self) -> HookResult<Ram>;

    /// Takes on `state`, without running. All memory is in place.
    fn load(&mut self, state: &[u8]) -> HookResult;

    /// Runs the guest. Fail only if it has not run at all, since the source then takes it back.
    fn resume(&mut self) -> HookResult;
}
