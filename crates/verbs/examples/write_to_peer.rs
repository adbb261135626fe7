//! Connects a device to itself, writes into the peer's memory, and releases it after the disconnect.
//!
//!     cargo run --example write_to_peer                    # the soft device
//!     cargo run --example write_to_peer mlx5_0 192.0.2.7   # a NIC, and its address

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use pageferry_verbs::{Access, Device, QueuePairConfig, SoftConfig};

const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn Error>> {
    let (device, ip) = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => (Device::soft(SoftConfig::default()), IpAddr::from(Ipv4Addr::LOCALHOST)),
        [name, ip] => (Device::nic(Some(name))?, ip.parse()?),
        _ => return Err("give a device and its IP address, or neither".into()),
    };
    let (domain, completions) = (device.domain()?, device.completion_queue(16)?);
    let writer = domain.queue_pair(QueuePairConfig::new(&completions))?;
    let reader = domain.queue_pair(QueuePairConfig::new(&completions))?;
    let listener = device.listen((ip, 0).into())?;
    let dialled = device.connect(&writer, listener.local_addr(), b"")?;
    let accepted = listener.next(PATIENCE)?.accept(&reader, b"")?;
    dialled.wait_established()?;

    let source = domain.allocate(4096, Access::empty())?;
    let target = domain.allocate(4 << 20, Access::all_remote())?;
    source.memory().write_at(0, b"hello")?;
    // A Write tells the peer nothing, so a Send follows it.
    reader.post_receive(1, &[])?;
    writer.write(2, source.slice(0..5), target.remote(1 << 20))?;
    writer.send(3, source.slice(0..0))?;
    for _ in 0..3 {
        completions.wait(PATIENCE)?.check()?;
    }
    let mut arrived = [0; 5];
    target.memory().read_at(1 << 20, &mut arrived)?;
    println!("arrived: {}", String::from_utf8_lossy(&arrived));

    dialled.disconnect();
    accepted.wait_ended(PATIENCE)?;
    let began = Instant::now();
    drop(target);
    println!("released in {:?}", began.elapsed());
    Ok(())
}
