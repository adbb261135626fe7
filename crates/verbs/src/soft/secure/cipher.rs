//! AES-GCM on whole records, in place, for one direction under one key.

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::{ConnectionTrafficSecrets, Error};
use zeroize::Zeroizing;

use super::record::{self, HEADER_LEN, Refusal, TAG_LEN};

/// AWS-LC wipes the key when it is dropped.
pub(super) struct Cipher {
    key: LessSafeKey,
    iv: Zeroizing<[u8; NONCE_LEN]>,
    /// The number of the next record. Each is used once, which keeps nonces unique.
    sequence: u64,
}

impl Cipher {
    pub(super) fn new((sequence, secrets): (u64, ConnectionTrafficSecrets)) -> Result<Self, Error> {
        let unusable = || Error::General("the session's key is not for AES-128-GCM".into());
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = &secrets else {
            return Err(unusable());
        };
        let key = UnboundKey::new(&AES_128_GCM, key.as_ref()).map_err(|_| unusable())?;
        let iv = Zeroizing::new(iv.as_ref().try_into().map_err(|_| unusable())?);
        Ok(Self { key: LessSafeKey::new(key), iv, sequence })
    }

    /// How many records it has sealed or opened.
    pub(super) fn records(&self) -> u64 {
        self.sequence
    }

    /// Makes a record of `buffer[start..]`, which is room for a header and then the content.
    pub(super) fn seal(
        &mut self,
        buffer: &mut Vec<u8>,
        start: usize,
        content_type: u8,
    ) -> Result<(), Error> {
        let header = record::header(buffer.len() - start - HEADER_LEN);
        buffer.push(content_type);
        let (room, plain) = buffer[start..].split_at_mut(HEADER_LEN);
        room.copy_from_slice(&header);
        let nonce = self.next_nonce();
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), plain);
        buffer.extend_from_slice(tag.map_err(|_| Error::EncryptError)?.as_ref());
        Ok(())
    }

    /// Verifies `record`, and returns what it has decrypted behind the header.
    pub(super) fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<&'a [u8], Refusal> {
        let (header, rest) =
            record.split_first_chunk_mut::<HEADER_LEN>().ok_or(Refusal::Damaged)?;
        let (body, tag) = rest.split_last_chunk_mut::<TAG_LEN>().ok_or(Refusal::Damaged)?;
        let nonce = self.next_nonce();
        match self.key.open_in_place_separate_tag(nonce, Aad::from(header), tag, body) {
            Ok(plain) => Ok(plain),
            Err(_) => Err(Refusal::Damaged),
        }
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = *self.iv;
        for (byte, count) in nonce.iter_mut().rev().zip(self.sequence.to_le_bytes()) {
            *byte ^= count;
        }
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}
