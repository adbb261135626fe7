//! Writes that the VMM makes through vm-memory.

use std::io;

use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion};

use crate::ram::host_range;
use crate::{DirtyPages, DirtyTracker, Error, Ram};

/// Reads and resets vm-memory's own bitmaps. They see emulated devices, but not a hardware
/// processor: under KVM use `KvmTracker`, which includes this.
#[derive(Debug)]
pub struct BitmapTracker(GuestMemoryMmap<AtomicBitmap>);

impl BitmapTracker {
    /// Tracks `memory`.
    pub fn new(memory: &GuestMemoryMmap<AtomicBitmap>) -> Self {
        Self(memory.clone())
    }
}

impl DirtyTracker for BitmapTracker {
    fn start(&mut self) -> io::Result<()> {
        // Not `reset`, whose plain stores would not make the writes that it forgets visible.
        self.0.iter().for_each(|region| drop(MmapRegion::bitmap(region).get_and_reset()));
        Ok(())
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        for region in self.0.iter() {
            let bitmap = MmapRegion::bitmap(region);
            let page_len = page_len(bitmap).filter(|_| bitmap.byte_size() >= region.size());
            let page_len = page_len.ok_or_else(|| {
                io::Error::other("a region's bitmap must cover it, in pages of a power of two")
            })?;
            dirty.merge(region.start_addr(), page_len, &bitmap.get_and_reset());
        }
        Ok(())
    }

    fn stop(&mut self) {}

    fn check_tracks(&self, ram: &Ram) -> Result<(), Error> {
        let placed = self.0.iter().map(|region| (region.start_addr(), host_range(region)));
        ram.check_is("the tracker's memory", placed)
    }
}

/// The bitmap does not tell, but only one power of two fits its size and its number of bits.
fn page_len(bitmap: &AtomicBitmap) -> Option<usize> {
    let (bytes, bits) = (bitmap.byte_size(), bitmap.len());
    Some(bytes.div_ceil(bits.max(1)).next_power_of_two()).filter(|&len| bytes.div_ceil(len) == bits)
}
