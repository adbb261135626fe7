//! Drives two QEMUs through a migration over QMP, and says where the guest is afterwards.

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
mod preflight;
mod report;
mod sample;
mod session;
mod settings;
mod shape;
mod side;
mod watchdog;
mod workarounds;

pub use limits::downtime;
pub use options::Options;
pub use report::{Outcome, Report};
pub use sample::{Sample, Watcher};
pub use session::migrate;
pub use shape::{RamBlock, parse_ram_blocks};
