//! Key files as people make, copy and damage them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use pageferry_verbs::{KeyError, KeyFile, Keyring};

/// Format 1. It must open in every later release.
pub(super) const STORED: &str =
    "pageferry-key-1 000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\n";

#[test]
fn a_new_key_is_private_random_and_never_overwrites() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] =
        ["a", "b"].map(|name| KeyFile::generate(folder.path().join(name)).unwrap());
    let text = fs::read(first.path()).unwrap();
    assert_eq!(fs::metadata(first.path()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_ne!(text, fs::read(second.path()).unwrap());
    assert!(matches!(KeyFile::generate(first.path()), Err(KeyError::Exists { .. })));
    assert_eq!(text, fs::read(first.path()).unwrap());
}

#[test]
fn only_owner_and_group_may_read_it() {
    let folder = tempfile::tempdir().unwrap();
    let key = KeyFile::generate(folder.path().join("key")).unwrap();
    for (mode, opens) in
        [(0o400, true), (0o640, true), (0o644, false), (0o660, false), (0o602, false)]
    {
        fs::set_permissions(key.path(), Permissions::from_mode(mode)).unwrap();
        match KeyFile::open(key.path()) {
            Ok(_) => assert!(opens),
            Err(error) => assert!(!opens && error.to_string().contains("chmod 600"), "{error}"),
        }
    }
    assert!(matches!(KeyFile::open(folder.path()), Err(KeyError::Invalid { .. })));
}

#[test]
fn damage_is_named_without_showing_the_key() {
    let utf16: Vec<u8> =
        "\u{feff}".encode_utf16().chain(STORED.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for (content, cause) in [
        (b"# nothing\n".to_vec(), "no key"),
        (STORED.as_bytes()[..70].to_vec(), "line 1 does not hold exactly 64"),
        (format!("{}{STORED}", STORED.trim()).into(), "line 1 does not hold exactly 64"),
        (format!("\n{}", &STORED[16..]).into(), "line 2 does not start with"),
        (STORED.replace("key-1", "key-2").into(), "upgrade"),
        (STORED.repeat(17).into(), "17 keys"),
        (utf16, "UTF-8"),
    ] {
        let message = Keyring::parse(&content).unwrap_err();
        assert!(message.contains(cause) && !message.contains("0405060708"), "{message}");
    }
}
