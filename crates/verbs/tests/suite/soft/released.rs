//! A peer of wire version 1, played from bytes that were recorded from commit 4bb3604.
//! `scripts/check-released` migrates real guests to and from a build of that commit.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use pageferry_verbs::SoftConfig;

use super::{config, end, eventually, loopback};
use crate::fixture::{PATIENCE, bytes_at};

const REQUEST: &str =
    "4d504120494420526571204672616d651102001480808080706167656665727279206368756e6b73";
const REPLY: &str =
    "4d504120494420526570204672616d65120200168080808001049824ee614c2e629fb16193ed5af52dfb";
const HELLO: &str =
    "0022414f000000000000000400000001000000000101040000002710000000000000000000000000";
const WELCOME: &str =
    "0022414f000000000000000400000001000000000200000000002710000000000000000000000000";
/// Then come the secret and the lane's number.
const JOIN: &str = "706167656665727279206c616e652031";
/// A batch of one run: what comes before its ticket, and what comes after its address and key.
const BATCH: [&str; 2] = ["0000000100000000", "0000300040020000"];
const WRITE_LEN: usize = 0x3000;
/// Where the reply has its version, its number of lanes and its secret.
const INVITATION: usize = 24;

/// It wants more lanes than a peer of version 1 may have.
fn wide() -> SoftConfig {
    SoftConfig { lanes: Some(8), ..config() }
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text).unwrap()
}

fn take(stream: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// The first Write of a connection, to `addr` under `key`.
fn batch(addr: u64, key: u32) -> Vec<u8> {
    let (addr, key) = (addr.to_be_bytes(), key.to_be_bytes());
    [&bytes(BATCH[0])[..], &[0; 16], &addr, &key, &bytes(BATCH[1]), &[7; WRITE_LEN]].concat()
}

#[test]
fn it_connects_to_us_with_four_lanes_and_its_write_is_placed() {
    let server = end(&wide());
    let (listener, region) =
        (server.domain.device().listen(loopback()).unwrap(), server.blank(WRITE_LEN));
    let mut first = TcpStream::connect(listener.local_addr()).unwrap();
    first.write_all(&bytes(REQUEST)).unwrap();
    let _accepted = listener.next(PATIENCE).unwrap().accept(&server.queue_pair, b"").unwrap();
    let reply = take(&mut first, REPLY.len() / 2);
    assert_eq!((&reply[..INVITATION], reply[INVITATION + 1]), (&bytes(REPLY)[..INVITATION], 4));

    first.write_all(&bytes(HELLO)).unwrap();
    let mut lanes = [0, 1, 2, 3].map(|number| {
        let mut lane = TcpStream::connect(listener.local_addr()).unwrap();
        lane.write_all(&[&bytes(JOIN), &reply[INVITATION + 2..], &[number]].concat()).unwrap();
        lane
    });
    assert_eq!(take(&mut first, WELCOME.len() / 2), bytes(WELCOME));
    lanes[0].write_all(&batch(region.addr().0, region.remote_key().0)).unwrap();
    eventually(|| bytes_at(&region, 0..WRITE_LEN) == [7; WRITE_LEN]);
}

#[test]
fn we_connect_to_it_with_four_lanes_and_write_as_it_would() {
    let (client, listener) = (end(&wide()), TcpListener::bind(loopback()).unwrap());
    let (device, addr) = (client.domain.device(), listener.local_addr().unwrap());
    let dialled = device.connect(&client.queue_pair, addr, b"pageferry chunks").unwrap();
    let mut first = listener.accept().unwrap().0;
    let mut request = take(&mut first, REQUEST.len() / 2);
    // Version 1 ignores this flag.
    request[16] &= !0x04;
    assert_eq!(request, bytes(REQUEST));

    let mut reply = bytes(REPLY);
    reply[INVITATION + 1] = 16;
    first.write_all(&reply).unwrap();
    assert_eq!(take(&mut first, HELLO.len() / 2), bytes(HELLO));
    let mut lanes = [(); 4].map(|()| {
        let mut lane = listener.accept().unwrap().0;
        let mut join = take(&mut lane, 33);
        let number = join.pop();
        assert_eq!(join, [&bytes(JOIN), &reply[INVITATION + 2..]].concat());
        (number, lane)
    });
    lanes.sort_by_key(|(number, _)| *number);
    first.write_all(&bytes(WELCOME)).unwrap();
    dialled.wait_established().unwrap();

    let source = client.region(&[7; WRITE_LEN]);
    let mut to = source.remote(0);
    to.addr.0 = 0;
    client.queue_pair.write(0, source.whole(), to).unwrap();
    let expected = batch(0, to.key.0);
    assert!(take(&mut lanes[0].1, expected.len()) == expected);
}
