//! What a TLS 1.3 peer may send once the handshake is over (RFC 8446, sections 4.6, 5 and 6).
//!
//! ```text
//! | 23 | 3 3 | length (2) | content | type | zeros | tag (16) |
//! |<------- header ------>|<----- encrypted ------>|
//! ```
//!
//! It has no cryptography and uses only `std`, so that the fuzzers can include it.

pub(super) const HEADER_LEN: usize = 5;
pub(super) const TAG_LEN: usize = 16;
/// The most content in a record, with its padding.
pub(super) const MAX_CONTENT_LEN: usize = 1 << 14;
/// What a record without padding adds to its content.
pub(super) const OVERHEAD: usize = HEADER_LEN + 1 + TAG_LEN;

pub(super) const ALERT: u8 = 21;
pub(super) const HANDSHAKE: u8 = 22;
pub(super) const DATA: u8 = 23;

const WARNING: u8 = 1;
const FATAL: u8 = 2;
const USER_CANCELED: u8 = 90;
const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

pub(super) const CLOSE_NOTIFY: [u8; 2] = [WARNING, 0];
/// A KeyUpdate that asks for none in return.
pub(super) const OWN_KEY_UPDATE: [u8; 5] = [KEY_UPDATE, 0, 0, 1, 0];

/// The most records in a row without data. An endless run would keep a reader from returning.
const MAX_DATALESS_RECORDS: usize = 256;

/// Why a record ends the session, with the number of its alert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// It does not verify.
    Damaged = 20,
    Oversized = 22,
    Unexpected = 10,
    Malformed = 50,
}

impl Refusal {
    /// The alert that tells the peer.
    pub(super) fn alert(self) -> [u8; 2] {
        [FATAL, self as u8]
    }
}

/// The header of a record without padding.
pub(super) fn header(content_len: usize) -> [u8; HEADER_LEN] {
    assert!(content_len <= MAX_CONTENT_LEN);
    let [.., high, low] = (content_len + OVERHEAD - HEADER_LEN).to_be_bytes();
    [DATA, 3, 3, high, low]
}

/// The length, header included, that the record at the start of `bytes` claims to have.
pub(super) fn claimed_len(bytes: &[u8]) -> Option<usize> {
    let &[.., high, low] = bytes.first_chunk::<HEADER_LEN>()?;
    Some(HEADER_LEN + usize::from(u16::from_be_bytes([high, low])))
}

/// The length of the encrypted record at the start of `bytes`, once all of it is there.
pub(super) fn complete_len(bytes: &[u8]) -> Result<Option<usize>, Refusal> {
    match claimed_len(bytes) {
        None => Ok(None),
        Some(len) if bytes[0] != DATA || len < OVERHEAD => Err(Refusal::Damaged),
        Some(len) if len > MAX_CONTENT_LEN + OVERHEAD => Err(Refusal::Oversized),
        Some(len) => Ok((len <= bytes.len()).then_some(len)),
    }
}

/// What a record means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    /// Its first `len` bytes, at least one, are data.
    Data {
        len: usize,
    },
    /// The next record has the peer's next key.
    KeyUpdate {
        wants_ours: bool,
    },
    CloseNotify,
    FatalAlert {
        description: u8,
    },
    Nothing,
}

/// Reads decrypted records in their order.
pub(super) struct Parser {
    /// Only a client may be sent session tickets. It skips them, as no session is resumed.
    is_client: bool,
    /// The start of a handshake message that goes on in the next record; under 5 bytes.
    message: Vec<u8>,
    ticket_bytes_left: usize,
    dataless_records: usize,
}

impl Parser {
    pub(super) fn new(is_client: bool) -> Self {
        Self { is_client, message: Vec::new(), ticket_bytes_left: 0, dataless_records: 0 }
    }

    /// `plain` is all that was encrypted: content, type and padding.
    pub(super) fn parse(&mut self, plain: &[u8]) -> Result<Content, Refusal> {
        let len = plain.iter().rposition(|&byte| byte != 0).ok_or(Refusal::Unexpected)?;
        let within_message = !self.message.is_empty() || self.ticket_bytes_left > 0;
        let content = match (plain[len], &plain[..len]) {
            (HANDSHAKE, fragment @ [_, ..]) => self.handshake(fragment)?,
            _ if within_message => return Err(Refusal::Unexpected),
            (DATA, []) | (ALERT, [WARNING, USER_CANCELED]) => Content::Nothing,
            (DATA, _) => {
                self.dataless_records = 0;
                return Ok(Content::Data { len });
            }
            (ALERT, [WARNING | FATAL, 0]) => Content::CloseNotify,
            (ALERT, &[_, description]) => Content::FatalAlert { description },
            (ALERT, _) => return Err(Refusal::Malformed),
            _ => return Err(Refusal::Unexpected),
        };
        self.dataless_records += 1;
        if self.dataless_records > MAX_DATALESS_RECORDS {
            return Err(Refusal::Unexpected);
        }
        Ok(content)
    }

    /// Messages may share a record, or span several.
    fn handshake(&mut self, mut fragment: &[u8]) -> Result<Content, Refusal> {
        loop {
            let skipped = self.ticket_bytes_left.min(fragment.len());
            self.ticket_bytes_left -= skipped;
            let [byte, rest @ ..] = &fragment[skipped..] else { return Ok(Content::Nothing) };
            fragment = rest;
            self.message.push(*byte);
            match self.message[..] {
                [_] | [_, _] | [_, _, _] | [KEY_UPDATE, 0, 0, 1] => {}
                [NEW_SESSION_TICKET, high, middle, low] if self.is_client => {
                    self.ticket_bytes_left = u32::from_be_bytes([0, high, middle, low]) as usize;
                    self.message.clear();
                }
                // What follows a change of keys must be under the new key.
                [KEY_UPDATE, 0, 0, 1, _] if !rest.is_empty() => return Err(Refusal::Unexpected),
                [KEY_UPDATE, 0, 0, 1, request @ (0 | 1)] => {
                    self.message.clear();
                    return Ok(Content::KeyUpdate { wants_ours: request == 1 });
                }
                [KEY_UPDATE, ..] => return Err(Refusal::Malformed),
                _ => return Err(Refusal::Unexpected),
            }
        }
    }
}
