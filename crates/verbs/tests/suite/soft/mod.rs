//! What only the soft device does.

mod by_hand;
mod deadlines;
mod extensions;
mod key_files;
mod lanes;
mod nonsense;
mod process;
mod qemu;
mod relay;
mod released;
mod revocation;
mod security;
mod spinning;

use std::time::{Duration, Instant};

use pageferry_verbs::{Connection, ConnectionError, Device, Error, SoftConfig};

use self::relay::Relay;
use crate::fixture::{End, PATIENCE, Pair, assert_holds, noise};

const LANES: u8 = 2;

fn config() -> SoftConfig {
    SoftConfig { lanes: Some(LANES), ..SoftConfig::default() }
}

fn end(config: &SoftConfig) -> End {
    End::new(&Device::soft(config.clone()))
}

fn loopback() -> std::net::SocketAddr {
    "127.0.0.1:0".parse().unwrap()
}

fn pair(client: &SoftConfig, server: &SoftConfig) -> Pair {
    Pair::through(end(client), end(server), loopback(), |addr| addr)
}

fn relayed(config: &SoftConfig) -> (Pair, Relay) {
    let mut relay = None;
    let pair = Pair::through(end(config), end(config), loopback(), |addr| {
        relay.insert(Relay::to(addr)).addr
    });
    (pair, relay.unwrap())
}

/// Writes `bytes`, and checks that they have arrived.
fn carry(pair: &Pair, bytes: &[u8]) {
    let (near, far) = (pair.client.region(bytes), pair.server.region(&noise(99, bytes.len())));
    pair.client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
    pair.settle();
    assert_holds(&far, 0, bytes);
}

fn failure(connection: &Connection) -> ConnectionError {
    match connection.wait_ended(PATIENCE) {
        Err(Error::Connection(error)) => error,
        other => panic!("the connection ended with {other:?}"),
    }
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
