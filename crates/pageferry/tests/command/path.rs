//! Paths that are blocked, slow or long.

use std::process::Command;
use std::time::Duration;

use pageferry_lab::{Backing, Block, Machine, Mix, Qemu, Shape, Transfer};
use pageferry_qemu::qmp;

use crate::support::*;

/// Two QEMUs in a network of their own, whose firewall drops what `rule` matches on port 4444.
fn behind_a_firewall(rule: &str, options: &[&str]) -> Option<(Qemu, Qemu)> {
    let has_nft = Command::new("/usr/sbin/nft").arg("--version").output().is_ok();
    let chain = "add table ip t; add chain ip t c { type filter hook input priority 0; }";
    let set_up = format!("nft '{chain}; add rule ip t c tcp dport 4444 {rule} drop'");
    let network = in_own_network(&set_up).filter(|_| !lacks("nftables", has_nft))?;
    let source = source(&machine(), &[network, soft(options)].concat());
    let destination = destination(&machine(), &[beside(&source), soft(options)].concat());
    Some((source, destination))
}

#[test]
fn a_blocked_path_is_found_before_qemu_connects_and_another_port_still_works() {
    let cases = [
        ("", false, "a firewall drops"),
        ("", true, "a firewall blocks"),
        ("meta length > 1000", false, "the MTU is smaller"),
    ];
    for_all(cases, |(rule, is_remote, words)| {
        // Only root can enter the network of a QEMU that has another.
        if !is_remote && lacks("root", rustix::process::geteuid().is_root()) {
            return;
        }
        let Some((mut source, mut destination)) = behind_a_firewall(rule, &[]) else { return };
        let run = |source: &Qemu, destination: &Qemu, address| {
            let [from, to] = [source, destination].map(|qemu| match is_remote {
                true => MonitorRelay::start(qemu, |_| None),
                false => qemu.spare_monitor(),
            });
            Migration::between(&from, &to, &["--json", "--address", address]).end()
        };
        let devices =
            |qemu: &mut Qemu| qemu.monitor.run("query-chardev").unwrap().as_array().unwrap().len();
        let before = [&mut source, &mut destination].map(devices);
        assert_says(&run(&source, &destination, "127.0.0.1").expect("stayed")["reason"], words);
        assert!(source.monitor.run("query-migrate").unwrap()["status"].is_null(), "QEMU tried");
        assert_eq!([&mut source, &mut destination].map(devices), before);
        run(&source, &destination, "127.0.0.1:4445").expect("moved");
        assert_moved(&mut source, &mut destination);
    });
}

#[test]
fn under_plain_qmp_a_connect_that_gets_no_answer_fails_long_before_the_stall_timeout() {
    let folder = tempfile::tempdir().unwrap();
    let key = keygen(folder.path(), "key");
    // Only the handshake with a key has large packets.
    for_all(["", "meta length > 1000"], |rule| {
        let options = ["--key", &key, "--stall-timeout=1h"];
        let Some((mut source, mut destination)) = behind_a_firewall(rule, &options) else { return };
        let transfer = Transfer::new("rdma:127.0.0.1:4444".into(), PIN_ALL);
        transfer.listen(&mut destination).unwrap();
        let began = std::time::Instant::now();
        let error = transfer.start(&mut source).unwrap_err();
        println!("QEMU stood still for {:?}: {error:#}", began.elapsed());
        assert!(matches!(error.downcast_ref(), Some(qmp::Error::Refused(_))), "{error:#}");
        assert!(began.elapsed() < PATIENCE / 10, "{error:#}");
        assert_stayed(&mut source, &mut destination);
    });
}

#[test]
fn under_plain_qmp_a_round_trip_of_100_ms_connects() {
    let folder = tempfile::tempdir().unwrap();
    let wrapper = soft(&["--key", &keygen(folder.path(), "key")]);
    let (mut source, mut destination) = pair(&Machine { dirty_rate: 0, ..machine() }, &wrapper);
    let relay = Relay::shaped(Shape { round_trip: Duration::from_millis(100), ..Shape::default() });
    let mut transfer = Transfer::new(format!("rdma:{}", relay.target), PIN_ALL);
    transfer.via = Some(format!("rdma:{}", relay.address));
    migrate(&transfer, &mut source, &mut destination);
}

/// What crosses the link while the guest is paused must take no longer than 1.5 times the limit.
#[test]
fn zeros_do_not_make_the_command_pause_the_guest_with_too_much_left() {
    const BYTES_PER_MS: u64 = 12_500;
    for_all(["--pin-all=true", "--pin-all=false"], |mode| {
        let bucket = "ip link set lo mtu 9000 && tc qdisc add dev lo root tbf rate 100mbit burst 64k latency 10ms";
        let Some(network) = in_own_network(bucket) else { return };
        let machine = Machine {
            blocks: vec![Block::new(256 * MIB, Backing::Thp)],
            dirty_rate: MIB,
            ..machine()
        };
        let mut source = Qemu::source(&machine, &[network, soft(&[])].concat()).unwrap();
        let mut destination = destination(&machine, &[beside(&source), soft(&[])].concat());
        let mut data = vec![0; 8 << 20];
        fastrand::Rng::with_seed(1).fill(&mut data);
        source.ram.write(248 * MIB, &data).unwrap();

        let migration = Migration::start(&source, &destination, &[mode]);
        wait_for_event(&mut source, "STOP");
        let before_the_pause = bytes_on_the_link(&source);
        let report = migration.end().expect("moved");
        let in_the_pause = bytes_on_the_link(&source) - before_the_pause;
        println!("{in_the_pause} bytes in the pause: {report}");
        assert!(in_the_pause <= BYTES_PER_MS * 45, "{in_the_pause} bytes: {report}");
        assert_moved(&mut source, &mut destination);
    });
}

/// Moves a guest that dirties `dirty_rate` with default settings, and compares its RAM.
fn move_over(shape: Shape, dirty_rate: u64) -> serde_json::Value {
    let machine =
        Machine { dirty_rate, blocks: vec![Block::new(64 * MIB, Backing::Thp)], ..machine() };
    let (mut source, mut destination) = pair(&machine, &soft(&[]));
    destination.ram.fill(Mix::EVEN, 2).unwrap();
    let relay = Relay::shaped(shape);
    let report = Migration::start(&source, &destination, &relay.options()).end().expect("moved");
    assert_moved(&mut source, &mut destination);
    assert_eq!(report["source"]["qemu_help"], true, "{report}");
    println!("{report}");
    report
}

#[test]
fn a_writing_guest_crosses_a_slow_link() {
    let report =
        move_over(Shape { bytes_per_second: Some(12_500_000), ..Shape::default() }, 2 * MIB);
    assert!(report["passes"].as_u64() > Some(2), "{report}");
}

#[test]
fn a_guest_reaches_a_distant_host_unthrottled() {
    let round_trip = Duration::from_millis(50);
    let report = move_over(Shape { bytes_per_second: Some(62_500_000), round_trip }, 16 * MIB);
    assert_eq!(report["throttle_percent"], 0, "{report}");
    assert!(report["connect_pause_ms"].as_f64() > Some(50.0), "{report}");
}
