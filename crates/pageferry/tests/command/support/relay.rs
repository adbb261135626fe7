//! Stand-ins for a network and for a tunnel to a monitor, between our own processes on loopback.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use pageferry_lab::{Link, Qemu, Shape};
use serde_json::{Value, json};

/// A link, and a free port behind it.
pub(crate) struct Relay {
    pub link: Link,
    pub address: String,
    pub target: String,
}

impl Relay {
    pub(crate) fn new() -> Self {
        Self::shaped(Shape::default())
    }

    pub(crate) fn shaped(shape: Shape) -> Self {
        let target = super::free_address();
        let link = Link::to(target.parse().unwrap(), shape).unwrap();
        Self { address: link.address().to_string(), link, target }
    }

    /// The options that send a migration through this relay.
    pub(crate) fn options(&self) -> [&str; 4] {
        ["--address", &self.address, "--listen", &self.target]
    }
}

/// A tunnel to a QEMU's monitor, as to one on another host.
pub(crate) struct MonitorRelay;

impl MonitorRelay {
    /// Returns the tunnel's socket. `hook` sees each command's name first, and may refuse it in QEMU's place.
    pub(crate) fn start(
        qemu: &Qemu,
        hook: impl FnMut(&str) -> Option<&'static str> + Send + 'static,
    ) -> PathBuf {
        Self::rewriting(qemu, hook, Some)
    }

    /// The same, and `rewrite` may change or drop each line that QEMU sends.
    pub(crate) fn rewriting(
        qemu: &Qemu,
        mut hook: impl FnMut(&str) -> Option<&'static str> + Send + 'static,
        rewrite: fn(String) -> Option<String>,
    ) -> PathBuf {
        let name = format!("tunnel-{}", fastrand::u32(..));
        let (path, target) = (qemu.folder().join(name), qemu.spare_monitor());
        let listener = UnixListener::bind(&path).unwrap();
        thread::spawn(move || -> io::Result<()> {
            let (near, far) = (listener.accept()?.0, UnixStream::connect(target)?);
            let (replies, back) = (BufReader::new(far.try_clone()?), near.try_clone()?);
            thread::spawn(move || {
                let _ = replies
                    .lines()
                    .map_while(Result::ok)
                    .filter_map(rewrite)
                    .try_for_each(|line| (&back).write_all((line + "\n").as_bytes()));
                back.shutdown(Shutdown::Both)
            });
            for line in BufReader::new(&near).lines().map_while(Result::ok) {
                let request: Value = serde_json::from_str(&line)?;
                match hook(request["execute"].as_str().unwrap_or("out of band")) {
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

/// A tunnel that holds the first command of one name back.
pub(crate) struct Hold {
    pub monitor: PathBuf,
    reached: mpsc::Receiver<()>,
    release: mpsc::Sender<()>,
}

impl Hold {
    /// If it is dropped without a release, the command is lost.
    pub(crate) fn at(qemu: &Qemu, name: &'static str) -> Self {
        let ((reaches, reached), (release, released)) = (mpsc::channel(), mpsc::channel());
        let mut name = Some(name);
        let monitor = MonitorRelay::start(qemu, move |command| {
            name.take_if(|name| *name == command)?;
            (reaches.send(()).is_err() || released.recv().is_err()).then_some("its sender has died")
        });
        Self { monitor, reached, release }
    }

    pub(crate) fn wait(&self) {
        self.reached.recv_timeout(super::PATIENCE).unwrap();
    }

    pub(crate) fn release(self) {
        self.release.send(()).unwrap();
    }
}
