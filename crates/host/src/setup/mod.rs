//! Installs the relay, and makes libvirt start QEMU under `pageferry run`, by an emulator wrapper.

mod apparmor;
mod files;
mod install;
mod layout;
pub mod relay;
mod remaining;
mod report;
mod undo;

pub use self::install::{Request, configuration, install};
pub use self::layout::Layout;
pub use self::report::Report;
pub use self::undo::undo;
