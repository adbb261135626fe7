//! Real QEMUs on this host, running a guest of ours. The demo, the benchmark and the tests share them.

mod content;
pub mod guest;
mod machine;
mod qemu;
mod ram;
mod transfer;

pub use content::Mix;
pub use machine::{Backing, Block, Machine};
pub use qemu::{Qemu, find_qemu};
pub use ram::Ram;
pub use transfer::{Timing, Transfer, free_port};

/// The QEMU that is used unless `PAGEFERRY_QEMU` names another.
pub const DEFAULT_QEMU: &str = "qemu-system-x86_64";
