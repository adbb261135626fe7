//! The yardstick: the same messages over plain sockets, with a thread for each end of each.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use anyhow::ensure;
use pageferry_verbs::memory::{Allocation, Pages};
use socket2::{Domain, SockRef, Type};

use super::report::Figures;
use super::round::Round;
use super::ways::{TcpSettings, Wait};

/// As on the soft device. A short queue stays in the cache.
const MAX_UNSENT: u32 = 512 << 10;

fn connect(ip: IpAddr, settings: TcpSettings) -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((ip, 0))?;
    let address = listener.local_addr()?;
    let caller = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // The soft device's lanes avoid BBR's pacing too, for which they must not begin with it.
    if caller.tcp_congestion()?.starts_with(b"bbr") {
        caller.set_tcp_congestion(b"reno")?;
        SockRef::from(&listener).set_tcp_congestion(b"reno")?;
    }
    caller.connect(&address.into())?;
    let ends = [caller.into(), listener.accept()?.0];
    for socket in ends.iter().map(SockRef::from) {
        if settings.nodelay {
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
        }
        socket.set_nonblocking(settings.wait == Wait::Poll)?;
    }
    Ok(ends)
}

/// The name of the algorithm that the rounds get.
pub(super) fn congestion_control(ip: IpAddr) -> anyhow::Result<String> {
    let ends = connect(ip, TcpSettings { streams: 1, nodelay: false, wait: Wait::Sleep })
        .map_err(|error| anyhow::anyhow!("cannot connect this host to itself at {ip}: {error}"))?;
    let name = SockRef::from(&ends[0]).tcp_congestion()?;
    Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned())
}

/// A socket whose calls are repeated while they would block.
struct Socket(TcpStream);

fn insist(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            // Two ends on one core would otherwise take a time slice each for every trip.
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::yield_now(),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        insist(|| self.0.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        insist(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Memory like that of a region.
fn buffer(len: usize) -> anyhow::Result<Allocation> {
    let buffer = Allocation::new(len, Pages::default())?;
    buffer.prefault()?;
    Ok(buffer)
}

/// One call for each message at the sender, and as few as possible at the receiver.
pub(super) fn stream(settings: TcpSettings, round: &Round) -> anyhow::Result<Figures> {
    let (size, streams) = (round.size, usize::from(settings.streams));
    let share = round.content.len() / size / streams * size;
    let content = &round.content[..share * streams];
    let (mut outbox, mut inbox) = (buffer(content.len())?, buffer(content.len())?);
    let outbox = &mut outbox.as_mut_slice()[..content.len()];
    outbox.copy_from_slice(content);
    let shares = outbox.chunks(share).zip(inbox.as_mut_slice().chunks_mut(share));
    let sockets: io::Result<Vec<_>> = (0..streams).map(|_| connect(round.ip, settings)).collect();

    let began = Instant::now();
    let ends = thread::scope(|scope| {
        let start = |([near, far], (from, into)): ([TcpStream; 2], (_, _))| {
            let sent =
                scope.spawn(move || send_until(Socket(near), from, size, began + round.time));
            (sent, scope.spawn(move || receive_all(Socket(far), into)))
        };
        let ends: Vec<_> = sockets?.into_iter().zip(shares).map(start).collect();
        let join =
            |(sent, received): (thread::ScopedJoinHandle<_>, thread::ScopedJoinHandle<_>)| {
                let sent: io::Result<()> = sent.join().expect("a sender does not panic");
                sent.and(received.join().expect("a receiver does not panic"))
            };
        ends.into_iter().map(join).collect::<io::Result<Vec<usize>>>()
    })?;
    let figures = Figures::of_stream(ends.iter().sum::<usize>() / size, size, began.elapsed());
    for (index, received) in ends.into_iter().enumerate() {
        let filled = index * share..index * share + received.min(share);
        ensure!(inbox.as_mut_slice()[filled.clone()] == content[filled], "wrong bytes arrived");
    }
    Ok(figures)
}

fn send_until(mut socket: Socket, from: &[u8], size: usize, end: Instant) -> io::Result<()> {
    for message in from.chunks(size).cycle() {
        socket.write_all(message)?;
        if Instant::now() >= end {
            break;
        }
    }
    Ok(())
}

fn receive_all(mut socket: Socket, into: &mut [u8]) -> io::Result<usize> {
    let (mut received, len) = (0, into.len());
    loop {
        match socket.read(&mut into[received % len..])? {
            0 => return Ok(received),
            more => received += more,
        }
    }
}

pub(super) fn ping_pong(settings: TcpSettings, round: &Round) -> anyhow::Result<Figures> {
    let [mut near, mut far] = connect(round.ip, settings)?.map(Socket);
    let (mut echo, mut bounced) = (vec![0; round.size], vec![0; round.size]);
    let figures = thread::scope(|scope| {
        // It ends when the client hangs up, and the client sees any other failure.
        scope.spawn(move || {
            while far.read_exact(&mut bounced).is_ok() && far.write_all(&bounced).is_ok() {}
        });
        let echo = &mut echo;
        round.time_trips(move || {
            near.write_all(round.content)?;
            Ok(near.read_exact(echo)?)
        })
    })?;
    ensure!(echo == round.content, "wrong bytes arrived");
    Ok(figures)
}
