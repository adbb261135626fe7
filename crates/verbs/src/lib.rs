//! A safe RDMA API.
//!
//! Open a [`Device`], register memory in a [`Domain`], connect a [`QueuePair`], post requests and
//! collect their [`Completion`]s. A [`Region`] keeps its memory mapped and never lends a slice of
//! it, and the device checks every request by key, so no order of calls can corrupt the process.
//!
//! ```
//! use pageferry_verbs::{Access, Device, QueuePairConfig, SoftConfig};
//! use std::time::Duration;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let patience = Duration::from_secs(10);
//! let device = Device::soft(SoftConfig::default());
//! let domain = device.domain()?;
//! let completions = device.completion_queue(16)?;
//! let client = domain.queue_pair(QueuePairConfig::new(&completions))?;
//! let server = domain.queue_pair(QueuePairConfig::new(&completions))?;
//!
//! let listener = device.listen("127.0.0.1:0".parse()?)?;
//! let dialled = device.connect(&client, listener.local_addr(), b"")?;
//! let _accepted = listener.next(patience)?.accept(&server, b"")?;
//! dialled.wait_established()?;
//!
//! let near = domain.allocate(4096, Access::LOCAL_WRITE)?;
//! let far = domain.allocate(4096, Access::all_remote())?;
//! near.memory().write_at(0, b"hello")?;
//! client.write(1, near.slice(0..5), far.remote(0))?;
//! client.read(2, near.slice(8..13), far.remote(0))?;
//! completions.wait(patience)?.check()?;
//! completions.wait(patience)?.check()?;
//!
//! let mut echo = [0; 5];
//! near.memory().read_at(8, &mut echo)?;
//! assert_eq!(&echo, b"hello");
//! # Ok(()) }
//! ```

mod access;
mod address;
mod attributes;
mod backend;
pub mod chunked;
mod completion;
mod completion_queue;
mod compression;
mod connection;
mod device;
mod domain;
mod error;
mod greeting;
mod listener;
mod mailbox;
mod nic;
mod queue_pair;
mod region;
mod registration;
mod request;
mod soft;
mod strategy;
mod traffic;

pub use access::Access;
pub use address::{
    DeviceAddr, Gid, LocalKey, LocalSlice, QueuePairNumber, RemoteAddr, RemoteKey, Scope,
};
pub use attributes::{Abilities, DeviceAttributes, OnDemand, QueuePairState, Transport};
pub use backend::ConnectRequest;
pub use completion::{Completed, Completion, Wake};
pub use completion_queue::{CompletionChannel, CompletionQueue};
pub use compression::Compression;
pub use connection::Connection;
pub use device::Device;
pub use domain::Domain;
pub use error::{ConnectionError, Error, KeyError, NoNic, Refusal, RegisterError, Result, Status};
pub use greeting::{ConnectParams, ConnectionEvent, Greeting};
pub use listener::{Endpoint, Listener, Listening};
pub use mailbox::Mailbox;
pub use nic::tuned;
pub use pageferry_memory as memory;
pub use queue_pair::{QueuePair, QueuePairConfig, SharedReceiveQueue};
pub use region::Region;
pub use registration::{Policy, Reason, RegionReport, Registration, plan};
pub use request::{Data, Operation, Request, RequestFlags};
pub use soft::{KeyFile, Keyring, QemuGauges, QemuHost, Security, SoftConfig};
pub use strategy::Strategy;
pub use traffic::Traffic;
