//! A network between two of our processes on loopback: as slow, as far and as faulty as asked for.
//!
//! It relays TCP in user space, so it needs no privileges. Unlike a real link it loses nothing, and has no slow start.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PACKET_LEN: usize = 16 << 10;
/// Packets on their way in one direction of one connection: 500 Mbit/s for 250 ms.
const PACKETS_IN_FLIGHT: usize = 1024;
/// A sleep takes longer than asked for, so the link may catch up by this much.
const BURST: Duration = Duration::from_millis(2);

/// How slow and how far a link is. The default is neither.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    /// What all connections together may send in each direction.
    pub bytes_per_second: Option<u64>,
    /// The time there and back.
    pub round_trip: Duration,
}

/// Passes TCP connections on to a target, until it is dropped.
#[derive(Debug)]
pub struct Link {
    address: SocketAddr,
    state: Arc<State>,
}

#[derive(Debug, Default)]
struct State {
    shape: Shape,
    /// For each direction, when it will have sent all that it has been given.
    busy_until: Mutex<[Option<Instant>; 2]>,
    connections: Mutex<Vec<[Arc<TcpStream>; 2]>>,
    silent: AtomicBool,
    garbled: AtomicBool,
    closed: AtomicBool,
}

impl Link {
    /// Listens on a free port of loopback.
    pub fn to(target: SocketAddr, shape: Shape) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        if shape.bytes_per_second.is_some() {
            // What waits for a slow link must wait at the sender, as it does on a real one.
            let socket = socket2::SockRef::from(&listener);
            socket.set_recv_buffer_size(4 * PACKET_LEN)?;
            // Loopback's segments of 64 KiB may not fit that window, and TCP then waits for 200 ms.
            socket.set_tcp_mss(24 << 10)?;
        }
        let state = Arc::new(State { shape, ..State::default() });
        let link = Self { address: listener.local_addr()?, state: state.clone() };
        thread::spawn(move || {
            let is_open = |_: &TcpStream| !state.closed.load(Ordering::SeqCst);
            for near in listener.incoming().flatten().take_while(is_open) {
                let Ok(far) = TcpStream::connect(target) else { continue };
                let ends = [near, far].map(Arc::new);
                for direction in 0..2 {
                    let (from, to) = (ends[direction].clone(), ends[1 - direction].clone());
                    let state = state.clone();
                    thread::spawn(move || state.carry(direction, &from, &to));
                }
                state.connections.lock().push(ends);
            }
        });
        Ok(link)
    }

    /// Where to connect in place of the target.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Ends one of the latest `among` connections, and leaves the others.
    pub fn cut_one(&self, choice: usize, among: usize) {
        if let Some(ends) = self.state.connections.lock().iter().rev().cycle().nth(choice % among) {
            shut(ends);
        }
    }

    /// Drops everything from now on, and tells neither end.
    pub fn go_silent(&self) {
        self.state.silent.store(true, Ordering::SeqCst);
    }

    /// Replaces everything with noise from now on.
    pub fn garble(&self) {
        self.state.garbled.store(true, Ordering::SeqCst);
    }
}

impl State {
    fn carry(&self, direction: usize, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        to.set_nodelay(true)?;
        // TCP's own handshake.
        thread::sleep(self.shape.round_trip);
        let room = if self.shape.round_trip.is_zero() { 1 } else { PACKETS_IN_FLIGHT };
        let (depart, in_flight) = mpsc::sync_channel::<(Instant, Vec<u8>)>(room);
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut buffer = [0; PACKET_LEN];
                while let Ok(len @ 1..) = from.read(&mut buffer) {
                    let arrival = self.take_turn(direction, len) + self.shape.round_trip / 2;
                    if depart.send((arrival, buffer[..len].to_vec())).is_err() {
                        break;
                    }
                }
            });
            for (arrival, mut packet) in in_flight {
                thread::sleep(arrival.saturating_duration_since(Instant::now()));
                if self.garbled.load(Ordering::SeqCst) {
                    fastrand::Rng::with_seed(packet.len() as u64).fill(&mut packet);
                }
                if !self.silent.load(Ordering::SeqCst) && to.write_all(&packet).is_err() {
                    break;
                }
            }
        });
        if self.silent.load(Ordering::SeqCst) { Ok(()) } else { to.shutdown(Shutdown::Write) }
    }

    /// Waits until the link has had the time to send `len` more bytes, and returns that moment.
    fn take_turn(&self, direction: usize, len: usize) -> Instant {
        let now = Instant::now();
        let Some(rate) = self.shape.bytes_per_second else { return now };
        let mut busy_until = self.busy_until.lock();
        let start = busy_until[direction].map_or(now, |until| until.max(now - BURST));
        let sent = start + Duration::from_secs_f64(len as f64 / rate as f64);
        busy_until[direction] = Some(sent);
        drop(busy_until);
        thread::sleep(sent.saturating_duration_since(now));
        sent.max(now)
    }
}

fn shut(ends: &[Arc<TcpStream>; 2]) {
    for end in ends {
        let _ = end.shutdown(Shutdown::Both);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.closed.store(true, Ordering::SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
        self.state.connections.lock().iter().for_each(shut);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_segments_fit_the_window_of_a_slow_link() {
        let target = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let shape = Shape { bytes_per_second: Some(1 << 30), ..Shape::default() };
        let link = Link::to(target.local_addr().unwrap(), shape).unwrap();
        let stream = TcpStream::connect(link.address()).unwrap();
        assert!(socket2::SockRef::from(&stream).tcp_mss().unwrap() <= 24 << 10);
    }
}
