//! What a device is, and what it can do.

use pageferry_abi as abi;

use crate::Access;

/// A device's name, abilities and limits. Requests beyond them are refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// As `ibv_devices` shows it.
    pub name: String,
    /// What it speaks.
    pub transport: Transport,
    /// Whether it has a port whose link is up.
    pub active: bool,
    /// What it can do that not every device can.
    pub abilities: Abilities,
    /// What it can do on memory that is not pinned.
    pub on_demand: OnDemand,
    /// The page sizes of its translation tables: bit n stands for 2^n bytes.
    pub page_sizes: u64,
    /// Bytes in one region.
    pub max_region_len: u64,
    /// Regions at once.
    pub max_regions: u32,
    /// Queue pairs at once.
    pub max_queue_pairs: u32,
    /// Requests in one send or receive queue.
    pub max_queue_depth: u32,
    /// Entries of a completion queue.
    pub max_completions: u32,
    /// Slices in one request.
    pub max_slices: u32,
    /// Bytes of [`Data::Inline`](crate::Data::Inline).
    pub max_inline: u32,
    /// Bytes in one request.
    pub max_message_len: u32,
    /// Reads and atomics in flight on one queue pair.
    pub max_reads: u8,
    /// Bytes of private data when connecting, accepting or rejecting.
    pub max_private_data: u8,
    /// It may still place a packet for a queue pair that it reports in the error state.
    pub(crate) places_after_error: bool,
}

impl DeviceAttributes {
    /// Whether a plain registration pins its pages, as on every device but the soft one.
    pub fn pins(&self) -> bool {
        self.transport != Transport::Soft
    }
}

/// What a device speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Transport {
    /// iWARP, by pageferry's own soft device.
    #[strum(to_string = "soft iWARP")]
    Soft,
    /// iWARP, by a NIC or the kernel's siw.
    #[strum(to_string = "iWARP")]
    Iwarp,
    /// RoCE, by a NIC or the kernel's rxe. Private data arrives padded with zeros.
    #[strum(to_string = "RoCE")]
    Roce,
    /// InfiniBand. Private data arrives padded with zeros.
    InfiniBand,
}

bitflags::bitflags! {
    /// What not every device can do. The soft device has them all.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Abilities: u32 {
        /// Sends and Writes with an immediate value.
        const IMMEDIATES = 1;
        /// Fetch-and-add, and compare-and-swap.
        const ATOMICS = 2;
        /// A Send waits until the peer posts a receive. Otherwise it ends the connection.
        const EARLY_SENDS = 4;
        /// [`QueuePair::connect_by_hand`](crate::QueuePair::connect_by_hand).
        const CONNECT_BY_HAND = 8;
        /// [`QueuePair::reset`](crate::QueuePair::reset).
        const RESET = 16;
        /// Memory at scattered addresses under one key.
        const SCATTER_LISTS = 32;
    }
}

bitflags::bitflags! {
    /// The operations of a reliable connection that work on an on-demand region; none without
    /// on-demand paging. The bits are those of libibverbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct OnDemand: u32 {
        /// Sends.
        const SEND = abi::IBV_ODP_SUPPORT_SEND;
        /// Receives.
        const RECEIVE = abi::IBV_ODP_SUPPORT_RECV;
        /// Writes.
        const WRITE = abi::IBV_ODP_SUPPORT_WRITE;
        /// Reads.
        const READ = abi::IBV_ODP_SUPPORT_READ;
        /// Atomics.
        const ATOMIC = abi::IBV_ODP_SUPPORT_ATOMIC;
        /// Receives from a shared queue.
        const SHARED_RECEIVE = abi::IBV_ODP_SUPPORT_SRQ_RECV;
    }
}

impl OnDemand {
    /// Whether an on-demand region can stand in for a pinned one with `access`.
    pub fn serves(self, access: Access) -> bool {
        let mut needed = Self::SEND | Self::WRITE;
        needed.set(Self::RECEIVE | Self::SHARED_RECEIVE, access.contains(Access::LOCAL_WRITE));
        needed.set(Self::READ, access.intersects(Access::LOCAL_WRITE | Access::REMOTE_READ));
        needed.set(Self::ATOMIC, access.contains(Access::REMOTE_ATOMIC));
        // Memory windows can be bound only to pinned regions.
        self.contains(needed) && access.bits() & abi::IBV_ACCESS_MW_BIND == 0
    }
}

/// Where a queue pair is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueuePairState {
    /// Not connected yet. It takes receives, but no requests.
    Idle,
    /// Connected, or on the way there. It takes both.
    Ready,
    /// Its connection has ended. All that was or is posted completes as flushed, except that an
    /// iWARP NIC refuses new requests and receives.
    Error,
}
