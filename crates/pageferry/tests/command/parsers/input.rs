//! What people type, and what QEMU's monitor answers.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use pageferry_lab::Mix;
use pageferry_qemu::migrate::parse_ram_blocks;
use pageferry_qemu::qmp::Message;
use pageferry_relay::{Peers, Ports, Status};
use pageferry_units::input::{self, Address, QmpAddress};
use pageferry_verbs::Policy;
use pageferry_verbs::memory::Pages;

use super::{Parser, text, texts};

pub(super) const PARSERS: &[Parser] = &[
    Parser { check: size, seeds: || texts(&["2G", "1.5 GiB", " 2048mb\r\n", "1e3", "4096"]) },
    Parser { check: rate, seeds: || texts(&["10gbit", "1.25 GB/s", "200MiB/sec", "1 Gbps"]) },
    Parser { check: duration, seeds: || texts(&["500ms", "1.5 s", "1h 30min", "7µs"]) },
    Parser { check: address, seeds: || texts(&["a.b:44", "rdma://[fe80::1%eth0]:1/", "::1"]) },
    Parser {
        check: monitor,
        seeds: || texts(&["/run/a:1", "unix:vm,server=on", "tcp:[::1]:4", "ssh://me@host:22/vm"]),
    },
    Parser { check: mix, seeds: || texts(&["1:1:1", "0 : 65535 : 0"]) },
    Parser { check: |bytes| reprint::<Pages>(bytes).map(drop), seeds: || texts(&["2 MiB", "THP"]) },
    Parser { check: |bytes| reprint::<Policy>(bytes).map(drop), seeds: || texts(&["On_Demand"]) },
    Parser { check: |bytes| reprint::<Ports>(bytes).map(drop), seeds: || texts(&["1-65535", "7"]) },
    Parser { check: |bytes| reprint::<Peers>(bytes).map(drop), seeds: || texts(PEERS) },
    Parser { check: relay_status, seeds: || texts(RELAY_STATUSES) },
    Parser { check: qmp, seeds: || texts(QMP) },
    Parser { check: ram_blocks, seeds: || texts(&[RAM_BLOCKS]) },
];

const PEERS: &[&str] = &["All", "none", "10.0.0.7/24, fd00::2", "::ffff:1.2.3.4"];
const RELAY_STATUSES: &[&str] = &[
    "pageferry-relay 0.1.0 7477 auto keyed 49152-49215 all\n",
    "pageferry-relay 0.2.0 1024 nic clear 5 10.0.0.0/8,fd00::/64 later\n",
];
const QMP: &[&str] = &[
    r#"{"QMP": {"version": {"qemu": {"minor": 2, "major": 7}}, "capabilities": ["oob"]}}"#,
    r#"{"return": {"status": "active", "ram": {"total": 1.5e9}}, "id": 7}"#,
    r#"{"error": {"class": "GenericError", "desc": "no \u00b5"}, "id": 8}"#,
    r#"{"timestamp": {"seconds": 1, "microseconds": 2}, "event": "STOP", "data": null}"#,
];
const RAM_BLOCKS: &str = "Block Name PSize Offset Used Total\r\n\
    pc.ram 4 KiB 0x0 0x2000000 0x2000000\r\n/rom@etc/acpi/rsdp 2 MiB 0x2000000 0x1000 0x4000\r\n";

/// Space around a value changes nothing.
fn padded<T: Debug + PartialEq, E>(bytes: &[u8], parse: fn(&str) -> Result<T, E>) -> Option<T> {
    let value = parse(text(bytes)?).ok();
    assert_eq!(value, parse(&format!(" {}\r\n", text(bytes)?)).ok());
    value
}

/// What is printed reads back as the same.
fn reprint<T: Debug + Display + FromStr + PartialEq>(bytes: &[u8]) -> Option<T> {
    let value = padded(bytes, T::from_str)?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value));
    Some(value)
}

fn relay_status(bytes: &[u8]) -> Option<()> {
    let status = Status::parse(text(bytes)?)?;
    assert_eq!(Status::parse(&status.to_string()), Some(status));
    Some(())
}

fn size(bytes: &[u8]) -> Option<()> {
    let size = padded(bytes, input::size);
    assert_eq!(size, padded(&bytes.to_ascii_uppercase(), input::size));
    if let Ok(number) = text(bytes)?.parse::<u64>() {
        assert!(size.is_none_or(|size| size == number));
    }
    size.map(drop)
}

fn rate(bytes: &[u8]) -> Option<()> {
    assert_ne!(padded(bytes, input::rate)?, 0);
    assert!(bytes.iter().any(|byte| b"bB".contains(byte)), "it says neither bits nor bytes");
    Some(())
}

fn duration(bytes: &[u8]) -> Option<()> {
    let span = padded(bytes, input::duration)?;
    assert!(!span.is_zero() && span.as_secs() <= 365 * 24 * 3600);
    assert_eq!(input::duration(&format!("{}ns", span.as_nanos())), Ok(span));
    Some(())
}

fn address(bytes: &[u8]) -> Option<()> {
    // It goes into a URI, among QEMU's options.
    assert!(!reprint::<Address>(bytes)?.to_string().contains([',', '=', ' ', '/']));
    Some(())
}

fn monitor(bytes: &[u8]) -> Option<()> {
    match padded(bytes, QmpAddress::from_str)? {
        QmpAddress::Unix(path) => {
            assert!(!path.as_os_str().is_empty() && text(bytes)?.contains(path.to_str()?));
        }
        QmpAddress::Tcp(address) => assert!(address.port.is_some()),
        QmpAddress::Ssh(address) => {
            let login = address.login();
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._@:%".contains(c);
            assert!(address.path.is_absolute() && !login.last()?.starts_with('-'));
            assert!(login.concat().chars().all(is_plain));
        }
    }
    Some(())
}

fn mix(bytes: &[u8]) -> Option<()> {
    assert_ne!(padded(bytes, Mix::from_str)?, Mix { zero: 0, files: 0, random: 0 });
    Some(())
}

fn qmp(bytes: &[u8]) -> Option<()> {
    let (message, len) = Message::parse(bytes).ok()??;
    assert_eq!(Message::parse(&bytes[..len]), Ok(Some((message, len))));
    // It may arrive in any two pieces.
    for cut in 0..len.min(200) {
        assert_eq!(Message::parse(&bytes[..cut]), Ok(None), "cut at {cut}");
    }
    Some(())
}

fn ram_blocks(bytes: &[u8]) -> Option<()> {
    let table = text(bytes)?;
    let blocks = parse_ram_blocks(table);
    let starts_a_line = |name: &String| table.lines().any(|line| line.trim().starts_with(name));
    assert!(blocks.len() <= table.lines().count() && blocks.keys().all(starts_a_line));
    assert_eq!(parse_ram_blocks(&table.replace('\n', "\r\n")), blocks);
    blocks.values().next().map(drop)
}
