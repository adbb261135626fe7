//! A guest's pause on a slow link, where compression makes QEMU think the link fast.

use pageferry_lab::{Backing, Block, Machine, Qemu};
use pageferry_qemu::qmp::Version;
use serde_json::json;

use super::hosts::{DESTINATION, Hosts};
use super::tcp;
use crate::support::*;

const BYTES_IN_MS: u64 = 12_500;
const LIMIT_MS: u64 = 300;
const TEXT_MIB: u64 = 120;
const NOISE_MIB: u64 = 10;

#[test]
fn memory_that_compresses_does_not_make_qemu_pause_with_too_much_left() {
    let cases: [&[_]; 5] = [
        &[],
        &["multifd"],
        &["return-path"],
        &["return-path", "switchover-ack"],
        &["return-path", "switchover-ack", "multifd"],
    ];
    for_all(cases, |capabilities| {
        let Some(hosts) = Hosts::new() else { return };
        let block = Block::new((2 + TEXT_MIB + NOISE_MIB) * MIB, Backing::Thp);
        // From the machine types of QEMU 11.1 on, only some devices make it wait for an ack.
        let has_ack = capabilities.contains(&"switchover-ack");
        let small = if has_ack { with_arguments("-machine pc-i440fx-7.2") } else { machine() };
        let machine = Machine { blocks: vec![block], working_set: MIB / 16, ..small };
        let mut from = Qemu::source(&machine, &hosts.source.wrapper()).unwrap();
        if has_ack && from.monitor.version() < Version::new(8, 1) {
            return note("this QEMU has no switchover-ack to test");
        }
        let text = Vec::from_iter((0..1 << 20).map(|at: u32| (at >> 9).to_le_bytes()[0] | 1));
        (0..TEXT_MIB).for_each(|mib| from.ram.write((2 + mib) * MIB, &text).unwrap());
        let mut noise = vec![0; usize::try_from(NOISE_MIB * MIB).unwrap()];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        from.ram.write((2 + TEXT_MIB) * MIB, &noise).unwrap();
        let mut to = destination(&machine, &hosts.destination.wrapper());
        hosts.source.shell("tc qdisc add dev eth0 root tbf rate 100mbit burst 64k latency 10ms");
        // What waits in QEMU's sockets adds to the pause, and would depend on the congestion control.
        hosts.source.shell("echo 131072 >/proc/sys/net/ipv4/tcp_notsent_lowat");
        let _relays = hosts.relays(&[]);

        let mut transfer = tcp(DESTINATION, capabilities);
        transfer.parameters["downtime-limit"] = json!(LIMIT_MS);
        transfer.listen(&mut to).unwrap();
        transfer.start(&mut from).unwrap();
        wait_for_event(&mut from, "STOP");
        let before_the_pause = bytes_sent(&from, "eth0:");
        wait_for_both(&mut from, &mut to);
        let in_all = bytes_sent(&from, "eth0:");
        assert_same_ram(&from, &to);

        // Without an ack to wait for, QEMU uses its whole limit.
        let most = BYTES_IN_MS * LIMIT_MS * if has_ack { 1 } else { 3 } / 2;
        assert!(in_all - before_the_pause <= most, "{} bytes", in_all - before_the_pause);
        assert!(in_all < TEXT_MIB * MIB / 2, "{in_all} bytes in all");
    });
}
