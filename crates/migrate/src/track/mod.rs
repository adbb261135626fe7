//! Finding out which pages the guest and its devices have written.

mod bitmap;
#[cfg(feature = "kvm")]
mod kvm;
mod userfault;

use std::io;

pub use bitmap::BitmapTracker;
#[cfg(feature = "kvm")]
pub use kvm::KvmTracker;
pub use userfault::UserfaultTracker;

use crate::{DirtyPages, Error, GuestRange, Ram};

/// Reports writes to a guest's memory. One that it misses corrupts the guest; one too many only
/// costs time. A pair of trackers is a tracker too, for a vhost-user log beside KVM's, say.
pub trait DirtyTracker {
    /// Starts tracking. It may be started again after [`stop`](Self::stop).
    fn start(&mut self) -> io::Result<()>;

    /// Adds to `dirty` the pages written since the start or the last call.
    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()>;

    /// Stops tracking, also after a start that failed.
    fn stop(&mut self);

    /// Fails unless it tracks exactly `ram`. The engine asks before it starts the tracker, and
    /// again while the guest is paused.
    fn check_tracks(&self, ram: &Ram) -> Result<(), Error> {
        let _ = ram;
        Ok(())
    }

    /// Ranges that the tracker knows to have been zero when it started. The engine never reads
    /// them, unless they are dirtied. It finds most such ranges by itself.
    fn take_untouched(&mut self) -> Vec<GuestRange> {
        Vec::new()
    }
}

impl<A: DirtyTracker, B: DirtyTracker> DirtyTracker for (A, B) {
    fn start(&mut self) -> io::Result<()> {
        // The first one's untouched ranges hold only if the second is already watching.
        self.1.start()?;
        self.0.start()
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        self.0.collect(dirty)?;
        self.1.collect(dirty)
    }

    fn stop(&mut self) {
        self.0.stop();
        self.1.stop();
    }

    fn check_tracks(&self, ram: &Ram) -> Result<(), Error> {
        self.0.check_tracks(ram)?;
        self.1.check_tracks(ram)
    }

    fn take_untouched(&mut self) -> Vec<GuestRange> {
        self.0.take_untouched()
    }
}
