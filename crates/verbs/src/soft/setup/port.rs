//! A listening socket. It sorts newcomers into callers, lanes and strangers, and only callers
//! reach the program.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use pageferry_iwarp::lane::{Join, Secret};
use pageferry_iwarp::setup::{Invitation, REQUEST_KEY, Reply, Request, Terms, Verdict};
use pageferry_iwarp::{Parsed, Violation};
use parking_lot::Mutex;
use socket2::Socket;

use super::handshake::Handshake;
use super::socket::{inet, make_way};
use super::terms::key_at_one_end;
use crate::ConnectionError;
use crate::backend::Handler;
use crate::soft::device::Shared;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::qemu;
use crate::soft::quirks::{HandshakeOrder, Turn};
use crate::soft::quota::{Quota, Share};
use crate::soft::reactor::Task;
use crate::soft::secure::Tls;
use crate::soft::shared::MAX_READS;
use crate::soft::stream::Stream;

/// Connections that have not yet said who they are. Further ones wait in the kernel's backlog.
const MAX_NEWCOMERS: usize = 128;
/// When there are that many, one gives way once it has been silent, or slow, for this long.
const MAX_SILENCE: Duration = Duration::from_millis(50);
const MAX_SLOWNESS: Duration = Duration::from_millis(500);
/// Callers that the program has not answered.
const MAX_CALLERS: u32 = 4096;
const BACKLOG: i32 = 4096;

struct Port {
    device: Arc<Shared>,
    task: Arc<Task>,
    socket: Mutex<Option<Socket>>,
    /// The handler runs under this lock, so it never runs after listening has stopped.
    program: Mutex<Option<(Handler<Caller>, Arc<OpenPort>)>>,
    invited: Mutex<HashMap<Secret, JoinedLanes>>,
    callers: Quota,
    warned: Mutex<Option<Instant>>,
}

/// A peer whose request has arrived.
pub(super) struct Caller {
    /// Taken by the answer.
    pub(super) stream: Option<Stream>,
    pub(super) request: Request,
    pub(super) local_addr: SocketAddr,
    pub(super) peer_addr: SocketAddr,
    /// Its lanes need the port, even if the program stops listening.
    pub(super) port: Arc<OpenPort>,
    pub(super) _share: Share,
}

impl Caller {
    pub(super) fn refuse(&mut self, private_data: &[u8]) {
        let Some(stream) = self.stream.take() else { return };
        let terms = self.request.terms.answer(false, MAX_READS, MAX_READS, private_data);
        // A new socket has room for it; and if the peer has gone, there is nobody to tell.
        let _ =
            stream.send(&[Reply { terms, verdict: Verdict::Rejected }.encode().as_slice().into()]);
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}

/// The lanes that have come for one invitation.
struct JoinedLanes {
    lanes: Vec<Option<Stream>>,
    host: Arc<Task>,
}

/// Keeps the socket open. When the last is dropped, the address is free at once.
pub(super) struct OpenPort(Arc<Port>);

pub(super) struct Listening(Arc<Port>);

pub(super) struct Invited(Arc<Port>, Secret);

pub(super) fn listen(
    device: Arc<Shared>,
    socket: Socket,
    handler: Handler<Caller>,
) -> io::Result<Listening> {
    socket.listen(BACKLOG)?;
    let task = Task::new()?;
    // The task's first turn accepts whatever has come by then.
    task.watch(&socket)?;
    let port = Arc::new(Port {
        device,
        task,
        socket: Mutex::new(Some(socket)),
        program: Mutex::new(None),
        invited: Mutex::default(),
        callers: Quota::new("callers", MAX_CALLERS),
        warned: Mutex::new(None),
    });
    *port.program.lock() = Some((handler, Arc::new(OpenPort(port.clone()))));
    let mut acceptor =
        Acceptor { port: port.clone(), newcomers: VecDeque::new(), order: Arc::default() };
    port.task.start(poll_fn(move |_| acceptor.turn()));
    Ok(Listening(port))
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _program = self.0.program.lock().take();
    }
}

impl OpenPort {
    pub(super) fn device(&self) -> &Arc<Shared> {
        &self.0.device
    }

    /// Lets lanes join, and wakes `host` for each.
    pub(super) fn invite(&self, invitation: &Invitation, host: &Arc<Task>) -> Invited {
        let joined = JoinedLanes {
            lanes: (0..invitation.lanes).map(|_| None).collect(),
            host: host.clone(),
        };
        self.0.invited.lock().insert(invitation.secret, joined);
        Invited(self.0.clone(), invitation.secret)
    }
}

impl Drop for OpenPort {
    fn drop(&mut self) {
        self.0.socket.lock().take();
        self.0.task.wake();
    }
}

impl Invited {
    /// The first `count` lanes, once they are all there.
    pub(super) fn take(&self, count: u8) -> Option<Vec<Stream>> {
        let mut invited = self.0.invited.lock();
        let lanes = invited.get_mut(&self.1)?.lanes.get_mut(..count.into())?;
        lanes
            .iter()
            .all(Option::is_some)
            .then(|| lanes.iter_mut().filter_map(Option::take).collect())
    }
}

impl Drop for Invited {
    fn drop(&mut self) {
        self.0.invited.lock().remove(&self.1);
    }
}

struct Newcomer {
    task: Arc<Task>,
    came: Instant,
    spoke: AtomicBool,
    turn: Turn,
}

struct Acceptor {
    port: Arc<Port>,
    /// Oldest first. Each is kept alive by its own task.
    newcomers: VecDeque<Weak<Newcomer>>,
    order: Arc<HandshakeOrder>,
}

impl Acceptor {
    fn turn(&mut self) -> Poll<()> {
        loop {
            let has_room = self.make_room();
            let accepted = match &*self.port.socket.lock() {
                None => break,
                Some(_) if !has_room => Err(io::ErrorKind::QuotaExceeded.into()),
                Some(socket) => socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK),
            };
            match accepted.and_then(|(socket, peer)| self.admit(make_way(socket), inet(&peer))) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                // Out of room or descriptors. No new event comes for those in the backlog.
                Err(error) => {
                    if error.raw_os_error() == Some(libc::EMFILE) && self.port.may_warn() {
                        tracing::warn!("pageferry: cannot accept: {error}; raise `ulimit -n`");
                    }
                    self.port.task.wake_at(Instant::now() + MAX_SILENCE / 10);
                    return Poll::Pending;
                }
            }
        }
        self.newcomers.iter().filter_map(Weak::upgrade).for_each(|newcomer| newcomer.task.cancel());
        Poll::Ready(())
    }

    fn make_room(&mut self) -> bool {
        self.newcomers.retain(|newcomer| newcomer.strong_count() > 0);
        if self.newcomers.len() < MAX_NEWCOMERS {
            return true;
        }
        let overdue = |newcomer: &Arc<Newcomer>| {
            newcomer.came.elapsed()
                > if newcomer.spoke.load(Ordering::Relaxed) { MAX_SLOWNESS } else { MAX_SILENCE }
        };
        let Some((index, newcomer)) = self
            .newcomers
            .iter()
            .enumerate()
            .find_map(|(index, newcomer)| Some((index, newcomer.upgrade().filter(overdue)?)))
        else {
            return false;
        };
        newcomer.task.cancel();
        self.newcomers.remove(index);
        true
    }

    fn admit(&mut self, socket: Socket, peer: SocketAddr) -> io::Result<()> {
        let task = Task::new()?;
        let newcomer = Arc::new(Newcomer {
            task: task.clone(),
            came: Instant::now(),
            spoke: AtomicBool::new(false),
            turn: self.order.join(inet(&socket.local_addr()?), &task),
        });
        self.newcomers.push_back(Arc::downgrade(&newcomer));
        let port = self.port.clone();
        task.start(async move {
            match port.sort(&newcomer, socket).await.map_err(|fault| fault.error) {
                Ok(()) => {}
                Err(error @ ConnectionError::Security(_)) if port.may_warn() => {
                    tracing::warn!("pageferry: refused {peer}: {error}");
                }
                Err(error) => tracing::debug!("turned {peer} away: {error}"),
            }
        });
        Ok(())
    }
}

enum Opening {
    Caller(Request),
    Lane(Join),
}

impl Opening {
    fn parse(bytes: &[u8]) -> Result<Parsed<Self>, Violation> {
        Ok(match bytes.first() {
            None => Parsed::Need(1),
            Some(&first) if first == Join::KEY[0] => Join::parse(bytes)?.map(Self::Lane),
            Some(_) => Request::parse(bytes)?.map(Self::Caller),
        })
    }
}

impl Port {
    /// Strangers must not fill the log.
    fn may_warn(&self) -> bool {
        let mut warned = self.warned.lock();
        let due = warned.is_none_or(|when| when.elapsed() > Duration::from_secs(5));
        if due {
            *warned = Some(Instant::now());
        }
        due
    }

    async fn sort(&self, newcomer: &Newcomer, socket: Socket) -> Outcome {
        let handshake = Handshake::new(&newcomer.task, &self.device);
        let mut stream = handshake.adopt(socket)?;
        let first_byte =
            handshake.until(|| stream.peek()).await?.ok_or(ConnectionError::Abandoned)?;
        newcomer.spoke.store(true, Ordering::Relaxed);
        match (self.device.config.security.key(), first_byte) {
            (Some(key), Tls::OPENING) => stream.encrypt(Tls::new(key, false)?),
            (Some(_), byte) if byte == REQUEST_KEY[0] => {
                return refuse_mismatch(&handshake, &stream, true).await;
            }
            (Some(_), _) => return Err(Violation::Malformed("it does not speak TLS").into()),
            (None, Tls::OPENING) => return refuse_mismatch(&handshake, &stream, false).await,
            (None, _) => {}
        }
        handshake.until(|| stream.shake_hands()).await?;
        let opening = handshake.receive(&stream, Opening::parse).await?;
        let stream = handshake.release(stream)?;
        match opening {
            Opening::Caller(request) => {
                handshake.wait_for(&newcomer.turn).await?;
                self.announce(stream, request)
            }
            Opening::Lane(Join { secret, lane, .. }) => {
                let unknown = Violation::Malformed("its lane was not invited");
                let mut invited = self.invited.lock();
                let joined = invited.get_mut(&secret).ok_or(unknown)?;
                *joined
                    .lanes
                    .get_mut(usize::from(lane))
                    .filter(|seat| seat.is_none())
                    .ok_or(unknown)? = Some(stream);
                joined.host.wake();
                Ok(())
            }
        }
    }

    fn announce(&self, stream: Stream, mut request: Request) -> Outcome {
        let local_addr = inet(&stream.socket().local_addr().map_err(Fault::socket)?);
        let peer_addr = inet(&stream.socket().peer_addr().map_err(Fault::socket)?);
        // A program that was frozen meanwhile must not be made to accept a peer that has given up.
        if stream.peek()? == Some(None) {
            return Err(ConnectionError::Abandoned.into());
        }
        qemu::prepare_request(&self.device.config, &mut request);
        let _share = self.callers.take().map_err(Fault::local)?;
        if let Some((handler, port)) = &*self.program.lock() {
            handler(Caller {
                stream: Some(stream),
                request,
                local_addr,
                peer_addr,
                port: port.clone(),
                _share,
            });
        }
        Ok(())
    }
}

/// Tells a peer, in clear, that only one of us has a key.
async fn refuse_mismatch(handshake: &Handshake, stream: &Stream, key_is_here: bool) -> Outcome {
    handshake
        .send(stream, &Reply { terms: Terms::default(), verdict: Verdict::KeyAtOneEnd }.encode())
        .await?;
    // Closing with its first message unread would reset the connection, and lose ours.
    handshake.until(|| stream.receive(&mut [[0; 4096].as_mut_slice().into()])).await?;
    Err(key_at_one_end(key_is_here))
}
