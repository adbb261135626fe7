//! How memory gets registered: a pure planner, the executor of its plans, and what they report.
//!
//! The Rust API, the C library of the soft device and the tuner all come through here.

mod diagnose;
mod execute;
mod plan;
mod report;

pub(crate) use execute::Registrar;
pub use plan::{Policy, plan};
pub(crate) use report::entry_size;
pub use report::{Reason, RegionReport, Registration};
