//! Registered memory.

use std::ops::Range;
use std::sync::Arc;

use pageferry_memory::{Memory, PageSize, TranslationTable};

use crate::registration::entry_size;
use crate::{
    Access, DeviceAddr, LocalKey, LocalSlice, RegionReport, Registration, RemoteAddr, RemoteKey,
    Strategy, backend,
};

/// Memory that the device may use. Once it is dropped, no peer and no request touches the memory.
///
/// On a NIC, dropping it after its domain's connections have ended returns at once, and the pages
/// are unpinned in the background.
pub struct Region {
    /// Dropped first, so that the device is its last owner and can free it in the background too.
    pub(crate) memory: Arc<Memory>,
    pub(crate) backend: backend::Region,
    /// `None` on the soft device.
    pub(crate) nic_page_sizes: Option<u64>,
    pub(crate) addr: DeviceAddr,
    pub(crate) access: Access,
    pub(crate) registration: Registration,
}

impl Region {
    /// The bytes, to copy in and out of.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// The address of the first byte in requests.
    pub fn addr(&self) -> DeviceAddr {
        self.addr
    }

    /// The access that the region was registered with, `ON_DEMAND` and `HUGETLB` included.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The strategy that the region got, and why.
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// Its flags, page size, table entries and strategy. On a NIC this walks the page tables.
    pub fn report(&self) -> RegionReport {
        let (layout, registration) = (self.memory.layout(), self.registration.clone());
        let table = self.memory.range().zip(self.nic_page_sizes).map(|(range, page_sizes)| {
            let pages = match registration.strategy {
                // Transparent huge pages stay whole while they are pinned.
                Strategy::Pinned => layout.page_size_now(),
                Strategy::OnDemandHuge => layout.page_size(),
                Strategy::OnDemand | Strategy::Unpinned => PageSize::base(),
            };
            let shift = self.addr.0.wrapping_sub(range.start().0 as u64);
            TranslationTable::contiguous(range, entry_size(pages, shift, page_sizes))
        });
        let table = table.as_ref().unwrap_or(self.memory.table());
        let (page_size, entries) = (table.page_size(), table.entries());
        RegionReport { access: self.access, page_size, entries, registration }
    }

    /// The key for requests posted on this host.
    pub fn local_key(&self) -> LocalKey {
        self.backend.local_key
    }

    /// The key to give to a peer.
    pub fn remote_key(&self) -> RemoteKey {
        self.backend.remote_key
    }

    /// Names `range` of the region for a request, which fails if that is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> LocalSlice {
        LocalSlice { addr: self.addr.offset(range.start), len: range.len(), key: self.local_key() }
    }

    /// Names the whole region for a request.
    pub fn whole(&self) -> LocalSlice {
        self.slice(0..self.memory.len())
    }

    /// Names the byte at `offset` for a peer.
    pub fn remote(&self, offset: usize) -> RemoteAddr {
        RemoteAddr { addr: self.addr.offset(offset), key: self.remote_key() }
    }
}
