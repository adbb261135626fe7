//! A peer that has connected properly, and then sends anything at all.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use pageferry_iwarp::lane::{Batch, Join, Run};
use pageferry_iwarp::setup::{Offer, Reply, Request, Terms, Verdict};
use pageferry_iwarp::{Control, Destination, Message, Outbound, Parsed, Place, Segment};
use pageferry_verbs::memory::Memory;
use pageferry_verbs::{Access, Connection, ConnectionError, Error, Region, Status};

use super::{config, end, failure, loopback};
use crate::fixture::{End, PATIENCE, assert_holds, bytes_at, noise};

const LEN: usize = 64 << 10;

struct Victim {
    server: End,
    accepted: Connection,
    /// Three times `LEN`, of which the peer is given the middle.
    whole: Region,
    middle: Region,
    outbound: Outbound,
    streams: [TcpStream; 2],
}

impl Victim {
    fn new() -> Self {
        let server = end(&config());
        let whole = server.domain.allocate(3 * LEN, Access::LOCAL_WRITE).unwrap();
        whole.memory().write_at(0, &noise(0, 3 * LEN)).unwrap();
        let middle = server
            .domain
            .register(Memory::slice(whole.memory(), LEN, LEN).unwrap(), Access::all_remote())
            .unwrap();
        server.queue_pair.receive(0, middle.slice(0..100)).unwrap();
        server.queue_pair.post_receive(1, &[]).unwrap();

        let listener = server.domain.device().listen(loopback()).unwrap();
        let mut first = TcpStream::connect(listener.local_addr()).unwrap();
        first
            .write_all(&Request { terms: Terms::default(), offer: Offer::Later }.encode())
            .unwrap();
        let accepted = listener.next(PATIENCE).unwrap().accept(&server.queue_pair, b"").unwrap();
        let mut reply = [0; 38];
        first.read_exact(&mut reply).unwrap();
        let Ok(Parsed::Done(Reply { verdict: Verdict::Extended(invitation), .. }, _)) =
            Reply::parse(&reply)
        else {
            panic!("not invited");
        };
        let (mut outbound, mut hello) = (Outbound::new(false), Vec::new());
        outbound.message(
            &mut hello,
            &Message::Control(Control::Hello { version: 1, lanes: 1, stall_ms: 10_000 }),
        );
        first.write_all(&hello).unwrap();
        let mut lane = TcpStream::connect(listener.local_addr()).unwrap();
        lane.write_all(&Join::encode(invitation.secret, 0)).unwrap();
        accepted.wait_established().unwrap();
        Self { server, accepted, whole, middle, outbound, streams: [first, lane] }
    }

    fn place(&self, offset: usize) -> Place {
        Place { key: self.middle.remote_key().0, addr: self.middle.addr().0 }.offset(offset)
    }

    fn run(&self, ticket: u64, offset: usize, len: usize) -> Run {
        Run { ticket, after: 0, to: self.place(offset), len, held: 64, zero: false, last: true }
    }

    fn segment(&mut self, out: &mut Vec<u8>, destination: Destination) {
        let frame = self.outbound.segment(out, Segment { destination, len: 20, last: true });
        out.extend([7; 20]);
        frame.close(out);
    }

    /// What an honest peer might send on the two streams: one of everything.
    fn conversation(&mut self) -> [Vec<u8>; 2] {
        let (mut first, mut lane) = (Vec::new(), Vec::new());
        let runs = vec![self.run(0, LEN - 100, 100), Run { zero: true, ..self.run(1, 0, 8192) }];
        Batch { runs, compressed_len: None }.encode(&mut lane);
        lane.extend([7; 100]);
        let packed = zstd::bulk::compress(&[9; 4096], 1).unwrap();
        Batch { runs: vec![self.run(2, 8192, 4096)], compressed_len: Some(packed.len()) }
            .encode(&mut lane);
        lane.extend(packed);

        self.outbound.take_turn(&mut first, 3);
        self.segment(&mut first, Destination::Write(self.place(LEN - 20)));
        let read = Message::Read {
            sink: Place { key: 1, addr: 0 },
            len: 30,
            source: self.place(LEN - 30),
        };
        self.outbound.message(&mut first, &read);
        self.segment(
            &mut first,
            Destination::Receive { offset: 0, solicited: false, immediate: Some(1) },
        );
        [first, lane]
    }

    fn send(&mut self, bytes: &[Vec<u8>; 2]) {
        for (stream, bytes) in self.streams.iter_mut().zip(bytes) {
            // The victim may have hung up already.
            let _ = stream.write_all(bytes);
        }
    }
}

#[test]
fn the_conversation_is_understood_as_it_stands() {
    let mut victim = Victim::new();
    let bytes = victim.conversation();
    victim.send(&bytes);
    assert_eq!(victim.server.received().immediate, Some(1));
    assert_holds(&victim.middle, 20, &[vec![0; 8192 - 20], vec![9; 4096]].concat());
    assert_holds(&victim.middle, LEN - 100, &[7; 100]);
}

#[test]
fn no_mutation_of_it_hangs_or_writes_outside_the_region() {
    let outside = noise(0, 3 * LEN);
    for seed in 0..400 {
        let (mut victim, mut random) = (Victim::new(), fastrand::Rng::with_seed(seed));
        let mut bytes = victim.conversation();
        for _ in 0..random.u8(1..4) {
            let stream = &mut bytes[random.usize(..2)];
            let at = random.usize(..stream.len());
            match random.u8(..8) {
                0 => stream.truncate(at + 1),
                1..4 => stream[at] = random.u8(..),
                _ => stream[at] ^= 1 << random.u8(..8),
            }
        }
        victim.send(&bytes);
        victim.streams.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Write));
        while victim.server.receives.wait(PATIENCE).unwrap().id != 1 {}
        let ended = victim.accepted.wait_ended(PATIENCE);
        assert!(
            !matches!(
                ended,
                Err(Error::TimedOut(_) | Error::Connection(ConnectionError::Local(_)))
            ),
            "seed {seed}: {ended:?}"
        );
        for range in [0..LEN, 2 * LEN..3 * LEN] {
            assert!(bytes_at(&victim.whole, range.clone()) == outside[range], "seed {seed}");
        }
    }
}

#[test]
fn a_batch_that_unpacks_to_more_than_it_said_is_refused() {
    let (mut victim, mut lane) = (Victim::new(), Vec::new());
    let bomb = zstd::bulk::compress(&vec![1; 16 << 20], 1).unwrap();
    Batch { runs: vec![victim.run(0, 0, LEN)], compressed_len: Some(bomb.len()) }.encode(&mut lane);
    victim.send(&[Vec::new(), [lane, bomb].concat()]);
    assert!(
        matches!(failure(&victim.accepted), ConnectionError::Protocol(why) if why.contains("decompress"))
    );
    assert_holds(&victim.whole, 0, &noise(0, 3 * LEN));
}

#[test]
fn reads_that_are_never_collected_cannot_pile_up() {
    let (mut victim, mut first) = (Victim::new(), Vec::new());
    let read =
        Message::Read { sink: Place { key: 1, addr: 0 }, len: 64 << 10, source: victim.place(0) };
    (0..2000).for_each(|_| victim.outbound.message(&mut first, &read));
    victim.send(&[first, Vec::new()]);
    assert!(
        matches!(failure(&victim.accepted), ConnectionError::Protocol(why) if why.contains("more Reads"))
    );
    assert_eq!(victim.server.receives.wait(PATIENCE).unwrap().status, Status::Flushed);
}
