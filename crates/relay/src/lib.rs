//! Carries TCP streams, such as QEMU's ordinary migration, over pageferry's devices.
//!
//! ```text
//! program ── tcp:HOST:PORT ──▶ Rule ──▶ Intake ──▶ Relay ══ device ══▶ Relay ──▶ HOST:PORT
//! ```
//!
//! Each stream has a connection and a thread of its own at both relays, so none waits behind
//! another. Keys, lanes and compression are the device's. [`wire`] defines what relays say.

mod devices;
mod error;
mod intake;
mod link;
mod privilege;
mod pump;
mod relay;
mod rule;
mod scope;
mod stream;
mod window;
pub mod wire;

pub use devices::DeviceChoice;
pub use error::{StartError, StreamError};
pub use intake::{INTAKE_PORT, Intake};
pub use privilege::give_up_privilege;
pub use relay::{DEFAULT_PORT, Event, Relay, Settings};
pub use rule::Rule;
pub use scope::{Peers, Ports};
pub use stream::{Direction, Report};
