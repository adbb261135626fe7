//! Pages, with no RDMA in sight.
//!
//! [`Memory`] is what a registered region stands on: a [`TranslationTable`], the [`Layout`] of
//! the mappings behind it, and whatever keeps them mapped. A guest or a peer may change its bytes
//! at any time, so it copies them, or hands them to a socket, and never lends a slice.
//!
//! ```
//! use pageferry_memory::{Memory, PageSize, Pages};
//!
//! let page = PageSize::base().bytes();
//! let memory = Memory::allocate(4 * page, Pages::Best)?;
//! memory.write_at(page, b"hello")?;
//!
//! let mut zeros = Vec::new();
//! memory.zero_runs(0, memory.len(), &mut zeros);
//! assert_eq!(zeros, [0..page, 2 * page..4 * page]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The crate is fit to run inside somebody else's process: it sets no signal handler, its
//! descriptors are close-on-exec, and where `/proc` is unreadable it assumes the worst.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pageferry needs 64-bit Linux");

mod absent;
mod address;
mod allocation;
mod collapse;
mod error;
mod fault;
mod fork;
mod headroom;
mod holes;
mod layout;
mod lookup;
mod mapping;
mod maps;
mod memory;
mod pagemap;
mod parallel;
mod prefault;
mod process;
mod procfs;
mod scan;
mod socket;
mod span;
mod splice;
mod system;
mod table;
mod thread;
mod unbacked;

pub use address::{HostAddr, HostRange, PageSize};
pub use allocation::{Allocation, FileAccess, Pages};
pub use error::{MemoryError, ScatterError};
pub use fault::Intent;
pub use fork::PerProcess;
pub use headroom::spare_threads;
pub use holes::file_holes;
pub use layout::Layout;
pub use mapping::{Backing, FileId, Mapping};
pub use maps::{MappingUsage, parse_smaps};
pub use memory::{Memory, Part};
pub use pagemap::{Entry, find_unmapped, find_written, protect_all, protect_written};
pub use parallel::map_in_parallel;
pub use prefault::{prefault, prefault_during};
pub use process::{Memlock, Process};
pub use socket::{IOV_MAX, Source, Target, receive, send};
pub use splice::Splicer;
pub use system::{HugePool, TransparentMode, huge_pools, transparent_page_size};
pub use table::TranslationTable;
pub use thread::{set_thread_hook, spawn_quiet};
pub use unbacked::explain_fault;
