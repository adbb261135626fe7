//! TLS on a non-blocking socket.
//!
//! Payload is copied once at each end: into a private buffer before it is encrypted, as a guest may
//! be changing it, and into its place after its record has been verified.

use std::mem::replace;
use std::os::fd::AsFd;

use pageferry_memory::{Source, Target};
use rustls::{AlertDescription, CertificateError, Error};
use socket2::Socket;

use super::KeyFile;
use super::buffers::{Incoming, Outgoing};
use super::handshake::Handshake;
use super::identity::Identity;
use super::provider::provider;
use super::record::{CLOSE_NOTIFY, MAX_CONTENT_LEN, Refusal};
use super::session::{Failure, Opened, Session, Sources};
use crate::ConnectionError;
use crate::soft::fault::{Fault, Outcome, unless_blocked};

#[cfg(test)]
mod tests;

/// The most bytes that one `send` takes: few enough to stay in a core's own cache, and a little over
/// half of a lane's batch, so that the batch's header does not cost a third call.
const SEND_LEN: usize = 9 * MAX_CONTENT_LEN;

pub(in crate::soft) struct Tls {
    /// Until it is done or has failed.
    handshake: Option<Box<Handshake>>,
    /// Or why there is none. After a failure the keys are gone, and nothing is sent or received.
    session: Outcome<Box<Session>>,
    incoming: Incoming,
    outgoing: Outgoing,
}

impl Tls {
    /// The first byte of every ClientHello.
    pub(in crate::soft) const OPENING: u8 = 0x16;

    pub(in crate::soft) fn new(key: &KeyFile, is_client: bool) -> Outcome<Self> {
        let keyring = key.read().map_err(|error| ConnectionError::Security(error.to_string()))?;
        let identity = Identity::new(provider(), &keyring).map_err(explain)?;
        let mut handshake = Handshake::new(identity, is_client).map_err(explain)?;
        let (mut incoming, mut outgoing) = Default::default();
        // A client's hello is then ready for `flush`.
        handshake.advance(&mut incoming, &mut outgoing).map_err(explain)?;
        let session = Err(explain(Error::HandshakeNotComplete));
        Ok(Self { handshake: Some(Box::new(handshake)), session, incoming, outgoing })
    }

    /// Takes the handshake as far as it can go now.
    pub(in crate::soft) fn shake_hands(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        while self.flush(socket)?.is_some() {
            let Some(handshake) = &mut self.handshake else {
                return usable(&mut self.session).map(|_| Some(()));
            };
            if read(&mut self.incoming, socket)?.is_none() {
                break;
            }
            let is_done = handshake.advance(&mut self.incoming, &mut self.outgoing);
            self.incoming.release();
            let is_done = is_done.map_err(|error| self.fail(socket, error.into()))?;
            if let Some(handshake) = self.handshake.take_if(|_| is_done) {
                self.session = Session::new(*handshake).map(Box::new).map_err(explain);
            }
        }
        self.incoming.release();
        Ok(None)
    }

    /// Returns how many bytes it has copied. What the socket has not taken waits for `flush`.
    pub(in crate::soft) fn send(
        &mut self,
        socket: &Socket,
        sources: &[Source<'_>],
    ) -> Outcome<Option<usize>> {
        if self.flush(socket)?.is_none() {
            return Ok(None);
        }
        let (mut sources, mut taken) = (Sources::new(sources), 0);
        while taken < SEND_LEN {
            match usable(&mut self.session)?.seal(&mut sources, &mut self.outgoing) {
                Ok(0) => break,
                Ok(len) => taken += len,
                // What is sealed must be counted. The next call meets the same source first.
                Err(Failure::Memory(_)) if taken > 0 => break,
                Err(failure) => return Err(self.fail(socket, failure)),
            }
        }
        self.flush(socket)?;
        Ok(Some(taken))
    }

    pub(in crate::soft) fn flush(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        unless_blocked(self.outgoing.flush(socket.as_fd()))
    }

    /// Tells the peer that the end which follows is ours, and no cut.
    pub(in crate::soft) fn finish(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        if let Ok(session) = &mut self.session {
            session.close(CLOSE_NOTIFY, &mut self.outgoing).map_err(explain)?;
        }
        self.flush(socket)
    }

    /// Fills `targets` as far as there is input, so a short count means that there is no more.
    pub(in crate::soft) fn receive(
        &mut self,
        socket: &Socket,
        targets: &mut [Target<'_>],
    ) -> Outcome<Option<usize>> {
        let received = self.fill(socket, targets);
        self.incoming.release();
        received
    }

    fn fill(&mut self, socket: &Socket, targets: &mut [Target<'_>]) -> Outcome<Option<usize>> {
        let mut total = 0;
        for target in targets {
            while !target.is_empty() {
                let data = self.incoming.data();
                let len = data.len().min(target.len());
                if len > 0 {
                    target.fill_from(&data[..len]).map_err(Fault::memory)?;
                    *target = replace(target, Target::from(&mut [][..])).skip(len);
                    self.incoming.consume_data(len);
                    total += len;
                    continue;
                }
                match usable(&mut self.session)?.open(&mut self.incoming) {
                    Ok(Opened::Record) => {}
                    Ok(Opened::End) => return Ok(Some(total)),
                    Ok(Opened::NeedsInput) => {
                        if read(&mut self.incoming, socket)?.is_none() {
                            return Ok((total > 0).then_some(total));
                        }
                    }
                    Err(failure) => return Err(self.fail(socket, failure)),
                }
            }
        }
        Ok(Some(total))
    }

    /// Ends the session, unless only memory is at fault, and tries to tell the peer why.
    fn fail(&mut self, socket: &Socket, failure: Failure) -> Fault {
        let fault = match failure {
            Failure::Memory(error) => return Fault::memory(error),
            Failure::Tls(error) => explain(error),
            Failure::Refused(refusal) => {
                if let Ok(session) = &mut self.session {
                    let _ = session.close(refusal.alert(), &mut self.outgoing);
                }
                explain_refusal(refusal)
            }
        };
        let _ = self.flush(socket);
        (self.handshake, self.session) = (None, Err(fault.clone()));
        fault
    }
}

fn usable(session: &mut Outcome<Box<Session>>) -> Outcome<&mut Session> {
    session.as_deref_mut().map_err(|fault| fault.clone())
}

/// Reads once. The stream may end only behind a close_notify, after which nothing is read.
fn read(incoming: &mut Incoming, socket: &Socket) -> Outcome<Option<()>> {
    match unless_blocked(incoming.read(socket.as_fd()))? {
        Some(0) => Err(Fault::cut_short()),
        len => Ok(len.map(drop)),
    }
}

fn explain(error: Error) -> Fault {
    let message = match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "wrong key: the peer's key is not in this host's key file; give both ends the same file"
                .into()
        }
        Error::AlertReceived(AlertDescription::UnknownCA) => {
            "wrong key: this host's key is not in the peer's key file; give both ends the same file"
                .into()
        }
        Error::DecryptError => "encrypted data was damaged or altered on its way".into(),
        other => format!("the encrypted connection failed: {other}"),
    };
    ConnectionError::Security(message).into()
}

fn explain_refusal(refusal: Refusal) -> Fault {
    let what = match refusal {
        // Lengths travel in clear, so a wrong one is most likely damage too.
        Refusal::Damaged | Refusal::Oversized => return explain(Error::DecryptError),
        Refusal::Unexpected => "an unexpected",
        Refusal::Malformed => "a malformed",
    };
    let message = format!("the encrypted connection failed: the peer sent {what} TLS message");
    ConnectionError::Security(message).into()
}
