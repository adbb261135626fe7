//! The rights on a region.

use pageferry_abi as abi;
use pageferry_memory::{Intent, Memory};

use crate::{Error, Result};

bitflags::bitflags! {
    /// What may be done to a region besides reading it locally. The bits are those of libibverbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, Reads and atomics may store their results in it.
        const LOCAL_WRITE = abi::IBV_ACCESS_LOCAL_WRITE;
        /// A peer may write to it. Needs `LOCAL_WRITE`.
        const REMOTE_WRITE = abi::IBV_ACCESS_REMOTE_WRITE;
        /// A peer may read it.
        const REMOTE_READ = abi::IBV_ACCESS_REMOTE_READ;
        /// A peer may apply atomics to it. Needs `LOCAL_WRITE`.
        const REMOTE_ATOMIC = abi::IBV_ACCESS_REMOTE_ATOMIC;
        /// Pages are faulted in when used, instead of pinned.
        const ON_DEMAND = abi::IBV_ACCESS_ON_DEMAND;
        /// With `ON_DEMAND`: all of it is hugetlb memory.
        const HUGETLB = abi::IBV_ACCESS_HUGETLB;
    }
}

impl Access {
    /// Lets a peer write and read.
    pub const fn all_remote() -> Self {
        Self::LOCAL_WRITE.union(Self::REMOTE_WRITE).union(Self::REMOTE_READ)
    }

    pub(crate) fn intent(self) -> Intent {
        if self.contains(Self::LOCAL_WRITE) { Intent::Write } else { Intent::Read }
    }

    #[inline]
    pub(crate) fn check(self, memory: &Memory) -> Result<()> {
        let writes = self.contains(Self::LOCAL_WRITE);
        if !writes && self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC) {
            Err(Error::Invalid("remote write or atomic access needs local write access too"))
        } else if writes && !memory.is_writable() {
            Err(Error::ReadOnly)
        } else {
            Ok(())
        }
    }
}
