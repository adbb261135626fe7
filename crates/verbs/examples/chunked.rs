//! Copies a sparse 4 GiB to a peer without ever registering more than 32 MiB.
//!
//! `cargo run --example chunked` uses the soft device; add `-- DEVICE IP` for a NIC.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use pageferry_verbs::chunked::{Channel, ChunkError, Pinning, Target, Writer};
use pageferry_verbs::memory::{Memory, Pages};
use pageferry_verbs::{Device, SoftConfig};

const LEN: usize = 4 << 30;

fn main() -> Result<(), Box<dyn Error>> {
    let (device, ip) = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [name, ip] => (Device::nic(Some(name))?, ip.parse()?),
        _ => (Device::soft(SoftConfig::default()), "127.0.0.1".parse()?),
    };
    let near = [Arc::new(Memory::allocate(LEN, Pages::Plain)?)];
    let far = [Arc::new(Memory::allocate(LEN, Pages::Plain)?)];
    for offset in (0..LEN).step_by(LEN / 16) {
        near[0].write_at(offset, &vec![7; 4 << 20])?;
    }

    let listener = device.listen(std::net::SocketAddr::new(ip, 0))?;
    let counters = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut channel = Channel::accept(&device, &listener, Duration::from_secs(10))?;
            Target::new(&mut channel, &far, Pinning::Within(32 << 20))?.receive()
        });
        let mut channel = Channel::connect(&device, listener.local_addr())?;
        let mut writer = Writer::new(&mut channel, &near, Pinning::Auto)?;
        writer.write(0, 0..LEN)?;
        writer.sync()?;
        writer.send(b"done")?;
        writer.channel().close();
        Ok::<_, ChunkError>(writer.counters())
    })?;

    let mut byte = [0];
    far[0].read_at(LEN / 2, &mut byte)?;
    assert_eq!(byte, [7]);
    println!("{counters:#?}");
    Ok(())
}
