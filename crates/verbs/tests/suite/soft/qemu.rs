//! What the device does for QEMU, with both QEMUs played by the test.

use std::time::Duration;

use pageferry_verbs::{Device, Error, Region, SoftConfig};

use super::relay::Mode;
use super::{config, end, loopback, pair, relayed};
use crate::fixture::{End, PATIENCE, Pair, assert_holds, bytes_at, noise};

const MIB: usize = 1 << 20;
/// Where the destination says that its one block starts.
const POSITION: u64 = 0x5000;
const READY: u32 = 2;
const STREAM: u32 = 3;

fn aware() -> SoftConfig {
    SoftConfig { qemu_aware: true, ..config() }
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

/// The destination lists `ram`, with `key`.
fn list(pair: &Pair, ram: &Region, key: u32) {
    let buffer = listen(&pair.client);
    say(&pair.client, &message(4, &[]));
    pair.server.received();
    let block = [ram.remote(0).addr.0, POSITION, ram.memory().len() as u64, u64::from(key) << 32];
    say(&pair.server, &message(5, &block));
    heard(&pair.client, &buffer);
}

fn with_ram(pair: &Pair, bytes: &[u8]) -> Region {
    let (ram, _buffer) = (pair.server.region(bytes), listen(&pair.server));
    list(pair, &ram, ram.remote(0).key.0);
    ram
}

#[test]
fn only_an_aware_destination_is_told_to_register_whole_blocks() {
    let dynamic = [0, 0, 0, 1, 0, 0, 0, 0];
    for (server, flags) in [(aware(), 1), (config(), 0)] {
        let (listener, client) = (Device::soft(server).listen(loopback()).unwrap(), end(&aware()));
        let device = client.domain.device();
        let _dialled = device.connect(&client.queue_pair, listener.local_addr(), &dynamic).unwrap();
        assert_eq!(listener.next(PATIENCE).unwrap().greeting.private_data[7], flags);
    }
}

#[test]
fn questions_are_answered_without_the_destination_and_zeros_keep_their_turn() {
    let pair = pair(&aware(), &aware());
    let (source, mut expected) = (&pair.client, noise(1, 3 * MIB));
    let ram = with_ram(&pair, &expected);

    let (result, ready) = (listen(source), listen(source));
    say(source, &register(MIB));
    let key = u64::from(ram.remote(0).key.0) << 32;
    assert_eq!(heard(source, &result), message(8, &[key, ram.remote(0).addr.0]));
    assert_eq!(heard(source, &ready), message(READY, &[]));

    let page = source.region(&[7; 4096]);
    source.queue_pair.write(0, page.whole(), ram.remote(MIB)).unwrap();
    let ready = listen(source);
    say(source, &compress(MIB, MIB + 100));
    assert_eq!(heard(source, &ready), message(READY, &[]));
    source.queue_pair.write(0, page.whole(), ram.remote(2 * MIB)).unwrap();

    pair.settle();
    expected[MIB..2 * MIB].fill(0);
    expected[2 * MIB..][..4096].fill(7);
    assert_holds(&ram, 0, &expected);
}

#[test]
fn a_question_in_doubt_goes_to_the_destination() {
    let cases = [
        (aware(), true, compress(4096, MIB), 1),
        (aware(), true, register(MIB), 2),
        (aware(), true, register(0), 1),
        (aware(), false, register(0), 2),
        (config(), true, register(0), 2),
    ];
    for (source, has_key, question, receives) in cases {
        let pair = pair(&source, &aware());
        let (ram, _buffer) = (pair.server.region(&[1; MIB]), listen(&pair.server));
        list(&pair, &ram, if has_key { ram.remote(0).key.0 } else { 0 });
        let _buffers: Vec<_> = (0..receives).map(|_| listen(&pair.client)).collect();
        let buffer = listen(&pair.server);
        say(&pair.client, &question);
        assert_eq!(heard(&pair.server, &buffer), question);
        assert_holds(&ram, 0, &[1; MIB]);
    }
}

#[test]
fn a_round_ends_only_when_its_writes_have_been_copied_out() {
    let (pair, relay) = relayed(&aware());
    let (source, bytes) = (&pair.client, noise(2, 64 * MIB));
    let (ram, guest) = (with_ram(&pair, &vec![0; bytes.len()]), source.region(&bytes));
    relay.set_all(Mode::Hold);
    source.queue_pair.write(1, guest.whole(), ram.remote(0)).unwrap();
    assert_eq!(source.sent().id, 1);

    let (_buffer, end_of_round) = (listen(&pair.server), source.region(&message(9, &[])));
    source.queue_pair.send(2, end_of_round.whole()).unwrap();
    assert!(matches!(source.sends.wait(Duration::from_millis(100)), Err(Error::TimedOut(_))));
    relay.set_all(Mode::Pass);
    assert_eq!(source.sent().id, 2);
    guest.memory().write_at(0, &vec![0; bytes.len()]).unwrap();
    pair.server.received();
    assert_holds(&ram, 0, &bytes);
}

#[test]
fn qemu_gets_only_a_few_writes_ahead_of_a_slow_link() {
    let (pair, relay) = relayed(&aware());
    // Each is more than the sockets take, so none is ever copied out.
    let (source, bytes) = (&pair.client, noise(3, 64 * MIB));
    let (ram, guest) = (with_ram(&pair, &vec![0; bytes.len()]), source.region(&bytes));
    relay.set_all(Mode::Hold);
    let posted = (0..128).take_while(|_| {
        while source.sends.poll().unwrap().is_some() {}
        source.queue_pair.write(0, guest.whole(), ram.remote(0)).is_ok()
    });
    assert_eq!(posted.count(), 5);
    relay.set_all(Mode::Reset);
}

#[test]
fn stream_bytes_are_not_overwritten_before_qemu_asks_for_more() {
    for extensions in [true, false] {
        let config = SoftConfig { extensions, ..aware() };
        let Pair { client: reader, server: writer, .. } = &pair(&config, &config);
        let (first, second) = (message(STREAM, &[1]), message(STREAM, &[2]));
        let (buffer, _for_ready) = (listen(reader), listen(writer));
        say(writer, &first);
        reader.received();
        reader.queue_pair.receive(0, buffer.whole()).unwrap();
        say(writer, &second);
        assert!(matches!(
            reader.receives.wait(Duration::from_millis(100)),
            Err(Error::TimedOut(_))
        ));
        assert_holds(&buffer, 0, &first);
        say(reader, &message(READY, &[]));
        assert_eq!(heard(reader, &buffer), second);
    }
}

#[test]
fn asking_for_stream_bytes_that_have_come_already_does_not_let_the_next_ones_in() {
    let Pair { client: reader, server: writer, .. } = &pair(&aware(), &aware());
    let (first, second) = (message(STREAM, &[1]), message(STREAM, &[2]));
    let (buffer, _for_ready) = (listen(reader), [listen(writer), listen(writer)]);
    say(writer, &first);
    // A Read is answered behind the Send, so that has been delivered by then.
    let sink = writer.blank(1);
    writer.queue_pair.read(0, sink.whole(), buffer.remote(0)).unwrap();
    writer.sent();

    say(reader, &message(READY, &[]));
    reader.received();
    reader.queue_pair.receive(0, buffer.whole()).unwrap();
    say(writer, &second);
    assert!(matches!(reader.receives.wait(Duration::from_millis(100)), Err(Error::TimedOut(_))));
    assert_holds(&buffer, 0, &first);
    say(reader, &message(READY, &[]));
    assert_eq!(heard(reader, &buffer), second);
}
