//! The control of QEMU and libvirt: QMP, the checks and the handover of a migration, and `virsh`. It prints nothing.

#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod environment;
pub mod evacuate;
pub mod interrupt;
pub mod migrate;
mod network;
pub mod process;
pub mod qmp;
pub mod virsh;
pub mod wrapper;
pub mod xml;
