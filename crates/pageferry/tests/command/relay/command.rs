//! `pageferry migrate` between two hosts, with real relays and a real sshd.

use std::path::Path;

use pageferry_lab::Qemu;
use serde_json::json;

use super::hosts::{DESTINATION, DESTINATION_V6, Hosts};
use super::{SECRET, guests};
use crate::support::*;

#[test]
fn over_ssh_a_guest_takes_the_best_way_and_none_shows_on_the_link() {
    for_all(["relay", "rdma"], |way| {
        let Some(hosts) = Hosts::new() else { return };
        let address = format!("{DESTINATION}:22").parse().unwrap();
        let Some(sshd) = Sshd::start(&hosts.destination.wrapper(), address) else { return };
        let wrapper = if way == "rdma" { soft(&["--key", &hosts.key]) } else { Vec::new() };
        let (mut from, mut to) = guests(&hosts, &wrapper);
        let (_relays, capture) = (hosts.relays(&["--ports=60000-60050"]), hosts.capture());

        let mut command = hosts.source.command("env");
        command.args(sshd.client()).args([PAGEFERRY, "migrate", "--json", "--from"]);
        command.arg(from.spare_monitor()).arg("--to").arg(sshd.monitor(&to));
        let report = Migration::spawn(command).end().expect("moved");
        let uri = if way == "rdma" { "rdma:10.0.0.2:4444" } else { "tcp:10.0.0.2:60000" };
        assert_eq!(
            [&report["way"], &report["uri"], &report["encrypted"]],
            [&json!(way), &json!(uri), &json!(true)]
        );
        assert_moved(&mut from, &mut to);
        assert!(!capture.shows(SECRET));
    });
}

#[test]
fn a_stream_leaves_in_clear_text_only_when_told_to() {
    let Some(hosts) = Hosts::new() else { return };
    let (mut from, mut to) = guests(&hosts, &[]);
    let capture = hosts.capture();
    let run = |monitor: &Path, to: &Qemu, options: &[&str]| {
        let options = [options, &["--json"]].concat();
        Migration::under(&hosts.source.wrapper(), monitor, &to.spare_monitor(), &options).end()
    };
    let refuse = |monitor: &Path, address: &str, words| {
        assert_says(&run(monitor, &to, &["--address", address]).expect("stayed")["reason"], words);
    };
    let monitor = from.spare_monitor();
    refuse(&monitor, DESTINATION, "--insecure sends it in clear");
    for (option, words) in [("--insecure", "has no key"), ("--peers=10.9.0.0/16", "clear text")] {
        let _relays = hosts.relays(&[option]);
        refuse(&monitor, DESTINATION, words);
    }
    let near = hosts.relay(&hosts.source, &[]);
    refuse(&monitor, DESTINATION_V6, "`pageferry check fd00::2`");
    refuse(&monitor, "10.0.0.2:4444", "leave 4444 out");
    refuse(&MonitorRelay::start(&from, |_| None), DESTINATION, "cannot be seen from here");
    drop(near);
    refuse(&monitor, DESTINATION, "clear text");
    assert!(!capture.shows(SECRET));

    let capture = hosts.capture();
    let report = run(&monitor, &to, &["--address", DESTINATION, "--insecure"]).expect("moved");
    assert_eq!((&report["way"], &report["encrypted"]), (&json!("tcp"), &json!(false)));
    assert_moved(&mut from, &mut to);
    assert!(capture.shows(SECRET));
}
