//! What the device does for QEMU, with both QEMUs played by the test.

use std::time::Duration;

use pageferry_verbs::{ConnectParams, ConnectionError, Device, Error, Region, SoftConfig};

use super::relay::{Mode, Relay};
use super::{config, end, loopback};
use crate::fixture::{End, PATIENCE, Pair, assert_holds, bytes_at, noise};

const MIB: usize = 1 << 20;
/// Where the destination says that its one block starts.
const POSITION: u64 = 0x5000;
const READY: u32 = 2;
const STREAM: u32 = 3;

const ERROR: u32 = 1;
const FINISHED: u32 = 9;
/// Version 1, without `rdma-pin-all`.
const HANDSHAKE: ConnectParams<'_> = ConnectParams {
    private_data: &[0, 0, 0, 1, 0, 0, 0, 0],
    responder_resources: 0,
    initiator_depth: 2,
};

fn aware() -> SoftConfig {
    SoftConfig { qemu_aware: true, ..config() }
}

/// Connects as QEMU does, through a relay.
fn connect(source: &SoftConfig, destination: &SoftConfig) -> (Pair, Relay) {
    let (client, server) = (end(source), end(destination));
    let listener = server.domain.device().listen(loopback()).unwrap();
    let (relay, endpoint) =
        (Relay::to(listener.local_addr()), client.domain.device().bind(loopback()).unwrap());
    let dialled =
        endpoint.connect_with(&client.queue_pair, relay.addr, &HANDSHAKE, |_| {}).unwrap();
    let accepted = listener.next(PATIENCE).unwrap().accept(&server.queue_pair, b"").unwrap();
    dialled.wait_established().unwrap();
    (Pair { client, server, dialled, accepted }, relay)
}

#[track_caller]
fn assert_silent(queue: &pageferry_verbs::CompletionQueue) {
    assert!(matches!(queue.wait(Duration::from_millis(100)), Err(Error::TimedOut(_))));
}

fn message(kind: u32, words: &[u64]) -> Vec<u8> {
    let header = [u32::try_from(8 * words.len()).unwrap(), kind, 1, 0];
    let body = words.iter().flat_map(|word| word.to_be_bytes());
    header.into_iter().flat_map(u32::to_be_bytes).chain(body).collect()
}

fn register(offset: usize) -> Vec<u8> {
    message(7, &[POSITION + offset as u64, 0, 0])
}

fn compress(offset: usize, len: usize) -> Vec<u8> {
    message(6, &[0, POSITION + offset as u64, len as u64])
}

/// Sends `bytes`, and returns once the Send has completed.
fn say(end: &End, bytes: &[u8]) {
    let region = end.region(bytes);
    end.queue_pair.send(77, region.whole()).unwrap();
    while end.sent().id != 77 {}
}

fn listen(end: &End) -> Region {
    let buffer = end.blank(100);
    end.queue_pair.receive(0, buffer.whole()).unwrap();
    buffer
}

fn heard(end: &End, buffer: &Region) -> Vec<u8> {
    bytes_at(buffer, 0..end.received().len as usize)
}

/// The destination asks for a message, and returns the buffer for it.
fn ask(end: &End) -> Region {
    let buffer = listen(end);
    say(end, &message(READY, &[]));
    buffer
}

/// The source asks for the blocks, and the destination lists `ram`, with `key`.
fn list(pair: &Pair, ram: &Region, key: u32) {
    let (buffer, question) = (listen(&pair.client), listen(&pair.server));
    // A plain device has passed that receive on already, and QEMU's policy does with this Send.
    say(&pair.server, &message(0, &[]));
    say(&pair.client, &message(4, &[]));
    heard(&pair.client, &buffer);
    assert_eq!(heard(&pair.server, &question), message(4, &[]));
    let buffer = listen(&pair.client);
    say(&pair.client, &message(0, &[]));
    let block = [ram.remote(0).addr.0, POSITION, ram.memory().len() as u64, u64::from(key) << 32];
    let (_for_that, _) = (listen(&pair.server), say(&pair.server, &message(5, &block)));
    heard(&pair.client, &buffer);
    pair.server.received();
}

/// An aware pair that has agreed on one block with `bytes`.
fn migration(bytes: &[u8]) -> (Pair, Relay, Region) {
    let (pair, relay) = connect(&aware(), &aware());
    let ram = pair.server.region(bytes);
    list(&pair, &ram, ram.remote(0).key.0);
    (pair, relay, ram)
}

/// Sends a message that needs no reply, and takes the READY that the device makes up for it.
fn stream(source: &End, bytes: &[u8]) {
    let ready = listen(source);
    say(source, bytes);
    assert_eq!(heard(source, &ready), message(READY, &[]));
}

#[test]
fn only_qemus_handshake_at_an_aware_destination_is_told_to_register_whole_blocks() {
    let (other_depth, other_version) = (
        ConnectParams { initiator_depth: 1, ..HANDSHAKE },
        ConnectParams { private_data: &[0, 0, 0, 2, 0, 0, 0, 0], ..HANDSHAKE },
    );
    let cases = [
        (aware(), HANDSHAKE, 1),
        (config(), HANDSHAKE, 0),
        (aware(), other_depth, 0),
        (aware(), other_version, 0),
    ];
    for (server, params, flags) in cases {
        let (listener, client) = (Device::soft(server).listen(loopback()).unwrap(), end(&aware()));
        let endpoint = client.domain.device().bind(loopback()).unwrap();
        let _dialled = endpoint
            .connect_with(&client.queue_pair, listener.local_addr(), &params, |_| {})
            .unwrap();
        assert_eq!(listener.next(PATIENCE).unwrap().greeting.private_data[7], flags);
    }
}

#[test]
fn another_connection_of_an_aware_device_gets_a_plain_one() {
    let Pair { client, server, .. } = &super::pair(&aware(), &aware());
    let buffer = listen(server);
    say(client, &message(ERROR, &[]));
    assert_eq!(heard(server, &buffer), message(ERROR, &[]));
}

#[test]
fn qemu_does_not_wait_out_the_stall_timeout_for_a_peer_that_never_answers() {
    let frozen = std::net::TcpListener::bind(loopback()).unwrap();
    let client = end(&aware());
    let endpoint = client.domain.device().bind(loopback()).unwrap();
    let dialled = endpoint
        .connect_with(&client.queue_pair, frozen.local_addr().unwrap(), &HANDSHAKE, |_| {})
        .unwrap();
    let Err(Error::Connection(ConnectionError::Unanswered(after))) = dialled.wait_established()
    else {
        panic!("it connected, or failed in another way");
    };
    assert!(after < Duration::from_millis(500));
}

#[test]
fn questions_are_answered_without_the_destination_and_zeros_keep_their_turn() {
    let mut expected = noise(1, 3 * MIB);
    let (pair, _relay, ram) = migration(&expected);
    let source = &pair.client;

    let (result, ready) = (listen(source), listen(source));
    say(source, &register(MIB));
    let key = u64::from(ram.remote(0).key.0) << 32;
    assert_eq!(heard(source, &result), message(8, &[key, ram.remote(0).addr.0]));
    assert_eq!(heard(source, &ready), message(READY, &[]));

    let page = source.region(&[7; 4096]);
    source.queue_pair.write(0, page.whole(), ram.remote(MIB)).unwrap();
    stream(source, &compress(MIB, MIB + 100));
    source.queue_pair.write(0, page.whole(), ram.remote(2 * MIB)).unwrap();
    stream(source, &message(FINISHED, &[]));

    assert_eq!(heard(&pair.server, &ask(&pair.server)), message(FINISHED, &[]));
    expected[MIB..2 * MIB].fill(0);
    expected[2 * MIB..][..4096].fill(7);
    assert_holds(&ram, 0, &expected);
}

#[test]
fn a_question_in_doubt_goes_to_the_destination() {
    let cases = [
        (aware(), true, compress(4096, MIB)),
        (aware(), true, register(MIB)),
        (aware(), false, register(0)),
        (config(), true, register(0)),
    ];
    for (source, has_key, question) in cases {
        let (pair, _relay) = connect(&source, &aware());
        let ram = pair.server.region(&[1; MIB]);
        list(&pair, &ram, if has_key { ram.remote(0).key.0 } else { 0 });
        let _reply = listen(&pair.client);
        say(&pair.client, &question);
        assert_silent(&pair.client.receives);
        assert_eq!(heard(&pair.server, &ask(&pair.server)), question);
        assert_holds(&ram, 0, &[1; MIB]);
    }
}

#[test]
fn the_last_round_ends_only_when_its_writes_have_been_copied_out() {
    // More than the sockets take, and less than QEMU may run ahead by.
    let bytes = noise(2, 3 * MIB);
    let (pair, relay, ram) = migration(&vec![0; bytes.len()]);
    let (source, guest) = (&pair.client, pair.client.region(&bytes));
    relay.set_all(Mode::Hold);
    source.queue_pair.write(1, guest.whole(), ram.remote(0)).unwrap();
    assert_eq!(source.sent().id, 1);

    let end_of_round = source.region(&message(FINISHED, &[]));
    source.queue_pair.send(2, end_of_round.whole()).unwrap();
    assert_silent(&source.sends);
    relay.set_all(Mode::Pass);
    assert_eq!(source.sent().id, 2);
    guest.memory().write_at(0, &vec![0; bytes.len()]).unwrap();
    heard(&pair.server, &ask(&pair.server));
    assert_holds(&ram, 0, &bytes);
}

#[test]
fn qemu_gets_only_a_few_writes_ahead_of_a_stuck_link_and_can_still_give_up() {
    // Each is more than the sockets take, so none is ever copied out.
    let bytes = noise(3, 64 * MIB);
    let (pair, relay, ram) = migration(&vec![0; bytes.len()]);
    let (source, guest) = (&pair.client, pair.client.region(&bytes));
    relay.set_all(Mode::Hold);
    let posted = (0..128).take_while(|_| {
        while source.sends.poll().unwrap().is_some() {}
        source.queue_pair.write(0, guest.whole(), ram.remote(0)).is_ok()
    });
    assert_eq!(posted.count(), 4);
    say(source, &message(ERROR, &[]));
    relay.set_all(Mode::Reset);
}

#[test]
fn stream_bytes_run_ahead_and_are_not_overwritten_before_qemu_asks_for_more() {
    let (Pair { client: writer, server: reader, .. }, _relay, _ram) = &migration(&[0; 4096]);
    let messages = [1, 2, 3].map(|word| message(STREAM, &[word]));
    messages.iter().for_each(|message| stream(writer, message));
    let buffer = listen(reader);
    for message in messages {
        assert_silent(&reader.receives);
        say(reader, &self::message(READY, &[]));
        reader.received();
        reader.queue_pair.receive(0, buffer.whole()).unwrap();
        assert_silent(&reader.receives);
        assert_holds(&buffer, 0, &message);
    }
}

#[test]
fn stream_bytes_go_in_lock_step_to_a_device_that_would_overwrite_them() {
    let (pair, _relay) = connect(&aware(), &config());
    let (ready, buffer) = (listen(&pair.client), listen(&pair.server));
    say(&pair.client, &message(STREAM, &[1]));
    assert_eq!(heard(&pair.server, &buffer), message(STREAM, &[1]));
    assert_silent(&pair.client.receives);
    say(&pair.server, &message(READY, &[]));
    assert_eq!(heard(&pair.client, &ready), message(READY, &[]));
}
