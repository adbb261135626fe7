//! The messages that `virsh` sends to a daemon, as far as a migration's handover shows in them.
//!
//! A message is its length, six words of header and its arguments, all in big-endian words. libvirt
//! never changes a procedure's number or arguments.

use std::io::{self, ErrorKind, Read};

const HEADER_LEN: usize = 28;
const LONGEST: usize = (32 << 20) + 4;
/// The first words of the header of a call: program and version, then the procedure, then 0.
const PROGRAM: [u32; 2] = [0x2000_8086, 1];
/// `virDomainMigratePerform3Params`.
const PERFORM: u32 = 305;
/// `virDomainMigrateConfirm3Params`. Its last argument says whether the migration is cancelled.
const CONFIRM: u32 = 307;

/// A whole message.
#[derive(Debug)]
pub struct Message(Vec<u8>);

impl Message {
    /// Reads the next one.
    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut word = [0; 4];
        from.read_exact(&mut word)?;
        let length = u32::from_be_bytes(word) as usize;
        if !(HEADER_LEN..=LONGEST).contains(&length) {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut bytes = word.to_vec();
        from.take(length as u64 - 4).read_to_end(&mut bytes)?;
        if bytes.len() == length { Ok(Self(bytes)) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    /// As it was read, but for [`Self::confirm`].
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn calls(&self, procedure: u32) -> bool {
        self.0[4..20]
            == *[PROGRAM[0], PROGRAM[1], procedure, 0].map(u32::to_be_bytes).as_flattened()
    }

    /// Whether it has the source copy its guest.
    pub fn starts_the_copy(&self) -> bool {
        self.calls(PERFORM)
    }

    /// Whether it tells the source that the migration has failed, so that it resumes its guest.
    pub fn cancels(&self) -> bool {
        self.calls(CONFIRM) && self.0[HEADER_LEN..].last_chunk().is_some_and(|it| *it != [0; 4])
    }

    /// Turns one that [cancels](Self::cancels) into one that has the source end its guest.
    pub fn confirm(&mut self) {
        if self.cancels() {
            self.0.iter_mut().rev().take(4).for_each(|byte| *byte = 0);
        }
    }
}
