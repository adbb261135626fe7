//! What the device sees of encryption in a build without it. No key can be opened, so a program
//! that would set one does not compile.

use pageferry_memory::{Source, Target};
use socket2::Socket;

use crate::KeyError;
use crate::soft::fault::Outcome;

/// Opening a key file needs the feature `encryption`.
#[derive(Clone, Debug)]
pub enum KeyFile {}

/// The keys of a [`KeyFile`].
#[derive(Debug)]
pub struct Keyring(());

impl KeyFile {
    pub(super) fn read(&self) -> Result<Keyring, KeyError> {
        match *self {}
    }
}

pub(super) enum Tls {}

impl Tls {
    /// The first byte of every ClientHello, by which a peer with a key is told why it is refused.
    pub(super) const OPENING: u8 = 0x16;

    pub(super) fn new(key: &KeyFile, _: bool) -> Outcome<Self> {
        match *key {}
    }

    pub(super) fn shake_hands(&mut self, _: &Socket) -> Outcome<Option<()>> {
        match *self {}
    }

    pub(super) fn send(&mut self, _: &Socket, _: &[Source<'_>]) -> Outcome<Option<usize>> {
        match *self {}
    }

    pub(super) fn receive(&mut self, _: &Socket, _: &mut [Target<'_>]) -> Outcome<Option<usize>> {
        match *self {}
    }

    pub(super) fn flush(&mut self, _: &Socket) -> Outcome<Option<()>> {
        match *self {}
    }

    pub(super) fn finish(&mut self, _: &Socket) -> Outcome<Option<()>> {
        match *self {}
    }
}
