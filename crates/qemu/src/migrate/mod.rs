//! Drives two QEMUs through a migration over QMP, and says where the guest is afterwards.

mod account;
mod agent;
mod changes;
mod chardev;
mod doubt;
mod driver;
mod evidence;
mod handover;
mod limits;
mod local;
mod look;
#[cfg(test)]
mod model;
mod options;
mod path;
mod port;
mod preflight;
mod probe;
mod report;
mod route;
mod sample;
mod session;
mod settings;
mod shape;
mod side;
mod watchdog;
mod workarounds;

pub use agent::serve as serve_as_agent;
pub use limits::downtime;
pub use options::{Options, Transport};
pub use report::{Outcome, Report};
pub use sample::{Sample, Watcher};
pub use session::migrate;
pub use shape::{RamBlock, parse_ram_blocks};
