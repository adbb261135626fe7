//! One non-blocking TCP connection, in clear or under TLS. Calls return `None` where they would block.

use std::io;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

use pageferry_iwarp::lane::STRIPE;
use pageferry_memory::{Source, Splicer, Target};
use parking_lot::Mutex;
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::fault::{Fault, Outcome, unless_blocked};
use super::secure::Tls;
use super::tcp_info::TcpInfo;

/// A bound on memory: what a socket may hold unsent, and half of what its outbox may hold in copies.
/// Both have completed and not left, and a stripe is the least that keeps a lane's pieces whole.
pub(super) const UNSENT_BYTES: usize = STRIPE;

/// How a step of a stream's reader or writer went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Again,
    /// An event or a wake-up comes when there is more to do.
    Blocked,
    Done,
}

pub(super) struct Stream {
    socket: Socket,
    tls: Option<Box<Mutex<Tls>>>,
    /// Made when pages are first lent, unless descriptors are short.
    splicer: OnceLock<Option<Mutex<Splicer>>>,
}

impl Stream {
    pub(super) fn new(socket: Socket) -> Outcome<Self> {
        socket.set_tcp_nodelay(true).map_err(Fault::socket)?;

        Ok(Self { socket, tls: None, splicer: OnceLock::new() })
    }

    /// Readies it for traffic.
    pub(super) fn tune(&self) -> Outcome {
        self.avoid_pacing_nearby(&self.socket);
        self.socket
            .set_tcp_notsent_lowat(UNSENT_BYTES.try_into().unwrap_or(u32::MAX))
            .map_err(Fault::socket)
    }

    /// BBR paces with a timer for each 64 KiB, which costs more than copying them, and gains nothing
    /// where the round trip is this short. Reno is the one algorithm that any user may choose.
    ///
    /// `socket` is this stream's, or one to the same peer. If it is not connected yet, all pacing is
    /// avoided: the kernel goes on pacing a socket that has begun with BBR, at a higher rate.
    pub(super) fn avoid_pacing_nearby(&self, socket: &Socket) {
        let paces = socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr"));
        if paces && self.info().is_nearby() {
            // If it is refused, the stream is only slower.
            let _ = socket.set_tcp_congestion(b"reno");
        }
    }

    /// From here on everything is encrypted. [`shake_hands`](Self::shake_hands) comes first.
    pub(super) fn encrypt(&mut self, tls: Tls) {
        self.tls = Some(Box::new(Mutex::new(tls)));
    }

    pub(super) fn shake_hands(&self) -> Outcome<Option<()>> {
        self.tls.as_ref().map_or(Ok(Some(())), |tls| tls.lock().shake_hands(&self.socket))
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// How many bytes have been copied out of `sources`.
    pub(super) fn send(&self, sources: &[Source<'_>]) -> Outcome<Option<usize>> {
        match &self.tls {
            None if self.flush()?.is_none() => Ok(None),
            None => unless_blocked(pageferry_memory::send(self.as_fd(), sources)),
            Some(tls) => tls.lock().send(&self.socket, sources),
        }
    }

    /// Like [`send`](Self::send), but in clear text the peer may get what the memory holds later.
    /// The calling thread must block or ignore SIGPIPE.
    pub(super) fn lend(&self, sources: &[Source<'_>]) -> Outcome<Option<usize>> {
        let open = || Splicer::new().ok().map(Mutex::new);
        let splicer = self.tls.is_none().then(|| self.splicer.get_or_init(open).as_ref());
        let Some(splicer) = splicer.flatten() else { return self.send(sources) };
        if self.flush()?.is_none() {
            return Ok(None);
        }
        let taken = splicer.lock().take(sources);
        if taken == 0 { self.send(sources) } else { self.flush().map(|_| Some(taken)) }
    }

    /// How many bytes have arrived in `targets`, which are used up; 0 at the end of the stream.
    pub(super) fn receive(&self, targets: &mut [Target<'_>]) -> Outcome<Option<usize>> {
        match &self.tls {
            None => unless_blocked(pageferry_memory::receive(self.as_fd(), targets)),
            Some(tls) => tls.lock().receive(&self.socket, targets),
        }
    }

    /// For input whose reply will be late. TCP would take that wait for the round trip, and pace the
    /// peer's next messages to match.
    pub(super) fn acknowledge(&self) {
        // If it is refused, the stream is only slower.
        let _ = self.socket.set_tcp_quickack(true);
    }

    /// Drops some input, and returns how much; 0 at the end of the stream. It is not decrypted: a
    /// session that has said goodbye can no longer send the alert for a damaged record.
    pub(super) fn discard(&self) -> Outcome<Option<usize>> {
        let mut bin = [MaybeUninit::uninit(); 32 << 10];
        let dropped = recv(self, &mut bin, RecvFlags::empty());
        unless_blocked(dropped.map(|(_, len)| len).map_err(io::Error::from))
    }

    /// The next byte on the wire, left where it is; `Some(None)` at the end of the stream.
    pub(super) fn peek(&self) -> Outcome<Option<Option<u8>>> {
        let mut byte = [0];
        let peeked = recv(self, &mut byte, RecvFlags::PEEK).map_err(io::Error::from);
        unless_blocked(peeked.map(|(len, _)| (len > 0).then_some(byte[0])))
    }

    /// Hands on what an earlier `send` has held back.
    pub(super) fn flush(&self) -> Outcome<Option<()>> {
        match (&self.tls, self.splicer.get()) {
            (Some(tls), _) => tls.lock().flush(&self.socket),
            (_, Some(Some(splicer))) => unless_blocked(splicer.lock().flush(self.as_fd())),
            _ => Ok(Some(())),
        }
    }

    /// Ends the sending direction, behind all that has been sent.
    pub(super) fn finish(&self) -> Outcome<Option<()>> {
        if let Some(tls) = &self.tls
            && tls.lock().finish(&self.socket)?.is_none()
        {
            return Ok(None);
        }
        unless_blocked(self.socket.shutdown(Shutdown::Write))
    }

    pub(super) fn info(&self) -> TcpInfo {
        TcpInfo::of(self.as_fd())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
