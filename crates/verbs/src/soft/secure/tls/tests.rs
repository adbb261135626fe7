//! Our end against plain rustls, in both roles.

use std::io::{Read, Write};
use std::net::Shutdown;

use pageferry_memory::{FileAccess, Memory};
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::crypto::cipher::{MessageEncrypter, OutboundPlainMessage};
use rustls::server::ServerSessionMemoryCache;
use rustls::{
    ClientConnection, Connection, ConnectionTrafficSecrets, ContentType, ProtocolVersion,
    ServerConnection,
};
use socket2::{Domain, Type};

use super::super::record::{ALERT, DATA, HANDSHAKE, MAX_CONTENT_LEN};
use super::super::session::RECORDS_PER_KEY;
use super::*;

const ROLES: [bool; 2] = [true, false];

struct Ours {
    tls: Tls,
    socket: Socket,
}

impl Ours {
    fn send(&mut self, sources: &[Source<'_>]) -> Outcome<Option<usize>> {
        self.tls.send(&self.socket, sources)
    }

    /// Also checks that nothing is stored beyond the count, or at all on a failure.
    fn receive(&mut self, len: usize) -> Outcome<Option<Vec<u8>>> {
        let mut room = vec![0xee; len];
        let (front, back) = room.split_at_mut(len / 3);
        let got = self.tls.receive(&self.socket, &mut [front.into(), back.into()]);
        let count = got.clone().ok().flatten().unwrap_or(0);
        assert!(room.drain(count..).all(|byte| byte == 0xee));
        Ok(got?.map(|_| room))
    }

    fn failure(&mut self) -> String {
        self.receive(1 << 16).unwrap_err().error.to_string()
    }
}

struct Peer {
    rustls: Connection,
    socket: Socket,
}

impl Peer {
    /// The records that it wants to send.
    fn output(&mut self) -> Vec<u8> {
        let mut wire = Vec::new();
        while self.rustls.wants_write() {
            self.rustls.write_tls(&mut wire).unwrap();
        }
        wire
    }

    fn seal(&mut self, data: &[u8]) -> Vec<u8> {
        self.rustls.writer().write_all(data).unwrap();
        self.output()
    }

    fn send(&mut self, data: &[u8]) {
        let wire = self.seal(data);
        self.socket.write_all(&wire).unwrap();
    }

    fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let mut data = Vec::new();
        while self.rustls.read_tls(&mut self.socket).is_ok_and(|len| len > 0) {
            self.rustls.process_new_packets()?;
            let _would_block = self.rustls.reader().read_to_end(&mut data);
        }
        Ok(data)
    }

    /// For records that rustls would not send.
    fn into_forger(self) -> Forger {
        let (sequence, secrets) = self.rustls.dangerous_extract_secrets().unwrap().tx;
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else { unreachable!() };
        let cipher = TLS13_AES_128_GCM_SHA256.tls13().unwrap().aead_alg.encrypter(key, iv);
        Forger { cipher, sequence, socket: self.socket }
    }
}

struct Forger {
    cipher: Box<dyn MessageEncrypter>,
    sequence: u64,
    socket: Socket,
}

impl Forger {
    fn send(&mut self, content: &[u8], content_type: u8, padding: usize) {
        let plain = [content, &[content_type], &vec![0; padding]].concat();
        let (&last, rest) = plain.split_last().unwrap();
        let (typ, version) = (ContentType::from(last), ProtocolVersion::TLSv1_2);
        let message = OutboundPlainMessage { typ, version, payload: rest.into() };
        let record = self.cipher.encrypt(message, self.sequence).unwrap().encode();
        self.sequence += 1;
        self.socket.write_all(&record).unwrap();
    }
}

/// The peer cuts its messages into records of `fragment_len`, and as a server sends tickets.
fn start(is_client: bool, fragment_len: Option<usize>) -> (Ours, Peer) {
    let folder = tempfile::tempdir().unwrap();
    let key = KeyFile::generate(folder.path().join("key")).unwrap();
    // Rustls's own cryptography, as in the release, and so a check of ours.
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let identity = Identity::new(provider, &key.read().unwrap()).unwrap();
    let mut rustls: Connection = if is_client {
        let mut config = identity.server().unwrap();
        config.max_fragment_size = fragment_len;
        (config.session_storage, config.send_tls13_tickets) = (ServerSessionMemoryCache::new(4), 2);
        ServerConnection::new(config.into()).unwrap().into()
    } else {
        let mut config = identity.client().unwrap();
        config.max_fragment_size = fragment_len;
        ClientConnection::new(config.into(), Identity::server_name()).unwrap().into()
    };
    rustls.set_buffer_limit(None);
    let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    (Ours { tls: Tls::new(&key, is_client).unwrap(), socket: near }, Peer { rustls, socket: far })
}

#[test]
fn a_handshake_record_of_any_length_is_refused_without_a_panic() {
    use rustls::crypto::cipher::{InboundOpaqueMessage, Tls13AeadAlgorithm};
    for len in [0, 16, 17, MAX_CONTENT_LEN + 17, MAX_CONTENT_LEN + 18, MAX_CONTENT_LEN + 2048] {
        let ((mut ours, mut peer), mut bytes) = (start(true, None), vec![0; len]);
        shake_hands(&mut ours, &mut peer, 1 << 16);
        let secrets = peer.rustls.dangerous_extract_secrets().unwrap().tx.1;
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else { unreachable!() };
        let (typ, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
        let mut cipher = super::super::cipher::Aes128Gcm.decrypter(key, iv);
        let refusal = cipher.decrypt(InboundOpaqueMessage::new(typ, version, &mut bytes), 0);
        assert_eq!(refusal.err(), Some(Error::DecryptError));
    }
}

/// The peer's bytes arrive in pieces of `piece_len`. Returns those behind the handshake.
fn shake_hands(ours: &mut Ours, peer: &mut Peer, piece_len: usize) -> Vec<u8> {
    for _flight in 0..3 {
        if ours.tls.shake_hands(&ours.socket).unwrap().is_some() {
            peer.receive().unwrap();
            assert!(!peer.rustls.is_handshaking());
            return peer.output();
        }
        peer.receive().unwrap();
        for piece in peer.output().chunks(piece_len) {
            peer.socket.write_all(piece).unwrap();
            ours.tls.shake_hands(&ours.socket).unwrap();
        }
    }
    panic!("the handshake does not end");
}

fn connect(is_client: bool) -> (Ours, Peer) {
    let (mut ours, mut peer) = start(is_client, None);
    let tickets = shake_hands(&mut ours, &mut peer, usize::MAX);
    assert_eq!(!tickets.is_empty(), is_client);
    peer.socket.write_all(&tickets).unwrap();
    (ours, peer)
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_seals_nothing_under_its_parents_nonces() {
    let (mut ours, mut peer) = connect(true);
    // SAFETY: glibc's allocator survives a fork, and the child leaves without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(ours.send(&[b"child"[..].into()]).is_ok().into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &raw mut status, 0), status), (child, 0));
    }
    ours.send(&[b"parent"[..].into()]).unwrap();
    assert_eq!(peer.receive().unwrap(), b"parent");
}

#[test]
fn any_length_goes_both_ways_through_a_full_socket_and_leaves_no_buffer() {
    let lens = [1, MAX_CONTENT_LEN - 1, MAX_CONTENT_LEN, MAX_CONTENT_LEN + 1, 3 << 20];
    for (mut ours, mut peer) in ROLES.map(connect) {
        // Zeros at the end of data must not be taken for padding.
        for data in lens.into_iter().flat_map(|len| [noise(len), vec![0; len]]) {
            let (mut rest, mut arrived) = (&data[..], Vec::new());
            while arrived.len() < data.len() {
                let (front, back) = rest.split_at(rest.len().min(5000));
                let sources = [front, &[], back].map(Source::from);
                match ours.send(&sources).unwrap() {
                    Some(taken @ 1..) => rest = &rest[taken..],
                    _ => arrived.extend(peer.receive().unwrap()),
                }
            }
            assert!(arrived == data);

            let mut arrived: Vec<u8> = Vec::new();
            for piece in peer.seal(&data).chunks(50_001) {
                peer.socket.write_all(piece).unwrap();
                while let Some(part) = ours.receive(7001).unwrap() {
                    arrived.extend(&part);
                    assert!(part.len() == 7001 || ours.receive(1).unwrap().is_none());
                }
            }
            assert!(arrived == data);
            assert_eq!(ours.tls.incoming.capacity() + ours.tls.outgoing.capacity(), 0);
        }
    }
}

#[test]
fn messages_may_be_cut_into_records_and_records_into_bytes() {
    for is_client in ROLES {
        for piece_len in [1, 100, usize::MAX] {
            let (mut ours, mut peer) = start(is_client, Some(32));
            let tickets = shake_hands(&mut ours, &mut peer, piece_len);
            let mut arrived = Vec::new();
            for piece in [tickets, peer.seal(&noise(100))].concat().chunks(piece_len) {
                peer.socket.write_all(piece).unwrap();
                arrived.extend(ours.receive(100).unwrap().unwrap_or_default());
            }
            assert_eq!(arrived, noise(100));
        }
    }
}

#[test]
fn data_right_behind_the_handshake_is_kept() {
    let (mut ours, mut peer) = start(false, None);
    peer.send(b"");
    assert_eq!(ours.tls.shake_hands(&ours.socket).unwrap(), None);
    peer.receive().unwrap();
    peer.send(&noise(40_000));
    assert_eq!(ours.tls.shake_hands(&ours.socket).unwrap(), Some(()));
    assert_eq!(ours.receive(50_000).unwrap().unwrap(), noise(40_000));
}

#[test]
fn a_handshake_with_nonsense_or_without_end_is_refused_with_little_kept() {
    let endless_hello =
        [&b"\x16\x03\x01\x00\x04\x01\x00\xff\x00"[..], &b"\x16\x03\x01\x00\x01a".repeat(6000)];
    for input in [b"\x16\xff\xff\x30\x00".to_vec(), endless_hello.concat()] {
        let (mut ours, mut peer) = start(false, None);
        peer.socket.write_all(&input).unwrap();
        let fault = ours.tls.shake_hands(&ours.socket).unwrap_err();
        assert!(matches!(fault.error, ConnectionError::Security(_)));
        assert!(ours.send(&[b"secret"[..].into()]).is_err());
    }
}

#[test]
fn keys_are_updated_at_the_limit_and_on_request() {
    assert!(
        RECORDS_PER_KEY < TLS13_AES_128_GCM_SHA256.tls13().unwrap().common.confidentiality_limit
    );
    for (mut ours, mut peer) in ROLES.map(connect) {
        let data = noise(5 * MAX_CONTENT_LEN);
        for _ in 0..3 {
            peer.rustls.refresh_traffic_keys().unwrap();
            peer.send(b"new key");
            assert_eq!(ours.receive(100).unwrap().unwrap(), b"new key");
            ours.send(&[b"reply"[..].into()]).unwrap();
            assert_eq!(peer.receive().unwrap(), b"reply");
        }
        ours.tls.session.as_mut().unwrap().update_at = 4;
        ours.send(&[data[..].into()]).unwrap();
        assert!(peer.receive().unwrap() == data);
        // The last reply and three of these records had the key before.
        assert_eq!(peer.rustls.dangerous_extract_secrets().unwrap().rx.0, 2);
        assert_eq!(ours.tls.session.as_mut().unwrap().update_at, RECORDS_PER_KEY);
    }
}

#[test]
fn each_direction_closes_by_itself() {
    for (mut ours, mut peer) in ROLES.map(connect) {
        peer.rustls.writer().write_all(b"last").unwrap();
        peer.rustls.send_close_notify();
        peer.send(b"");
        peer.socket.write_all(b"what follows is ignored").unwrap();
        assert_eq!(ours.receive(100).unwrap().unwrap(), b"last");
        assert_eq!(ours.receive(100).unwrap().unwrap(), b"");

        ours.send(&[b"reply"[..].into()]).unwrap();
        ours.tls.finish(&ours.socket).unwrap().unwrap();
        assert!(ours.send(&[b"late"[..].into()]).is_err());
        assert_eq!(peer.receive().unwrap(), b"reply");
        assert_eq!(peer.rustls.reader().read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn an_end_without_close_notify_is_a_cut() {
    for kept in [0, 3, 5, 20, 25] {
        let (mut ours, mut peer) = connect(false);
        let record = peer.seal(b"data");
        peer.socket.write_all(&record[..kept]).unwrap();
        peer.socket.shutdown(Shutdown::Write).unwrap();
        assert!(matches!(ours.receive(4).unwrap_err().error, ConnectionError::Lost { .. }));
    }
}

#[test]
fn damage_to_any_byte_places_nothing_is_told_to_the_peer_and_is_final() {
    for at in 0..26 {
        let (mut ours, mut peer) = connect(at % 2 == 0);
        let mut wire = [peer.seal(b"data"), peer.seal(&[0; 40_000])].concat();
        wire[at] ^= 0x80;
        peer.socket.write_all(&wire).unwrap();
        for _ in 0..2 {
            assert!(ours.failure().contains("damaged"));
        }
        assert!(ours.send(&[b"more"[..].into()]).is_err());
        let alert = match at {
            3 => AlertDescription::RecordOverflow,
            _ => AlertDescription::BadRecordMac,
        };
        assert_eq!(peer.receive(), Err(Error::AlertReceived(alert)));
    }
}

#[test]
fn a_record_is_accepted_only_once() {
    let (mut ours, mut peer) = connect(false);
    let record = peer.seal(b"data");
    peer.socket.write_all(&record.repeat(2)).unwrap();
    assert_eq!(ours.receive(4).unwrap().unwrap(), b"data");
    assert!(ours.failure().contains("damaged"));
}

#[test]
fn an_alert_of_the_peer_is_reported() {
    let (mut ours, mut peer) = connect(true);
    ours.socket.write_all(&[&b"\x17\x03\x03\x00\x20"[..], &[0; 32]].concat()).unwrap();
    assert_eq!(peer.receive(), Err(Error::DecryptError));
    peer.send(b"");
    assert!(ours.failure().contains("BadRecordMac"));
}

#[test]
fn padding_and_records_without_data_are_skipped() {
    let (mut ours, peer) = connect(false);
    let mut forger = peer.into_forger();
    forger.send(b"a\0", DATA, 1);
    forger.send(b"", DATA, 0);
    forger.send(b"", DATA, MAX_CONTENT_LEN);
    forger.send(&[1, 90], ALERT, 7);
    forger.send(b"b", DATA, MAX_CONTENT_LEN - 1);
    assert_eq!(ours.receive(100).unwrap().unwrap(), b"a\0b");
}

#[test]
fn records_that_verify_but_break_the_rules_end_the_session() {
    /// Content, type and padding.
    type Record<'a> = (&'a [u8], u8, usize);
    let cases: [(&[Record<'_>], &str); 12] = [
        (&[(&[1; MAX_CONTENT_LEN + 1], DATA, 0)], "damaged"),
        (&[(b"a", DATA, MAX_CONTENT_LEN)], "damaged"),
        (&[(b"", 0, 9)], "unexpected"),
        (&[(&[1], 20, 0)], "unexpected"),
        (&[(b"", HANDSHAKE, 0)], "unexpected"),
        (&[(&[4, 0, 0, 1, 0], HANDSHAKE, 0)], "unexpected"),
        (&[(&[24, 0, 0, 1, 0, 24], HANDSHAKE, 0)], "unexpected"),
        (&[(&[24, 0], HANDSHAKE, 0), (b"a", DATA, 0)], "unexpected"),
        (&[(&[24, 0, 0, 1, 2], HANDSHAKE, 0)], "malformed"),
        (&[(&[24, 0, 0, 2, 0, 0], HANDSHAKE, 0)], "malformed"),
        (&[(&[1, 0, 0], ALERT, 0)], "malformed"),
        // The key has changed, in a message of two records, but the forger keeps its old one.
        (&[(&[24, 0], HANDSHAKE, 0), (&[0, 1, 0], HANDSHAKE, 3), (b"a", DATA, 0)], "damaged"),
    ];
    for (records, cause) in cases {
        let (mut ours, peer) = connect(false);
        let mut forger = peer.into_forger();
        records.iter().for_each(|&(content, kind, padding)| forger.send(content, kind, padding));
        let message = ours.failure();
        assert!(message.contains(cause), "{records:?}: {message}");
    }
}

#[test]
fn an_endless_run_of_empty_records_is_refused() {
    let (mut ours, peer) = connect(false);
    let mut forger = peer.into_forger();
    let refused = (0..1000).find_map(|_| {
        forger.send(b"", DATA, 0);
        ours.receive(1).err()
    });
    assert!(refused.unwrap().error.to_string().contains("unexpected"));
}

#[test]
fn a_source_that_cannot_be_read_sends_no_part_of_its_record() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(1 << 16).unwrap();
    let memory = Memory::map_file(&file, 0, 1 << 16, FileAccess::Shared).unwrap();
    file.set_len(0).unwrap();
    let lost = memory.sources(0, 1 << 16).unwrap().next().unwrap();

    let (mut ours, mut peer) = connect(false);
    let data = noise(MAX_CONTENT_LEN + 10);
    assert_eq!(ours.send(&[data[..].into(), lost]).unwrap(), Some(MAX_CONTENT_LEN));
    assert!(ours.send(&[data[MAX_CONTENT_LEN..].into(), lost]).unwrap_err().tell.is_some());
    ours.send(&[b"why"[..].into()]).unwrap();
    assert!(peer.receive().unwrap() == [&data[..MAX_CONTENT_LEN], b"why"].concat());
}
