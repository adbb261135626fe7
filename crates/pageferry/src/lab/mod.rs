//! Real QEMUs on this host, running a guest of ours. The demo, the benchmark and the tests share them.

mod content;
pub mod guest;
mod link;
mod machine;
mod qemu;
mod ram;
mod transfer;

pub use content::{Content, Mix};
pub use link::{Link, Shape};
pub use machine::{Backing, Block, Machine};
pub use qemu::{Qemu, find_qemu};
pub use ram::Ram;
pub use transfer::{Timing, Transfer, Unfinished, free_port};

/// What the kernel says can be allocated without swapping.
pub fn available_memory() -> Option<u64> {
    size_in("/proc/meminfo", "MemAvailable:")
}

fn size_in(file: &str, label: &str) -> Option<u64> {
    let table = std::fs::read_to_string(file).ok()?;
    crate::input::size(table.lines().find_map(|line| line.strip_prefix(label))?).ok()
}

/// The QEMU that is used unless `PAGEFERRY_QEMU` names another.
pub const DEFAULT_QEMU: &str = "qemu-system-x86_64";
