//! Keeps libvirt from resuming a guest that may have started on the destination.
//!
//! After the copy, `virsh` asks the destination to start the guest. It takes any failure for a no, a
//! lost answer too, and tells the source to resume. So it reaches the source through a guard, which
//! holds that order back until it has looked at the destination:
//!
//! | The destination | The guard | The source |
//! |---|---|---|
//! | lacks the guest | passes the order on | resumes |
//! | has received it | turns the order into a confirmation | ends its guest |
//! | cannot be seen, or has run it and shut it off | hangs up | stays paused |
//!
//! The guard is a process of its own, so a migration ends well even if we are killed.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use tempfile::TempDir;

use super::options::Options;
use super::verdict::{may_have_run, settled};
use crate::process::Owned;
use crate::virsh::rpc::Message;
use crate::virsh::{State, Virsh, private_folder, uri};

/// How long a guard waits for its `virsh`, which we may not live to start.
const PATIENCE: Duration = Duration::from_secs(60);

/// A running `pageferry guard`, which ends when this is dropped.
pub(super) struct Guard {
    _process: Owned,
    _folder: TempDir,
    /// The source's libvirt behind the guard, for one connection.
    pub uri: String,
}

impl Guard {
    pub(super) fn start(uuid: &str, options: &Options) -> anyhow::Result<Self> {
        let sockets = uri::sockets(&options.connect);
        let daemon = sockets.iter().find_map(|path| UnixStream::connect(path).ok());
        let daemon = daemon.with_context(|| {
            format!("libvirt is not at {sockets:?}; give --connect qemu:///system?socket=PATH")
        })?;
        let folder = private_folder().context("cannot make a folder in /tmp")?;
        let socket = folder.path().join("libvirt");
        let _process = Command::new("/proc/self/exe")
            .arg0("pageferry")
            .args(["guard", "--", &options.to, uuid])
            .stdin(OwnedFd::from(UnixListener::bind(&socket)?))
            .stdout(OwnedFd::from(daemon))
            .stderr(Stdio::null())
            // A signal to our process group must leave it alive.
            .process_group(0)
            .spawn()
            .map(Owned)
            .context("cannot start the guard of its handover")?;
        let bare = options.connect.split('?').next().unwrap_or_default();
        Ok(Self { _process, uri: format!("{bare}?socket={}", socket.display()), _folder: folder })
    }
}

/// Serves the `virsh` that calls `listener`, while it moves the guest `uuid` from the daemon at the
/// other end of `source` to the one at the URI `destination`.
pub fn serve(
    listener: impl AsFd,
    source: impl AsFd,
    destination: &str,
    uuid: &str,
) -> anyhow::Result<()> {
    let source = UnixStream::from(source.as_fd().try_clone_to_owned()?);
    set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))
        .context("only `pageferry evacuate` calls this")?;
    let (virsh, _) = UnixListener::from(listener.as_fd().try_clone_to_owned()?).accept()?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = io::copy(&mut &source, &mut &virsh);
            virsh.shutdown(Shutdown::Both)
        });
        let result = pass_orders(&virsh, &source, &Virsh::new(destination), uuid);
        source.shutdown(Shutdown::Both)?;
        result
    })
}

fn pass_orders(
    virsh: &UnixStream,
    mut source: &UnixStream,
    destination: &Virsh,
    uuid: &str,
) -> anyhow::Result<()> {
    let mut was_copied = false;
    while let Ok(mut message) = Message::read(virsh) {
        // After a copy that has failed, virsh sends no order.
        was_copied |= message.starts_the_copy();
        if was_copied && message.cancels() {
            match settled(destination, uuid, true) {
                Some(State::Absent) if may_have_run(destination, uuid) => {
                    bail!("the guest may have run on the destination")
                }
                Some(State::Absent) => {}
                // Without the record of its arrival, somebody may have started it there anew.
                Some(_) if destination.last_job(uuid)?.is_arrival() => message.confirm(),
                _ => bail!("the guest may be on the destination"),
            }
        }
        source.write_all(message.bytes())?;
    }
    Ok(())
}
