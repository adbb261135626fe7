//! `pageferry check`, and what `doctor` says of the relay.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::guests;
use super::hosts::{DESTINATION, DESTINATION_V6, Hosts};
use crate::support::*;

#[test]
fn it_tells_the_link_to_a_relay_that_works() {
    let Some(hosts) = Hosts::new() else { return };
    let [_near, mut far] = hosts.relays(&[]);
    hosts.source.shell(
        "ip link set eth0 mtu 1400; tc qdisc add dev eth0 root tbf rate 80mbit burst 64k latency 20ms",
    );
    let (status, text) = hosts.pageferry(&["check", DESTINATION, "--key", &hosts.key, "--json"]);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((status, &report["works"], &report["faults"]), (0, &json!(true), &json!([])));
    let there = &report["destination"];
    assert_eq!((&there["mtu"], &there["ports"]), (&json!(1400), &json!("49152-49215")));
    assert_eq!(there["release"], env!("CARGO_PKG_VERSION"));
    assert!((1e6..13e6).contains(&there["bytes_per_second"].as_f64().unwrap()), "{there}");

    let (status, text) =
        hosts.pageferry(&["check", DESTINATION_V6, "--key", &hosts.key, "--quick"]);
    assert_says(&text, "A migration to fd00::2 would go through both relays");
    assert!(status == 0 && !text.contains("Rate"), "{text}");
    far.wait_for_line("a check from fd00::1\n");
}

#[test]
fn each_fault_comes_with_its_cure() {
    let cases = [
        ("none here", "no relay runs on this host: run `pageferry setup relay`"),
        ("frozen here", "it is frozen"),
        ("none there", "run `pageferry setup relay` on that host"),
        ("wrong key", "wrong key"),
        ("no key there", "the peer has none: give both ends"),
        ("no key given", "check with the same one"),
        ("other ports", "serves only 49152-49160: give both the same --ports"),
        ("no peer", "add it with `pageferry setup relay --peers`"),
        ("MTU for the handshake", "give both hosts an MTU that the whole path carries"),
        ("MTU for data", "give both hosts an MTU that the whole path carries"),
    ];
    for_all(cases, |(case, words)| {
        let Some(hosts) = Hosts::new() else { return };
        let other_key = keygen(hosts.folder.path(), "other");
        let (here, there): (&[_], &[_]) = match case {
            "wrong key" => (&[], &["--key", &other_key]),
            "no key there" => (&[], &["--insecure"]),
            "other ports" => (&[], &["--ports=49152-49160"]),
            "no peer" => (&["--peers=10.9.0.0/16"], &[]),
            _ => (&[], &[]),
        };
        let near = (case != "none here").then(|| hosts.relay(&hosts.source, here));
        let _far = (case != "none there").then(|| hosts.relay(&hosts.destination, there));
        if case == "frozen here" {
            near.as_ref().unwrap().signal(Signal::STOP);
        }
        if case.starts_with("MTU") {
            let most = if case == "MTU for data" { 4000 } else { 200 };
            let chain = format!("type filter hook input priority 0; ip length > {most} drop");
            hosts.destination.shell(&format!("nft 'table ip t {{ chain c {{ {chain}; }}; }}'"));
            for host in [&hosts.source, &hosts.destination] {
                host.shell("ip link set eth0 mtu 9000");
            }
        }
        let key = format!("--key={}", hosts.key);
        let security = if case == "no key given" { "--insecure" } else { &key };
        let (status, text) = hosts.pageferry(&["check", DESTINATION, "--quick", security]);
        assert_says(&text, words);
        assert_eq!((status, text.matches("\n- ").count()), (1, 1), "{text}");
    });
}

#[test]
fn doctor_shows_the_relay_and_the_way_of_each_guest() {
    let Some(hosts) = Hosts::new() else { return };
    let ((plain, elsewhere), (wrapped, _)) = (guests(&hosts, &[]), guests(&hosts, &soft(&[])));
    let way = |pid, way| format!("(process {pid}) leaves by {way}\n");
    assert_says(hosts.pageferry(&["doctor"]).1, &way(plain.pid(), "QEMU's own TCP"));

    let _relay = hosts.relay(&hosts.source, &[]);
    let (_, text) = hosts.pageferry(&["doctor"]);
    assert_says(&text, "ports 49152-49215 (peers: all) through port 7477, encrypted");
    assert_says(&text, &way(plain.pid(), "the relay"));
    assert_says(&text, &way(wrapped.pid(), "rdma: (soft), else the relay"));
    assert_says(&text, &way(elsewhere.pid(), "QEMU's own TCP"));
}
