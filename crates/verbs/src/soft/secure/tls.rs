//! A TLS session on a non-blocking socket.
//!
//! Payload is copied once into a private buffer before it is encrypted, as a guest may be changing
//! it, and is placed only after its record has been verified.

use std::cell::RefCell;
use std::io::{self, BufRead, IoSlice, Write};
use std::ops::Range;
use std::os::fd::AsFd;

use pageferry_memory::{Source, Target};
use rustls::{AlertDescription, CertificateError, Connection};
use socket2::Socket;

use super::KeyFile;
use super::identity::Identity;
use crate::ConnectionError;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::unless_blocked;

/// Bytes encrypted for one system call, or read in one.
const BURST: usize = 256 << 10;
const FIRST_BUFFER: usize = 4 << 10;

thread_local! {
    static PLAIN: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(in crate::soft) struct Tls {
    session: Connection,
    /// It grows while reads fill it, so that an idle connection stays small.
    received: Vec<u8>,
    unread: Range<usize>,
}

impl Tls {
    /// The first byte of every ClientHello.
    pub(in crate::soft) const OPENING: u8 = 0x16;

    pub(in crate::soft) fn new(key: &KeyFile, is_client: bool) -> Outcome<Self> {
        let keyring = key.read().map_err(|error| ConnectionError::Security(error.to_string()))?;
        let identity = Identity::new(&keyring).map_err(explain)?;
        let mut session =
            if is_client { identity.client() } else { identity.server() }.map_err(explain)?;
        session.set_buffer_limit(None);
        Ok(Self { session, received: vec![0; FIRST_BUFFER], unread: 0..0 })
    }

    /// Takes the handshake as far as it can go now.
    pub(in crate::soft) fn shake_hands(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        while self.flush(socket)?.is_some() {
            if !self.session.is_handshaking() {
                return Ok(Some(()));
            }
            if self.pull(socket)?.is_none() {
                break;
            }
        }
        Ok(None)
    }

    pub(in crate::soft) fn send(
        &mut self,
        socket: &Socket,
        sources: &[Source<'_>],
    ) -> Outcome<Option<usize>> {
        if self.flush(socket)?.is_none() {
            return Ok(None);
        }
        let taken = PLAIN.with_borrow_mut(|plain| {
            plain.clear();
            for source in sources {
                if plain.len() >= BURST {
                    break;
                }
                source.append_to(plain).map_err(Fault::memory)?;
            }
            self.session.writer().write_all(plain).map_err(Fault::socket)?;
            Outcome::Ok(plain.len())
        })?;
        self.flush(socket)?;
        Ok(Some(taken))
    }

    pub(in crate::soft) fn flush(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        while self.session.wants_write() {
            if unless_blocked(self.session.write_tls(&mut Quiet(socket)))?.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }

    /// Tells the peer that the end which follows is ours, and no cut.
    pub(in crate::soft) fn finish(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        self.session.send_close_notify();
        self.flush(socket)
    }

    /// Fills `targets` as far as there is input, so a short count means that there is no more.
    pub(in crate::soft) fn receive(
        &mut self,
        socket: &Socket,
        targets: &mut [Target<'_>],
    ) -> Outcome<Option<usize>> {
        let mut total = 0;
        for target in targets {
            while !target.is_empty() {
                let mut reader = self.session.reader();
                let len = match unless_blocked(reader.fill_buf())? {
                    Some([]) => return Ok(Some(total)),
                    Some(plain) => {
                        let len = plain.len().min(target.len());
                        target.fill_from(&plain[..len]).map_err(Fault::memory)?;
                        len
                    }
                    None => match self.pull(socket)? {
                        Some(()) => continue,
                        None => return Ok((total > 0).then_some(total)),
                    },
                };
                reader.consume(len);
                *target = std::mem::replace(target, Target::from(&mut [][..])).skip(len);
                total += len;
            }
        }
        Ok(Some(total))
    }

    /// Gives the session some more of the peer's bytes.
    fn pull(&mut self, socket: &Socket) -> Outcome<Option<()>> {
        if self.unread.is_empty() {
            if self.unread.end == self.received.len() {
                self.received.resize(BURST.min(4 * self.received.len()), 0);
            }
            let room = &mut [self.received.as_mut_slice().into()];
            match unless_blocked(pageferry_memory::receive(socket.as_fd(), room))? {
                None => return Ok(None),
                Some(0) => return Err(Fault::cut_short()),
                Some(len) => self.unread = 0..len,
            }
        }
        let mut bytes = &self.received[self.unread.clone()];
        self.unread.start += self.session.read_tls(&mut bytes).map_err(Fault::socket)?;
        if let Err(error) = self.session.process_new_packets() {
            // An alert may be waiting, which tells the peer why.
            let _ = self.flush(socket);
            return Err(explain(error));
        }
        Ok(Some(()))
    }
}

fn explain(error: rustls::Error) -> Fault {
    let message = match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "wrong key: the peer's key is not in this host's key file; give both ends the same file"
                .into()
        }
        rustls::Error::AlertReceived(AlertDescription::UnknownCA) => {
            "wrong key: this host's key is not in the peer's key file; give both ends the same file"
                .into()
        }
        rustls::Error::DecryptError => "encrypted data was damaged or altered on its way".into(),
        other => format!("the encrypted connection failed: {other}"),
    };
    ConnectionError::Security(message).into()
}

/// Writes to a socket without raising SIGPIPE.
struct Quiet<'a>(&'a Socket);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let sources: Vec<Source<'_>> = slices.iter().map(|slice| (&**slice).into()).collect();
        pageferry_memory::send(self.0.as_fd(), &sources)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
