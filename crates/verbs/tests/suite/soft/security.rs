//! Who gets in, and what the network sees.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use pageferry_iwarp::lane::Join;
use pageferry_verbs::{ConnectionError, Device, Error, KeyFile, Security, SoftConfig};

use super::key_files::STORED;
use super::relay::Mode;
use super::{carry, config, end, failure, loopback, pair, relayed};
use crate::fixture::{PATIENCE, Pair, bytes_at, noise};

const OTHER: &str =
    "pageferry-key-1 ffeeddccbbaa99887766554433221100ffeeddccbbaa99887766554433221100\n";

fn keyed(path: &Path, content: &str) -> SoftConfig {
    let mut options = std::fs::File::options();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)
        .unwrap()
        .write_all(content.as_bytes())
        .unwrap();
    SoftConfig { security: Security::Key(KeyFile::open(path).unwrap()), ..config() }
}

#[test]
fn beyond_loopback_needs_a_key_or_consent() {
    let (device, client) = (Device::soft(config()), end(&config()));
    // The second is an address for documentation, and is refused before any packet is sent.
    let refusals = [
        device.listen("0.0.0.0:0".parse().unwrap()).err(),
        client
            .domain
            .device()
            .connect(&client.queue_pair, "192.0.2.1:1".parse().unwrap(), b"")
            .err(),
    ];
    for refusal in refusals {
        let message = refusal.unwrap().to_string();
        assert!(message.contains("--key") && message.contains("--insecure"), "{message}");
    }
}

#[test]
fn with_a_key_no_stream_shows_anything() {
    let (folder, secret) = (tempfile::tempdir().unwrap(), b"a guest's secret");
    for (config, shows) in [(config(), true), (keyed(&folder.path().join("key"), STORED), false)] {
        let (pair, relay) = relayed(&config);
        carry(&pair, secret);
        carry(&pair, &[&noise(1, 1 << 20)[..], &secret.repeat(4), &vec![0; 1 << 20]].concat());
        for bytes in [&secret[..], &noise(1, 16), b"MPA ID Req", &Join::KEY] {
            assert_eq!(relay.has_seen(bytes), shows);
        }
        pair.dialled.disconnect();
        pair.accepted.wait_ended(PATIENCE).unwrap();
        pair.dialled.wait_ended(PATIENCE).unwrap();
    }
}

#[test]
fn damage_on_the_way_is_caught_before_it_is_placed() {
    let folder = tempfile::tempdir().unwrap();
    for config in [keyed(&folder.path().join("key"), STORED), SoftConfig { crc: true, ..config() }]
    {
        let (Pair { client, server, accepted, .. }, relay) = &relayed(&config);
        let (near, far) = (client.region(&vec![0xf0; 1 << 20]), server.blank(1 << 20));
        relay.set_all(Mode::Damage);
        client.queue_pair.write(0, near.whole(), far.remote(0)).unwrap();
        assert!(matches!(
            failure(accepted),
            ConnectionError::Security(_) | ConnectionError::Protocol(_)
        ));
        assert!(bytes_at(&far, 0..1 << 20).iter().all(|byte| [0, 0xf0].contains(byte)));
    }
}

#[test]
fn each_mismatch_of_keys_has_its_message_and_never_reaches_the_program() {
    let folder = tempfile::tempdir().unwrap();
    let with = |name, content: &str| keyed(&folder.path().join(name), content);
    for (client, server, cause) in [
        (with("a", STORED), with("b", OTHER), "the peer's key is not in this host's"),
        (
            with("c", &[OTHER, STORED].concat()),
            with("a", STORED),
            "this host's key is not in the peer's",
        ),
        (with("a", STORED), config(), "this end has a key, but the peer has none"),
        (config(), with("a", STORED), "the peer has a key, but this end has none"),
    ] {
        let (client, listener) = (end(&client), Device::soft(server).listen(loopback()).unwrap());
        let dialled =
            client.domain.device().connect(&client.queue_pair, listener.local_addr(), b"").unwrap();
        let message = dialled.wait_established().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        assert!(matches!(listener.next(Duration::ZERO), Err(Error::TimedOut(_))));
    }
}

#[test]
fn a_key_is_replaced_host_by_host_without_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a", "b"].map(|name| folder.path().join(name));
    let [first, second] = paths.each_ref().map(|path| keyed(path, STORED));
    for content in [&[STORED, OTHER].concat(), &[OTHER, STORED].concat(), OTHER] {
        for path in &paths {
            keyed(path, content);
            carry(&pair(&first, &second), b"there");
            carry(&pair(&second, &first), b"back");
        }
    }
}

#[test]
fn a_key_saved_on_windows_or_annotated_is_the_same_key() {
    let folder = tempfile::tempdir().unwrap();
    let digits = STORED[16..].trim().to_uppercase();
    let edited = format!("\u{feff}# rack 4\r\n\r\n  pageferry-key-1\t{digits}  # since May\r\n");
    carry(
        &pair(&keyed(&folder.path().join("a"), STORED), &keyed(&folder.path().join("b"), &edited)),
        b"same",
    );
}

#[test]
fn a_thousand_strangers_neither_reach_the_program_nor_keep_its_peer_out() {
    super::process::allow_many_descriptors();
    let folder = tempfile::tempdir().unwrap();
    for config in [config(), keyed(&folder.path().join("key"), STORED)] {
        let mut strangers = Vec::new();
        let pair = Pair::through(end(&config), end(&config), loopback(), |addr| {
            let openings: [&[u8]; 4] = [
                b"GET / HTTP/1.1\r\n\r\n",
                b"MPA ID Req",
                b"\x16\x03\x01",
                &Join::encode([0; 16], 0),
            ];
            for index in 0..1040 {
                let mut stranger = TcpStream::connect(addr).unwrap();
                stranger.write_all(if index < 40 { openings[index % 4] } else { b"" }).unwrap();
                strangers.push(stranger);
            }
            addr
        });
        carry(&pair, &noise(1, 1 << 20));
        // Those turned away, a lane without its secret among them, find their socket closed.
        for stranger in [3, 40] {
            strangers[stranger].set_read_timeout(Some(PATIENCE)).unwrap();
            let end = strangers[stranger].read(&mut [0]).map_err(|error| error.kind());
            assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
        }
    }
}
