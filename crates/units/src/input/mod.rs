//! Values as people type them. Each parser is a pure function of text, fit for clap's `value_parser`.

mod address;
mod error;
mod quantity;

pub use address::{Address, QmpAddress, SshAddress};
pub use error::UsageError;
pub use quantity::{duration, rate, size};
