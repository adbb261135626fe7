//! Real QEMUs on this host, running a guest of ours. The benchmarks, the demo and the tests share them.

pub mod bench;
mod content;
pub mod guest;
mod link;
mod machine;
pub mod plot;
mod qemu;
mod ram;
mod transfer;

pub use content::{Content, Mix};
pub use link::{Link, Shape};
pub use machine::{Backing, Block, Machine, available_memory};
pub use qemu::{DEFAULT_QEMU, Qemu, find_qemu};
pub use ram::Ram;
pub use transfer::{Timing, Transfer, Unfinished, free_port};
