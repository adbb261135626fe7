//! Tests of the `pageferry` command, most of them against real QEMUs: `PAGEFERRY_QEMU`, or the one on the path.

mod bench;
mod doctor;
mod faults;
mod handover;
mod headroom;
mod link;
mod manual;
mod migrate;
mod nic;
mod ownership;
mod parsers;
mod path;
mod preflight;
mod qemu;
mod relay;
mod run_state;
mod setup;
mod slow_links;
mod ssh;
mod stream;
mod support;
mod transfer;
mod tshark;
