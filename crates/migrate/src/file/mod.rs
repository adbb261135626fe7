//! Moving a memory file: a guest that never writes, and whose "resume" is getting its name.
//!
//! The file may have any length and be on tmpfs, hugetlbfs or a disk. Its holes are neither read
//! nor allocated. Finding them and flushing a disk can take long, so give the
//! [`Migration`] a generous `stall_timeout`; the soft device notices a lost peer by itself.

mod holes;
mod receive;
mod send;
mod unchanged;

use std::fs::File;
use std::io;
use std::path::Path;

pub use receive::{Received, Receiver};
pub use send::Sender;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

#[cfg(doc)]
use crate::Migration;
use crate::Ram;
use crate::error::{Error, Result};

// These descriptions tell a file from a guest.
const DENSE_FILE: &[u8] = b"pageferry file";
/// One whose holes are [at risk](holes::are_at_risk).
const SPARSE_FILE: &[u8] = b"pageferry sparse file";

fn cannot<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::File { action, path: path.to_owned(), cause: cause.into() }
}

/// Maps `len` bytes of `file` as a guest's memory, reserving no huge pages for its holes.
fn map(file: &File, path: &Path, len: usize, protection: i32) -> Result<Ram> {
    if len == 0 {
        return Ok(Ram::default());
    }
    let whole = FileOffset::new(file.try_clone().map_err(cannot("map", path))?, 0);
    let flags = libc::MAP_SHARED | libc::MAP_NORESERVE;
    let mapping = MmapRegion::<()>::build(Some(whole), len, protection, flags);
    let mapping = mapping.map_err(io::Error::other).map_err(cannot("map", path))?;
    let regions = GuestRegionMmap::new(mapping, GuestAddress(0)).into_iter().collect();
    let memory = GuestMemoryMmap::from_regions(regions).map_err(io::Error::other);
    Ram::new(&memory.map_err(cannot("map", path))?)
}
