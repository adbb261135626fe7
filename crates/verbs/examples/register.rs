//! Registers memory in several ways, and prints what each region got.
//!
//!     cargo run --example register [DEVICE]

use std::sync::Arc;

use pageferry_verbs::memory::{Memory, PageSize, Pages, Part};
use pageferry_verbs::{Abilities, Access, Device, Policy, Result, SoftConfig};

const LEN: usize = 4 << 20;

fn main() -> Result<()> {
    let device = match std::env::args().nth(1) {
        Some(name) => Device::nic(Some(&name))?,
        None => Device::auto(SoftConfig::default()),
    };
    println!("device:    {} ({})", device.attributes().name, device.attributes().transport);
    let domain = device.domain()?;

    // The largest pages to be had, registered and freed with the region.
    println!("allocated: {}", domain.allocate(LEN, Access::all_remote())?.report());

    // Memory of your own, under another policy.
    let memory = Arc::new(Memory::allocate(LEN, Pages::Plain)?);
    let lazy = domain.clone().with_policy(Policy::OnDemand);
    println!("on demand: {}", lazy.register(memory.clone(), Access::REMOTE_READ)?.report());

    // The last page and then the first, under one key.
    if device.attributes().abilities.contains(Abilities::SCATTER_LISTS) {
        let page = PageSize::base();
        let part = |offset| Part { memory: memory.clone(), offset, len: page.bytes() };
        let list = Memory::scatter(&[part(LEN - page.bytes()), part(0)], page, 0)?;
        println!("scattered: {}", domain.register(list, Access::all_remote())?.report());
    }
    Ok(())
}
