//! Streams between two relays on loopback, with real sockets, keys and the soft device.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pageferry_relay::wire::{Answer, Hello, Purpose, VERSION, Verdict};
use pageferry_relay::{
    DeviceChoice, Event, Intake, Ports, Refusal, Relay, Report, Settings, StreamError,
};
use pageferry_verbs::{
    ConnectionError, Device, Error, KeyFile, QueuePairConfig, Security, SoftConfig,
};

const PATIENCE: Duration = Duration::from_secs(30);
const RELAY_PORT: u16 = 7477;

/// A relay on a thread, which ends when this is dropped.
struct Running {
    stop: UnixStream,
    events: Receiver<Event>,
    thread: JoinHandle<()>,
}

impl Running {
    fn start(security: Security, ports: Ports, host: Option<IpAddr>, intakes: Vec<Intake>) -> Self {
        let (device, port, stall_timeout) = (DeviceChoice::Soft, RELAY_PORT, PATIENCE);
        let mut relay =
            Relay::new(Settings { security, device, port, ports, stall_timeout }).unwrap();
        if host.is_some() {
            relay.listen(host).unwrap();
        }
        let ((stop, stopped), (teller, events)) = (UnixStream::pair().unwrap(), channel());
        let tell = move |event| _ = matches!(event, Event::Alive) || teller.send(event).is_ok();
        let thread = thread::spawn(move || relay.run(&intakes, &stopped, tell).unwrap());
        Self { stop, events, thread }
    }

    fn report(&self) -> Report {
        match self.events.recv_timeout(PATIENCE).unwrap() {
            Event::Ended(report) => report,
            other => panic!("{other:?}"),
        }
    }

    fn drain(&mut self) {
        self.stop.write_all(&[0]).unwrap();
        assert!(matches!(self.events.recv_timeout(PATIENCE), Ok(Event::Draining(1..))));
    }
}

/// A program that listens, and the two relays on the way to it.
struct Route {
    program: TcpListener,
    entrance: SocketAddr,
    near: Running,
    far: Running,
}

impl Route {
    fn new() -> Self {
        Self::with([Security::LoopbackOnly, Security::LoopbackOnly], 0)
    }

    /// The far relay serves one port, which is `offset` from the program's.
    fn with([near, far]: [Security; 2], offset: u16) -> Self {
        // An address of its own, so that tests can run at once.
        let host = Ipv4Addr::new(127, 2, fastrand::u8(..), fastrand::u8(1..255));
        let program = TcpListener::bind((host, 0)).unwrap();
        let destination = program.local_addr().unwrap();
        let ports = Ports::new(destination.port() + offset, destination.port() + offset).unwrap();
        let intake = Intake::to(destination).unwrap();
        Self {
            program,
            entrance: intake.local_addr().unwrap(),
            near: Running::start(near, ports, None, vec![intake]),
            far: Running::start(far, ports, Some(host.into()), Vec::new()),
        }
    }

    fn open(&self) -> [TcpStream; 2] {
        let ends = [TcpStream::connect(self.entrance).unwrap(), self.program.accept().unwrap().0];
        ends.iter().for_each(|end| end.set_read_timeout(Some(PATIENCE)).unwrap());
        ends
    }
}

/// Why `near` resets a connection to `entrance`.
fn refusal(entrance: SocketAddr, near: &Running) -> StreamError {
    let ended = TcpStream::connect(entrance).and_then(|mut caller| caller.read(&mut [0]));
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::ConnectionReset);
    near.report().error.unwrap()
}

fn key(folder: &Path, name: &str) -> Security {
    Security::Key(KeyFile::generate(folder.join(name)).unwrap())
}

/// Runs of zeros and of noise.
fn content(seed: u64, len: usize) -> Vec<u8> {
    let (mut dice, mut bytes) = (fastrand::Rng::with_seed(seed), vec![0; len]);
    bytes.chunks_mut(70_001).step_by(2).for_each(|run| dice.fill(run));
    bytes
}

fn send_in_uneven_parts(mut to: &TcpStream, mut bytes: &[u8]) {
    let mut dice = fastrand::Rng::with_seed(2);
    while !bytes.is_empty() {
        let part = bytes.split_off(..bytes.len().min(1 << dice.u8(..21))).unwrap();
        to.write_all(part).unwrap();
    }
    to.shutdown(Shutdown::Write).unwrap();
}

fn read_all(mut from: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).unwrap();
    bytes
}

fn assert_talks([mut caller, mut called]: [&TcpStream; 2]) {
    // The called end first, as an NBD server does.
    let mut heard = [0; 4];
    called.write_all(b"ping").unwrap();
    caller.read_exact(&mut heard).unwrap();
    caller.write_all(&heard).unwrap();
    heard.fill(0);
    called.read_exact(&mut heard).unwrap();
    assert_eq!(&heard, b"ping");
}

#[test]
fn every_byte_arrives_in_both_directions_of_several_streams_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let key = key(folder.path(), "key");
    let route = Route::with([key.clone(), key], 0);
    let streams = [route.open(), route.open(), route.open()];
    let len = (20 << 20) + 13;
    thread::scope(|scope| {
        let ways = streams.iter().flat_map(|[one, other]| [(one, other), (other, one)]);
        for ((from, to), seed) in ways.zip(0..) {
            scope.spawn(move || send_in_uneven_parts(from, &content(seed, len)));
            scope.spawn(move || assert!(read_all(to) == content(seed, len)));
        }
    });
    for report in streams.iter().flat_map(|_| [route.near.report(), route.far.report()]) {
        assert!(report.error.is_none(), "{report:?}");
        assert_eq!([report.sent_bytes, report.received_bytes], [len as u64; 2]);
        assert!(report.wire_bytes < report.sent_bytes * 3 / 4, "zeros were sent: {report:?}");
    }
}

#[test]
fn connections_arrive_in_the_order_in_which_they_were_made() {
    let route = Route::new();
    let callers = Vec::from_iter((0..24).map(|_| TcpStream::connect(route.entrance).unwrap()));
    callers.iter().zip(0..).for_each(|(caller, number)| send_in_uneven_parts(caller, &[number]));
    for number in 0..24 {
        assert_eq!(read_all(&route.program.accept().unwrap().0), [number]);
    }
}

#[test]
fn one_direction_goes_on_after_the_other_has_ended() {
    let route = Route::new();
    let [caller, called] = route.open();
    (0..200).for_each(|_| assert_talks([&caller, &called]));
    send_in_uneven_parts(&caller, b"question");
    assert_eq!(read_all(&called), b"question");
    let answer = content(1, 9 << 20);
    thread::scope(|scope| {
        scope.spawn(|| send_in_uneven_parts(&called, &answer));
        assert!(read_all(&caller) == answer);
    });
}

#[test]
fn a_program_that_breaks_off_is_heard_to_its_last_word_and_then_as_a_reset() {
    for breaker in [0, 1] {
        let route = Route::new();
        let mut ends = route.open();
        // A reset that overtakes the end of `connect` makes that fail, with or without relays.
        assert_talks(ends.each_ref());
        ends.rotate_left(breaker);
        let [mut breaking, mut other] = ends;
        breaking.write_all(b"last words").unwrap();
        socket2::SockRef::from(&breaking).set_linger(Some(Duration::ZERO)).unwrap();
        drop(breaking);
        let mut heard = Vec::new();
        assert_eq!(other.read_to_end(&mut heard).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(heard, b"last words");
        let mut errors = [route.near.report().error, route.far.report().error];
        errors.rotate_left(breaker);
        assert!(
            matches!(errors, [Some(StreamError::BrokenHere(_)), Some(StreamError::BrokenThere)]),
            "{errors:?}"
        );
    }
}

#[test]
fn a_stream_that_nobody_reads_holds_little_and_holds_up_no_other() {
    let route = Route::new();
    let [mut stuck, unread] = route.open();
    socket2::SockRef::from(&unread).set_recv_buffer_size(64 << 10).unwrap();
    socket2::SockRef::from(&stuck).set_send_buffer_size(64 << 10).unwrap();
    stuck.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let mut taken = 0;
    while let Ok(len) = stuck.write(&[1; 64 << 10]) {
        taken += len;
        assert!(taken < 8 << 20);
    }
    assert_talks(route.open().each_ref());

    // Its writer learns at once when the reader dies.
    drop(unread);
    assert_eq!(stuck.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_stream_that_is_read_slowly_keeps_little_on_its_way() {
    let route = Route::new();
    socket2::SockRef::from(&route.program).set_recv_buffer_size(16 << 10).unwrap();
    let [mut caller, mut called] = route.open();
    socket2::SockRef::from(&caller).set_send_buffer_size(64 << 10).unwrap();
    caller.set_nonblocking(true).unwrap();
    let mut on_way = 0;
    for _ in 0..1000 {
        while let Ok(len) = caller.write(&[1; 64 << 10]) {
            on_way += len;
        }
        thread::sleep(Duration::from_millis(2));
        on_way -= called.read(&mut [0; 32 << 10]).unwrap();
    }
    assert!(on_way < 2 << 20, "{on_way} bytes would be downtime");
}

#[test]
fn each_refusal_is_a_reset_with_its_cause() {
    let route = Route::with([Security::LoopbackOnly, Security::LoopbackOnly], 1);
    assert!(matches!(
        refusal(route.entrance, &route.near),
        StreamError::Refused(Refusal::PortNotServed(_))
    ));
    route.program.set_nonblocking(true).unwrap();
    assert!(route.program.accept().is_err(), "the far relay connected");

    let Route { program, entrance, near, far } = Route::new();
    drop(program);
    assert!(matches!(refusal(entrance, &near), StreamError::Refused(Refusal::NobodyListens)));
    drop(far.stop);
    far.thread.join().unwrap();
    assert!(matches!(refusal(entrance, &near), StreamError::NoRelay { .. }));
}

#[test]
fn the_key_is_read_again_for_each_stream() {
    let folder = tempfile::tempdir().unwrap();
    let route = Route::with([key(folder.path(), "near"), key(folder.path(), "far")], 0);
    assert!(refusal(route.entrance, &route.near).to_string().contains("wrong key"));
    std::fs::copy(folder.path().join("near"), folder.path().join("far")).unwrap();
    assert_talks(route.open().each_ref());
}

#[test]
fn a_relay_that_is_stopping_lets_its_migration_open_more_streams_and_finish() {
    let mut route = Route::new();
    let first = route.open();
    assert_talks(first.each_ref());
    route.near.drain();
    route.far.drain();
    let second = route.open();
    assert_talks(first.each_ref());
    assert_talks(second.each_ref());
    drop((first, second));
    for relay in [route.near, route.far] {
        assert!(relay.report().error.is_none() && relay.report().error.is_none());
        relay.thread.join().unwrap();
    }
}

#[test]
fn a_caller_of_a_later_release_learns_the_version_and_the_ports() {
    let route = Route::new();
    let mut relay = route.program.local_addr().unwrap();
    let ports = Ports::new(relay.port(), relay.port()).unwrap();
    relay.set_port(RELAY_PORT);
    let device = Device::soft(SoftConfig::default());
    let config = QueuePairConfig::new(&device.completion_queue(16).unwrap());
    let queue_pair = device.domain().unwrap().queue_pair(config).unwrap();
    let mut hello =
        Hello { version: VERSION + 1, purpose: Purpose::Other(9), stall_ms: 1000 }.to_bytes();
    hello.extend(b"a later field");
    let outcome = device.connect(&queue_pair, relay, &hello).unwrap().wait_established();
    let Err(Error::Connection(ConnectionError::Rejected { private_data })) = outcome else {
        panic!("{outcome:?}")
    };
    let answer = Answer::parse(&private_data).unwrap();
    assert_eq!((answer.version, answer.ports), (VERSION, ports));
    assert_eq!(answer.verdict, Verdict::Refused(Refusal::Unsupported));
}

#[test]
fn qemu_hears_its_destination_only_once_it_may_pause_or_has_to_know() {
    const ACK_AND_PONG: &[u8] = b"\0\x07\0\0\0\x02\0\x04\0\0\0\x01";
    let word = u64::to_be_bytes;
    let start: &[&[u8]] = &[
        b"QEVM\0\0\0\x03\x01\0\0\0\x02\x03ram\0\0\0\0\0\0\0\x04",
        &[&word(0x2004)[..], b"\x01a", &word(0x2000), &word(0x10)].concat(),
        &[&b"\x7e\0\0\0\x02\x02\0\0\0\x02"[..], &word(0x02), b"\x01a\0"].concat(),
    ];
    let last_page = [&word(0x1022)[..], b"\0"].concat();
    let paused = [&word(0x10)[..], b"\x7e\0\0\0\x02\x03\0\0\0\x02"].concat();
    let (unknown, route) = (word(0x3ff).to_vec(), Route::new());
    // What the source sends next, or else the destination fails.
    for next in [Some(last_page), Some(paused), Some(unknown), None] {
        let [mut source, mut destination] = route.open();
        source.write_all(&start.concat()).unwrap();
        destination.read_exact(&mut start.concat()).unwrap();
        destination.write_all(ACK_AND_PONG).unwrap();
        let mut heard = [0; ACK_AND_PONG.len()];
        source.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert_eq!(source.read(&mut heard).unwrap_err().kind(), ErrorKind::WouldBlock);

        match &next {
            Some(bytes) => source.write_all(bytes).unwrap(),
            None => drop(destination),
        }
        // Shorter than the time after which a silent QEMU gets it anyway.
        source.set_read_timeout(Some(Duration::from_millis(2500))).unwrap();
        source.read_exact(&mut heard).unwrap();
        assert_eq!(heard, ACK_AND_PONG);
    }
}
