//! A session after its handshake: sealing and opening records, with no I/O.
//!
//! Rustls would copy each byte twice more, and allocate for each record.

use std::io;

use pageferry_memory::Source;
use rustls::Error;

use super::buffers::{Incoming, Outgoing};
use super::cipher::Cipher;
use super::handshake::{Handshake, KeySchedule};
use super::record::{self, Content, HEADER_LEN, MAX_CONTENT_LEN, Parser, Refusal};

/// Records of data under one key: half of the 2^24 that are safe for AES-GCM (RFC 8446, 5.5).
pub(super) const RECORDS_PER_KEY: u64 = 1 << 23;

/// Why a call has failed.
#[derive(Debug, derive_more::From)]
pub(super) enum Failure {
    /// A source cannot be read. The session can go on.
    #[from(skip)]
    Memory(io::Error),
    Refused(Refusal),
    Tls(Error),
}

/// What [`Session::open`] has found.
pub(super) enum Opened {
    Record,
    NeedsInput,
    /// The peer has said that it sends no more.
    End,
}

pub(super) struct Session {
    sending: Cipher,
    receiving: Cipher,
    schedule: KeySchedule,
    parser: Parser,
    /// Our key is replaced before the next data, once it has sealed this many records.
    pub(super) update_at: u64,
    has_sent_alert: bool,
    peer_has_closed: bool,
}

impl Session {
    pub(super) fn new(handshake: Handshake) -> Result<Self, Error> {
        let (sending, receiving, schedule) = handshake.into_keys()?;
        Ok(Self {
            sending,
            receiving,
            parser: Parser::new(schedule.is_client()),
            schedule,
            update_at: RECORDS_PER_KEY,
            has_sent_alert: false,
            peer_has_closed: false,
        })
    }

    /// Seals one record from the front of `sources`, and returns how much it took: 0 at their end.
    ///
    /// The bytes are copied first, as a guest may be changing them, and encrypted while they are
    /// still in the nearest cache.
    pub(super) fn seal(
        &mut self,
        sources: &mut Sources<'_, '_>,
        outgoing: &mut Outgoing,
    ) -> Result<usize, Failure> {
        if self.has_sent_alert {
            return Err(Error::General("it has been closed".into()).into());
        }
        let Some(first) = sources.next(MAX_CONTENT_LEN) else { return Ok(0) };
        if self.sending.records() >= self.update_at {
            let next = self.schedule.next_for_sending()?;
            self.seal_message(record::HANDSHAKE, &record::OWN_KEY_UPDATE, outgoing)?;
            (self.sending, self.update_at) = (next, RECORDS_PER_KEY);
        }
        outgoing.append(|buffer| {
            let (start, mut len, mut next) = (buffer.len(), 0, Some(first));
            buffer.extend([0; HEADER_LEN]);
            while let Some(piece) = next {
                piece.append_to(buffer).map_err(Failure::Memory)?;
                len += piece.len();
                next = sources.next(MAX_CONTENT_LEN - len);
            }
            self.sending.seal(buffer, start, record::DATA)?;
            Ok(len)
        })
    }

    /// Ends the sending direction with `alert`, unless it has ended.
    pub(super) fn close(&mut self, alert: [u8; 2], outgoing: &mut Outgoing) -> Result<(), Error> {
        if std::mem::replace(&mut self.has_sent_alert, true) {
            return Ok(());
        }
        self.seal_message(record::ALERT, &alert, outgoing)
    }

    /// Opens the next record of `incoming`, which then offers its data, if it has any.
    pub(super) fn open(&mut self, incoming: &mut Incoming) -> Result<Opened, Failure> {
        if self.peer_has_closed {
            return Ok(Opened::End);
        }
        let raw = incoming.raw();
        let Some(record_len) = record::complete_len(raw)? else { return Ok(Opened::NeedsInput) };
        let mut data_len = 0;
        match self.parser.parse(self.receiving.open(&mut raw[..record_len])?)? {
            Content::Data { len } => data_len = len,
            Content::KeyUpdate { wants_ours } => {
                self.receiving = self.schedule.next_for_receiving()?;
                if wants_ours {
                    self.update_at = 0;
                }
            }
            Content::CloseNotify => self.peer_has_closed = true,
            Content::FatalAlert { description } => {
                return Err(Error::AlertReceived(description.into()).into());
            }
            Content::Nothing => {}
        }
        incoming.accept(record_len, data_len);
        Ok(Opened::Record)
    }

    fn seal_message(
        &mut self,
        content_type: u8,
        message: &[u8],
        outgoing: &mut Outgoing,
    ) -> Result<(), Error> {
        outgoing.append(|buffer| {
            let start = buffer.len();
            buffer.extend([0; HEADER_LEN].iter().chain(message));
            self.sending.seal(buffer, start, content_type)
        })
    }
}

/// Sources, as they are cut into records.
pub(super) struct Sources<'list, 'a> {
    list: &'list [Source<'a>],
    /// Bytes taken of the first.
    taken: usize,
}

impl<'list, 'a> Sources<'list, 'a> {
    pub(super) fn new(list: &'list [Source<'a>]) -> Self {
        Self { list, taken: 0 }
    }

    /// The next piece, of 1 to `limit` bytes.
    fn next(&mut self, limit: usize) -> Option<Source<'a>> {
        while self.list.first()?.len() == self.taken {
            (self.list, self.taken) = (&self.list[1..], 0);
        }
        let piece = self.list[0].skip(self.taken).take(limit);
        self.taken += piece.len();
        (!piece.is_empty()).then_some(piece)
    }
}
