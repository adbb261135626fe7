//! A network in the middle, which can record, slow down, damage, hold or reset each stream.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Mode {
    #[default]
    Pass,
    /// Bytes a second.
    Slow(u32),
    Hold,
    Reset,
    /// Flips one bit of the next large read.
    Damage,
}

#[derive(Default)]
struct State {
    /// By order of connecting, so the first stream is 0.
    modes: [Mode; 20],
    seen: Vec<u8>,
}

pub(super) struct Relay {
    pub(super) addr: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub(super) fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind(super::loopback()).unwrap();
        let relay = Self { addr: listener.local_addr().unwrap(), state: Arc::default() };
        let state = Arc::downgrade(&relay.state);
        thread::spawn(move || {
            for (index, near) in listener.incoming().enumerate() {
                let (Some(_), Ok(near), Ok(far)) =
                    (state.upgrade(), near, TcpStream::connect(server))
                else {
                    return;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    to.set_nodelay(true).unwrap();
                    socket2::SockRef::from(from).set_recv_buffer_size(128 << 10).unwrap();
                    from.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
                    let (from, to, state) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), state.clone());
                    thread::spawn(move || forward(from, to, &state, index));
                }
            }
        });
        relay
    }

    pub(super) fn set(&self, stream: usize, mode: Mode) {
        self.state.lock().unwrap().modes[stream] = mode;
    }

    pub(super) fn set_all(&self, mode: Mode) {
        self.state.lock().unwrap().modes.fill(mode);
    }

    pub(super) fn has_seen(&self, bytes: &[u8]) -> bool {
        self.state.lock().unwrap().seen.windows(bytes.len()).any(|window| window == bytes)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.state = Arc::default();
        let _wakes_the_listener = TcpStream::connect(self.addr);
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, state: &Weak<Mutex<State>>, index: usize) {
    let (mut buffer, mut len) = (vec![0; 16 << 10], None);
    while let Some(state) = state.upgrade() {
        let mode = state.lock().unwrap().modes[index];
        match (mode, len) {
            (Mode::Reset, _) => {
                return socket2::SockRef::from(&from).set_linger(Some(Duration::ZERO)).unwrap();
            }
            (Mode::Hold, _) => thread::sleep(Duration::from_millis(1)),
            (_, None) => match from.read(&mut buffer) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                read => len = Some(read.unwrap_or(0)),
            },
            (_, Some(0)) => return drop(to.shutdown(Shutdown::Write)),
            (_, Some(count)) => {
                if mode == Mode::Damage && count > 1000 {
                    buffer[count / 2] ^= 1;
                    state.lock().unwrap().modes[index] = Mode::Pass;
                }
                if let Mode::Slow(rate) = mode {
                    thread::sleep(Duration::from_secs(count as u64) / rate);
                }
                state.lock().unwrap().seen.extend(&buffer[..count]);
                len = to.write_all(&buffer[..count]).err().map(|_| 0);
            }
        }
    }
}
