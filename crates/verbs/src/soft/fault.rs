//! Why a connection fails, and what follows from it.

use std::io;

use pageferry_iwarp::{Termination, Violation};

use crate::{ConnectionError, Status};

pub(super) type Outcome<T = ()> = Result<T, Fault>;

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub(super) error: ConnectionError,
    /// What to tell the peer. Without it the sockets are simply closed.
    pub(super) tell: Option<Termination>,
    /// How the oldest request and the oldest receive complete. All later ones are flushed.
    pub(super) request: Status,
    pub(super) receive: Status,
}

impl Fault {
    /// This host cannot go on.
    pub(super) fn local(why: impl ToString) -> Self {
        Self { tell: Some(Termination::LOCAL), ..ConnectionError::Local(why.to_string()).into() }
    }

    /// Registered memory could not be read or written.
    pub(super) fn memory(error: io::Error) -> Self {
        let why = pageferry_memory::explain_fault(error);
        Self { tell: Some(Termination::MEMORY), ..Self::local(why) }
    }

    pub(super) fn socket(error: io::Error) -> Self {
        match error.raw_os_error().unwrap_or(libc::EIO) {
            libc::EFAULT => Self::memory(error),
            libc::ECONNREFUSED => ConnectionError::NobodyListens.into(),
            errno => ConnectionError::Lost { errno }.into(),
        }
    }

    pub(super) fn read_only() -> Self {
        Self::local("a target is not writable")
    }

    /// The peer closed a socket in the middle of something.
    pub(super) fn cut_short() -> Self {
        ConnectionError::Lost { errno: libc::ECONNRESET }.into()
    }

    pub(super) fn of_request(self, request: Status) -> Self {
        Self { request, ..self }
    }

    pub(super) fn of_receive(self, receive: Status) -> Self {
        Self { receive, ..self }
    }
}

impl From<ConnectionError> for Fault {
    fn from(error: ConnectionError) -> Self {
        Self { error, tell: None, request: Status::Flushed, receive: Status::Flushed }
    }
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        let error = match violation {
            Violation::Write(_) | Violation::Read(_) => {
                ConnectionError::Access(violation.to_string())
            }
            _ => ConnectionError::Protocol(violation.to_string()),
        };
        Self { tell: Some(violation.into()), ..error.into() }
    }
}

/// `None` if a socket's call would have blocked.
pub(super) fn unless_blocked<T>(result: io::Result<T>) -> Outcome<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(Fault::socket(error)),
    }
}
