//! AES-GCM on whole records, in place, for one direction under one key.

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use pageferry_memory::PerProcess;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
    OutboundOpaqueMessage, OutboundPlainMessage, Tls13AeadAlgorithm, UnsupportedOperationError,
};
use rustls::{ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion};
use zeroize::Zeroizing;

use super::record::{self, HEADER_LEN, MAX_CONTENT_LEN, Refusal, TAG_LEN};

/// Its address tells a forked child from its parent.
static PROCESS: PerProcess<u8> = PerProcess::new();

/// AWS-LC wipes the key when it is dropped.
pub(super) struct Cipher {
    key: LessSafeKey,
    iv: Zeroizing<[u8; NONCE_LEN]>,
    /// The number of the next record. Each is used once, which keeps nonces unique.
    sequence: u64,
    /// Only this process may seal. A forked child would use the nonces that its parent uses next.
    process: &'static u8,
}

impl Cipher {
    pub(super) fn new((sequence, secrets): (u64, ConnectionTrafficSecrets)) -> Result<Self, Error> {
        let unusable = || Error::General("the session's key is not for AES-128-GCM".into());
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = &secrets else {
            return Err(unusable());
        };
        let key = UnboundKey::new(&AES_128_GCM, key.as_ref()).map_err(|_| unusable())?;
        let iv = Zeroizing::new(iv.as_ref().try_into().map_err(|_| unusable())?);
        Ok(Self { key: LessSafeKey::new(key), iv, sequence, process: PROCESS.get() })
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
        if !std::ptr::eq(self.process, PROCESS.get()) {
            return Err(Error::General("it belongs to the process that forked this one".into()));
        }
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

/// The cipher as rustls uses it, for the few records of the handshake.
pub(super) struct Aes128Gcm;

struct ForHandshake(Result<Cipher, Error>);

impl ForHandshake {
    fn new(key: AeadKey, iv: Iv) -> Box<Self> {
        Box::new(Self(Cipher::new((0, ConnectionTrafficSecrets::Aes128Gcm { key, iv }))))
    }

    fn at(&mut self, sequence: u64) -> Result<&mut Cipher, Error> {
        let cipher = self.0.as_mut().map_err(|error| error.clone())?;
        cipher.sequence = sequence;
        Ok(cipher)
    }
}

impl Tls13AeadAlgorithm for Aes128Gcm {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        ForHandshake::new(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        ForHandshake::new(key, iv)
    }

    fn key_len(&self) -> usize {
        AES_128_GCM.key_len()
    }

    fn extract_keys(
        &self,
        key: AeadKey,
        iv: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Ok(ConnectionTrafficSecrets::Aes128Gcm { key, iv })
    }
}

impl MessageEncrypter for ForHandshake {
    fn encrypt(
        &mut self,
        message: OutboundPlainMessage<'_>,
        sequence: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let mut record = vec![0; HEADER_LEN];
        message.payload.copy_to_vec(&mut record);
        self.at(sequence)?.seal(&mut record, 0, message.typ.into())?;
        let (outer_type, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
        Ok(OutboundOpaqueMessage::new(outer_type, version, record[HEADER_LEN..].into()))
    }

    fn encrypted_payload_len(&self, content_len: usize) -> usize {
        content_len + 1 + TAG_LEN
    }
}

impl MessageDecrypter for ForHandshake {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let content_len = message.payload.len().checked_sub(1 + TAG_LEN);
        let content_len = content_len.filter(|&len| len <= MAX_CONTENT_LEN);
        let header = record::header(content_len.ok_or(Error::DecryptError)?);
        let mut record = [&header[..], &message.payload].concat();
        let plain = self.at(sequence)?.open(&mut record).or(Err(Error::DecryptError))?;
        message.payload.truncate(plain.len());
        message.payload.copy_from_slice(plain);
        message.into_tls13_unpadded_message()
    }
}
