//! Carries TCP streams, such as QEMU's ordinary migration, over pageferry's devices.
//!
//! ```text
//! program ── tcp:HOST:PORT ──▶ Rule ──▶ Intake ──▶ Relay ══ device ══▶ Relay ──▶ HOST:PORT
//! ```
//!
//! Each stream has a connection and a thread of its own at both relays, so none waits behind
//! another. Keys, lanes and compression are the device's. [`wire`] defines what relays say.

mod buffer;
mod check;
mod devices;
mod error;
mod hold;
mod intake;
mod link;
mod pace;
mod privilege;
mod probe;
mod pump;
pub mod qemu;
mod relay;
mod rule;
mod scope;
mod settings;
mod sleep;
mod status;
mod stream;
mod window;
pub mod wire;

pub use check::{CHECK_TIMEOUT, Checked, Depth, Path, check, check_path};
pub use devices::DeviceChoice;
pub use error::{CheckError, Refusal, StartError, StreamError};
pub use hold::Hold;
pub use intake::{INTAKE_PORT, Intake};
pub use privilege::give_up_privilege;
pub use relay::{Event, Relay};
pub use rule::Rule;
pub use scope::{Peers, Ports};
pub use settings::{DEFAULT_PORT, Settings};
pub use status::Status;
pub use stream::{Direction, Report};
