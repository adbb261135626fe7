//! What can go wrong, with the cause and the cure.

mod key;
mod no_nic;
mod register;
mod status;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use pageferry_abi::boundary::{Errno, complain_once};
use pageferry_memory::MemoryError;

pub use self::key::KeyError;
pub use self::no_nic::NoNic;
pub use self::register::{Refusal, RegisterError};
pub(crate) use self::register::{decisive, list};
pub use self::status::Status;

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a verb failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("the queue is full: poll a completion and post again")]
    QueueFull,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{what} is {wanted}, but the limit is {limit}")]
    OverLimit { what: &'static str, wanted: u64, limit: u64 },
    #[error("the device holds its limit of {limit} {what}: release some first")]
    Exhausted { what: &'static str, limit: u64 },
    #[error("this device does not support {0}")]
    Unsupported(&'static str),
    #[error(
        "refusing to {action} {addr}: beyond loopback, memory would cross the network in clear \
         text. Encrypt it with a key (`Security::Key`; for the command, `--key FILE`), or allow \
         clear text (`Security::Insecure`; `--insecure`)"
    )]
    BeyondLoopback { action: &'static str, addr: SocketAddr },
    #[error("cannot {action} {addr}: {source}")]
    Socket { action: &'static str, addr: SocketAddr, source: io::Error },
    #[error("{addr} is not an address of {device}; `rdma link` shows its network interface")]
    NotOnDevice { addr: SocketAddr, device: String },
    #[error("the device refused {what}: {cause}")]
    Device { what: &'static str, cause: io::Error },
    #[error("the memory is read-only, but write access was asked for: map it writable")]
    ReadOnly,
    #[error("nothing arrived within {0:?}")]
    TimedOut(Duration),
    #[error("request {id} failed: {status}")]
    Failed { id: u64, status: Status },
    #[error(transparent)]
    NoNic(#[from] NoNic),
    #[error(transparent)]
    Register(#[from] RegisterError),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// The `errno` that libibverbs and librdmacm give for the same failure.
    pub fn errno(&self) -> i32 {
        match self {
            Self::QueueFull | Self::Exhausted { .. } => libc::ENOMEM,
            Self::Invalid(_) | Self::OverLimit { .. } => libc::EINVAL,
            Self::Unsupported(_) => libc::EOPNOTSUPP,
            Self::BeyondLoopback { .. } | Self::Key(_) => libc::EACCES,
            Self::ReadOnly | Self::Memory(_) => libc::EFAULT,
            Self::TimedOut(_) => libc::ETIMEDOUT,
            Self::Failed { .. } => libc::EIO,
            Self::NotOnDevice { .. } => libc::EADDRNOTAVAIL,
            Self::NoNic(_) => libc::ENODEV,
            Self::Register(error) => error.errno(),
            Self::Connection(error) => error.errno(),
            Self::Socket { source, .. } | Self::Device { cause: source, .. } | Self::Io(source) => {
                source.raw_os_error().unwrap_or(libc::EIO)
            }
        }
    }

    pub(crate) fn socket(action: &'static str, addr: SocketAddr) -> impl Fn(io::Error) -> Self {
        move |source| Self::Socket { action, addr, source }
    }

    /// Refuses `wanted` above `limit`.
    pub fn check_limit(what: &'static str, wanted: u64, limit: u64) -> Result<()> {
        if wanted > limit { Err(Self::OverLimit { what, wanted, limit }) } else { Ok(()) }
    }
}

/// C gets only the number, so each kind of refusal is also named on standard error.
impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        match error {
            Error::QueueFull => {}
            Error::Invalid(what)
            | Error::Unsupported(what)
            | Error::OverLimit { what, .. }
            | Error::Exhausted { what, .. } => complain_once(what, &error),
            Error::ReadOnly | Error::Memory(_) => complain_once("memory", &error),
            _ => tracing::debug!("a verb failed: {error}"),
        }
        Self(error.errno())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// Why a connection did not come about, or ended badly.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ConnectionError {
    #[error("nothing listens there: start the other end first, and check the address and port")]
    NobodyListens,
    #[error("{device} has no route to the peer: check the address, and `rdma link` on both hosts")]
    NoRoute { device: String },
    #[error("the peer rejected the connection")]
    Rejected { private_data: Vec<u8> },
    #[error("the connection was closed before it was established")]
    Abandoned,
    #[error("the peer made no progress for {0:?}: it is frozen, or the network is down")]
    Stalled(Duration),
    #[error(
        "no answer came within {0:?}: a firewall drops the port, the host is down or far away, or \
         the program there is frozen"
    )]
    Unanswered(Duration),
    #[error(
        "small packets reach the peer but large ones are lost: give both hosts an MTU that the \
         whole path carries"
    )]
    PacketsLost,
    #[error("the connection was lost: {}", io::Error::from_raw_os_error(*.errno))]
    Lost { errno: i32 },
    #[error("{0}")]
    Security(String),
    #[error("the peer broke the protocol: {0}")]
    Protocol(String),
    #[error("the peer asked for an access that is not allowed: {0}")]
    Access(String),
    #[error("the peer ended the connection: {0}")]
    Terminated(String),
    #[error("a request failed on this host: {0}")]
    Local(String),
}

impl ConnectionError {
    /// The `errno` that librdmacm gives for the same failure.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NobodyListens | Self::Rejected { .. } => libc::ECONNREFUSED,
            Self::Abandoned | Self::Terminated(_) => libc::ECONNRESET,
            Self::NoRoute { .. } => libc::EHOSTUNREACH,
            Self::Stalled(_) | Self::Unanswered(_) | Self::PacketsLost => libc::ETIMEDOUT,
            Self::Lost { errno } => *errno,
            Self::Security(_) | Self::Access(_) => libc::EACCES,
            Self::Protocol(_) => libc::EPROTO,
            Self::Local(_) => libc::EIO,
        }
    }
}
