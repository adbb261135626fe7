//! Live migration over RDMA for Rust VMMs, with or without an RDMA NIC.
//!
//! A VMM brings its guest's [`Ram`], a [`DirtyTracker`] and the hooks of [`Vm`]. A [`Migration`]
//! copies the memory while the guest runs, pauses it for the last few pages, and hands it over so
//! that it never runs twice.
//!
//! ```
//! use pageferry_migrate::verbs::{Device, SoftConfig};
//! use pageferry_migrate::vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, bitmap::AtomicBitmap};
//! use pageferry_migrate::{BitmapTracker, HookResult, Migration, Ram, Vm};
//!
//! struct Machine(Vec<u8>);
//!
//! impl Vm for Machine {
//!     fn pause(&mut self) -> HookResult { Ok(()) }
//!     fn save(&mut self) -> HookResult<Vec<u8>> { Ok(self.0.clone()) }
//!     fn load(&mut self, state: &[u8]) -> HookResult { Ok(self.0 = state.to_vec()) }
//!     fn resume(&mut self) -> HookResult { Ok(()) }
//! }
//!
//! # fn main() -> HookResult {
//! let new_memory = || GuestMemoryMmap::<AtomicBitmap>::from_ranges(&[(GuestAddress(0), 64 << 20)]);
//! let (here, there) = (new_memory()?, new_memory()?);
//! here.write_obj(42_u8, GuestAddress(4096))?;
//!
//! let device = Device::soft(SoftConfig::default());
//! let listener = device.listen("127.0.0.1:0".parse()?)?;
//! let (address, migration, ram) = (listener.local_addr(), Migration::new(&device), Ram::new(&there)?);
//! let destination =
//!     std::thread::spawn(move || migration.receive(&listener, &ram, &mut Machine(Vec::new())));
//!
//! let (mut tracker, mut machine) = (BitmapTracker::new(&here), Machine(b"registers".to_vec()));
//! let report = Migration::new(&device).send(address, &Ram::new(&here)?, &mut tracker, &mut machine)?;
//! println!("the guest stood still for {:?}", report.blackout);
//! destination.join().unwrap()?;
//! assert_eq!(there.read_obj::<u8>(GuestAddress(4096))?, 42);
//! # Ok(()) }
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
mod source;
mod track;

pub use destination::Incoming;
pub use dirty::DirtyPages;
pub use error::{Error, Failure, HookResult};
pub use message::Message;
pub use migration::{Arrival, Migration, Progress, Report, Vm};
pub use pageferry_verbs as verbs;
pub use pageferry_verbs::chunked::{Cancel, Pinning};
pub use ram::{GuestRange, Ram};
#[cfg(feature = "kvm")]
pub use track::KvmTracker;
pub use track::{BitmapTracker, DirtyTracker, UserfaultTracker};
pub use vm_memory;
