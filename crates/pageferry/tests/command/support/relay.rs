//! Stand-ins for a network that fails, between our own processes on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use pageferry::lab::Qemu;
use serde_json::{Value, json};

/// Passes TCP connections on to `target` until it is told to break them.
pub(crate) struct Relay {
    pub address: String,
    pub target: String,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    connections: Mutex<Vec<[TcpStream; 2]>>,
    silent: AtomicBool,
    garble: AtomicBool,
    closed: AtomicBool,
}

impl Relay {
    pub(crate) fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, target: super::free_address(), state: Arc::default() };
        let (state, target) = (relay.state.clone(), relay.target.clone());
        thread::spawn(move || {
            for near in
                listener.incoming().flatten().take_while(|_| !state.closed.load(Ordering::SeqCst))
            {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, state) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), state.clone());
                    thread::spawn(move || state.pump(from, to));
                }
                state.connections.lock().unwrap().push([near, far]);
            }
        });
        relay
    }

    /// The options that send a migration through this relay.
    pub(crate) fn options(&self) -> [&str; 4] {
        ["--address", &self.address, "--listen", &self.target]
    }

    /// Ends one connection, and leaves the others.
    pub(crate) fn cut_one(&self, choice: usize) {
        let connections = self.state.connections.lock().unwrap();
        for stream in
            choice.checked_rem(connections.len()).iter().flat_map(|&index| &connections[index])
        {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Drops everything from now on, and tells neither end.
    pub(crate) fn go_silent(&self) {
        self.state.silent.store(true, Ordering::SeqCst);
    }

    /// Replaces everything with noise from now on.
    pub(crate) fn garble(&self) {
        self.state.garble.store(true, Ordering::SeqCst);
    }
}

impl State {
    fn pump(&self, mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
        to.set_nodelay(true)?;
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if self.garble.load(Ordering::SeqCst) {
                fastrand::Rng::with_seed(length as u64).fill(&mut buffer[..length]);
            }
            if !self.silent.load(Ordering::SeqCst) && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if self.silent.load(Ordering::SeqCst) { Ok(()) } else { to.shutdown(Shutdown::Write) }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.state.closed.store(true, Ordering::SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(&self.address);
        for stream in self.state.connections.lock().unwrap().iter().flatten() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

/// A tunnel to a QEMU's monitor, as to one on another host.
pub(crate) struct MonitorRelay;

impl MonitorRelay {
    /// Returns the tunnel's socket. `hook` sees each command's name first, and may refuse it in QEMU's place.
    pub(crate) fn start(
        qemu: &Qemu,
        mut hook: impl FnMut(&str) -> Option<&'static str> + Send + 'static,
    ) -> PathBuf {
        let (path, target) = (qemu.folder().join("tunnel"), qemu.spare_monitor());
        let listener = UnixListener::bind(&path).unwrap();
        thread::spawn(move || -> io::Result<()> {
            let (near, far) = (listener.accept()?.0, UnixStream::connect(target)?);
            let (replies, back) = (BufReader::new(far.try_clone()?), near.try_clone()?);
            thread::spawn(move || {
                let _ = replies
                    .lines()
                    .try_for_each(|line| (&back).write_all((line? + "\n").as_bytes()));
                back.shutdown(Shutdown::Both)
            });
            for line in BufReader::new(&near).lines().map_while(Result::ok) {
                let request: Value = serde_json::from_str(&line)?;
                match hook(request["execute"].as_str().unwrap()) {
                    Some(reason) => {
                        let refusal = json!({"id": request["id"], "error": {"desc": reason}});
                        let _ = (&near).write_all(format!("{refusal}\n").as_bytes());
                    }
                    None => (&far).write_all((line + "\n").as_bytes())?,
                }
            }
            far.shutdown(Shutdown::Both)
        });
        path
    }
}
