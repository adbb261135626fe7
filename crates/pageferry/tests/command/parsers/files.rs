//! Files of the kernel, of libvirt and of our own.

use pageferry_host::config;
use pageferry_host::setup::relay::libvirt_ports;
use pageferry_qemu::virsh;
use pageferry_qemu::xml::{Confinement, Definition};
use pageferry_verbs::Keyring;
use pageferry_verbs::memory::{Memlock, parse_smaps};

use super::{Parser, text, texts};

pub(super) const PARSERS: &[Parser] = &[
    Parser { check: mappings, seeds: || texts(&[MAPS, SMAPS]) },
    Parser { check: memlock, seeds: || texts(&[LIMITS_AND_STATUS]) },
    Parser { check: keys, seeds: key_files },
    Parser { check: configuration, seeds: || texts(&[config::TEMPLATE, CONFIGURATION]) },
    Parser { check: definition, seeds: || texts(&[DOMAIN, &DOMAIN.replace("hard", "soft")]) },
    Parser { check: virsh_answers, seeds: || texts(&[VIRSH_ANSWERS]) },
    Parser { check: local_uri, seeds: || texts(&["qemu+unix:///system?a=b&socket=/run/a%20b"]) },
    Parser { check: virsh_message, seeds: || vec![CANCEL.map(u32::to_be_bytes).concat()] },
    Parser { check: confinement, seeds: || texts(&[CAPABILITIES]) },
    Parser {
        check: qemu_conf,
        seeds: || texts(&["migration_port_min = 4000 # mine\nmigration_port_max=4100"]),
    },
];

const MAPS: &str =
    "1000-3000 r-xp 00001000 fe:01 42     /a b (deleted)\n4000-5000 rw-p 00000000 00:00 0\n";
const SMAPS: &str = "200000-600000 rw-s 00000000 00:10 7  /anon_hugepage (deleted)\n\
    KernelPageSize: 2048 kB\nRss: 4 kB\nShared_Hugetlb: 2048 kB\nAnonHugePages: 0 kB\n\
    Swap: 8 kB\nTHPeligible: 1\nVmFlags: rd wr ht um\n";
const LIMITS_AND_STATUS: &str =
    "Max locked memory  8388608  unlimited  bytes\nVmPin:\t 12 kB\nCapEff:\t00000000a80425fb\n";
const CONFIGURATION: &str =
    "\u{feff}Format=1\r\nstall_timeout = 30 s # slow\r\nkey = '/a #b'\r\ninsecure = No\r\n";
const DOMAIN: &str = "<domain type='kvm'><name>a&amp;b</name><memory unit='KiB'>1024</memory>\
    <memtune><hard_limit>9</hard_limit></memtune><!-- c -->\
    <devices><emulator>/usr/bin/qemu</emulator>\
    <disk type='file'><source file='/a'/><target dev='vda'/></disk></devices></domain>";
const VIRSH_ANSWERS: &str = "0b5f2d1c-3a4e-4c6b-9d7f-123456789abc a b\nJob type: 2\n\n\
    downtime: 31\nRunning hypervisor: QEMU 10.0.2\nqemu+ssh://u@b/system\nDomain: 'a b'\n  block.0.path=/a=b\n";
const CANCEL: [u32; 9] = [36, 0x2000_8086, 1, 307, 0, 9, 0, 1, 1];
const CAPABILITIES: &str = "<capabilities><host><secmodel><model>dac</model>\
    <baselabel>+64055:+64055</baselabel></secmodel></host></capabilities>";

fn mappings(bytes: &[u8]) -> Option<()> {
    let found = parse_smaps(bytes);
    assert!(found.len() <= bytes.split(|&byte| byte == b'\n').count());
    for usage in &found {
        assert!(usage.mapping.range.start() <= usage.mapping.range.end());
        assert!(usage.mapping.page_size.bytes().is_power_of_two());
    }
    // A later kernel may add fields.
    assert_eq!(parse_smaps(&[bytes, b"\nNovelty: 4 kB\n"].concat()), found);
    found.first().map(drop)
}

fn memlock(bytes: &[u8]) -> Option<()> {
    let text = text(bytes)?;
    let memlock = Memlock::parse(text, text)?;
    assert!(memlock.available_bytes() <= memlock.limit_bytes);
    assert!(text.contains(&memlock.limit_bytes.map_or("unlimited".into(), |n| n.to_string())));
    Some(())
}

fn keys(bytes: &[u8]) -> Option<()> {
    let holds_digits =
        |bytes: &[u8], len| bytes.windows(len).any(|run| run.iter().all(u8::is_ascii_hexdigit));
    let refusal = Keyring::parse(bytes).err();
    match &refusal {
        Some(why) => assert!(!holds_digits(why.as_bytes(), 8), "{why} shows part of a key"),
        None => assert!(holds_digits(bytes, 64)),
    }
    assert_eq!(Keyring::parse(text(bytes)?.replace('\n', "\r\n").as_bytes()).err(), refusal);
    refusal.is_none().then_some(())
}

fn key_files() -> Vec<Vec<u8>> {
    let line = format!("pageferry-key-1 {}", "0123456789abcDEF".repeat(4));
    texts(&[&line, &format!("\u{feff}# Ours.\n{line} # new\n\n{line}\n")])
}

fn configuration(bytes: &[u8]) -> Option<()> {
    const KEY: &str = "/a \"b' #c";
    let options = config::parse(text(bytes)?).ok()?;
    // No setting can end the options, and so become the program.
    assert!(options.iter().all(|word| word.starts_with("--") && word != "--"));
    let is_security = |word: &String| word.starts_with("--key=") || word == "--insecure";
    let others: Vec<_> = options.into_iter().filter(|word| !is_security(word)).collect();
    for (key, option) in [(Some(KEY), format!("--key={KEY}")), (None, "--insecure".into())] {
        let changed = config::parse(&config::with_security(text(bytes)?, key)).unwrap();
        assert_eq!(changed.into_iter().partition(is_security), (vec![option], others.clone()));
    }
    Some(())
}

fn definition(bytes: &[u8]) -> Option<()> {
    const EMULATOR: &str = "/a <b> &amp; ]]>\r'\"";
    let before = Definition::parse(text(bytes)?).ok()?;
    for has_limit in [false, true] {
        let after = Definition::parse(&before.rewritten(EMULATOR, has_limit)).unwrap();
        assert_eq!(after.emulator, EMULATOR);
        assert_eq!((&after.name, &after.writable_disks), (&before.name, &before.writable_disks));
        if before.takes_our_hard_limit() || before.has_our_hard_limit() {
            assert_eq!(after.has_our_hard_limit(), has_limit);
        } else {
            assert_eq!(after.hard_limit_kib, before.hard_limit_kib);
        }
    }
    Some(())
}

fn virsh_answers(bytes: &[u8]) -> Option<()> {
    let text = text(bytes)?;
    let guests = virsh::parse_list(text);
    // A UUID goes into command lines that virsh parses.
    assert!(
        guests.iter().all(|(uuid, _)| uuid.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit()))
    );
    for [_, name, value] in virsh::parse_stats(text) {
        assert!(text.contains(&format!("{name}={value}")));
    }
    assert!(virsh::uri::host(text).is_none_or(|address| text.contains(&address.host)));
    assert!(virsh::parse_qemu_version(text).is_none() || text.contains("QEMU"));
    assert!(!virsh::Job::parse(text).exists() || text.contains("Job type"));
    assert!(virsh::State::parse(text) != virsh::State::Absent || text.contains("shut off"));
    guests.first().map(drop)
}

fn local_uri(bytes: &[u8]) -> Option<()> {
    virsh::uri::sockets(text(bytes)?).first()?;
    assert!(virsh::uri::host(text(bytes)?).is_none());
    Some(())
}

fn virsh_message(bytes: &[u8]) -> Option<()> {
    let mut message = virsh::rpc::Message::read(bytes).ok()?;
    assert!(bytes.starts_with(message.bytes()));
    let unchanged = message.bytes().len() - if message.cancels() { 4 } else { 0 };
    message.confirm();
    assert!(!message.cancels() && bytes.starts_with(&message.bytes()[..unchanged]));
    Some(())
}

fn confinement(bytes: &[u8]) -> Option<()> {
    let Confinement { group, models } = Confinement::parse(text(bytes)?).ok()?;
    assert!(group.is_none() || models.iter().any(|model| model == "dac"));
    Some(())
}

fn qemu_conf(bytes: &[u8]) -> Option<()> {
    let ports = libvirt_ports(text(bytes)?);
    assert_eq!(ports, libvirt_ports(&format!("#migration_port_min = 1\n{}", text(bytes)?)));
    ports.map(drop)
}
