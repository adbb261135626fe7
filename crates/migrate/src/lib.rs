//! Live migration over RDMA for Rust VMMs, with or without an RDMA NIC.
//!
//! A VMM implements [`SourceVm`] and [`DestinationVm`]. A [`Migration`] copies the guest's memory
//! while it runs, pauses it for the last few pages, and hands it over so that it never runs twice.
//!
//! ```
#![doc = include_str!("../examples/first.rs")]
//! ```

mod destination;
mod dirty;
mod error;
pub mod file;
mod handover;
mod message;
mod migration;
mod precopy;
mod ram;
mod report;
pub mod seccomp;
mod single_vm;
mod source;
mod track;
mod vm;

pub use destination::Incoming;
pub use dirty::DirtyPages;
pub use error::{Error, Failure, Handover, HookResult, Stayed};
pub use message::Message;
pub use migration::{Deadline, Migration};
pub use pageferry_verbs as verbs;
pub use pageferry_verbs::chunked::{Cancel, Pinning};
pub use ram::{GuestRange, Ram};
pub use report::{Arrival, BlackoutSplit, Progress, Report};
pub use single_vm::Vm;
#[cfg(feature = "kvm")]
pub use track::KvmTracker;
pub use track::{BitmapTracker, DirtyTracker, UserfaultTracker};
pub use vm::{DestinationVm, SourceVm};
pub use vm_memory;
