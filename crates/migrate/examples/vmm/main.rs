//! A VMM on KVM whose guest keeps checking its own memory, and moves between hosts.
//!
//! ```text
//! cargo run --release -p pageferry-migrate --example vmm -- receive 127.0.0.1:4444
//! cargo run --release -p pageferry-migrate --example vmm -- send 127.0.0.1:4444
//! ```

#[cfg(target_arch = "x86_64")]
mod machine;

use pageferry_migrate::HookResult;

#[cfg(target_arch = "x86_64")]
fn main() -> HookResult {
    use machine::{Machine, guest_memory};
    use pageferry_migrate::verbs::{Device, SoftConfig};
    use pageferry_migrate::{Handover, Migration};

    const USAGE: &str = "usage: vmm send|receive IP:PORT";
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [role, address] = &arguments[..] else { return Err(USAGE.into()) };
    let address = address.parse()?;

    let mut machine = Machine::new(guest_memory(512 << 20)?, 200 << 20)?;
    let device = Device::soft(SoftConfig::default());
    let migration = Migration::new(&device);
    match role.as_str() {
        "send" => {
            machine.boot(128 << 20)?;
            println!("the guest is in lap {}", machine.run_a_lap()?);
            match migration.depart(address, &mut machine)? {
                Handover::Moved(report) => println!("it moved: {report}"),
                Handover::InDoubt(cause, _) => println!("it may have moved: {cause}"),
            }
        }
        "receive" => match migration.accept(&device.listen(address)?)?.arrive(&mut machine)? {
            Handover::Moved(_) => {
                println!("the guest arrived in lap {}", machine.lap()?);
                println!("it found its memory intact, and is in lap {}", machine.run_a_lap()?);
            }
            Handover::InDoubt(cause, _) => println!("the guest may still run there: {cause}"),
        },
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn main() -> HookResult {
    Err("this example's guest is x86-64 code".into())
}
