//! Whole migrations over a real device: the soft one, or the NIC that
//! `PAGEFERRY_TEST_DEVICE` and `PAGEFERRY_TEST_ADDR` name.

mod corruption;
mod files;
mod fixture;
mod handover;
#[cfg(target_arch = "x86_64")]
mod kvm;
mod link;
mod precopy;
mod relay;
mod seccomp;
mod vmm;
