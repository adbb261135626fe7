//! A link on loopback that can be slow, stuck, silent or cut.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

#[derive(Clone)]
pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    bytes_per_second: u32,
    free_at: Mutex<Instant>,
    silent: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
}

impl Relay {
    pub(crate) fn to(server: SocketAddr, bytes_per_second: u32) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (free_at, silent, sockets) = (Instant::now().into(), false.into(), Mutex::default());
        let shared = Arc::new(Shared { bytes_per_second, free_at, silent, sockets });
        let relay = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(server) else { return };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    to.set_nodelay(true).unwrap();
                    shared.sockets.lock().unwrap().push(from.try_clone().unwrap());
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let shared = shared.clone();
                    thread::spawn(move || shared.carry(from, to));
                }
            }
        });
        relay
    }

    /// Carries nothing for `time`, and then goes on.
    pub(crate) fn stick_for(&self, time: Duration) {
        *self.shared.free_at.lock().unwrap() = Instant::now() + time;
    }

    /// Loses everything from now on, and tells nobody.
    pub(crate) fn fall_silent(&self) {
        self.shared.silent.store(true, Ordering::SeqCst);
    }

    /// Closes every connection.
    pub(crate) fn cut(&self) {
        self.fall_silent();
        self.shared.sockets.lock().unwrap().iter().for_each(|s| drop(s.shutdown(Shutdown::Both)));
    }
}

impl Shared {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let cost = Duration::from_secs(len as u64) / self.bytes_per_second;
            let due = {
                let mut free_at = self.free_at.lock().unwrap();
                *free_at = Instant::now().max(*free_at) + cost;
                *free_at
            };
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if !self.silent.load(Ordering::SeqCst) && to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        if !self.silent.load(Ordering::SeqCst) {
            let _ = to.shutdown(Shutdown::Write);
        }
    }
}
