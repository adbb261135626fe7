//! `pageferry migrate` on QEMU's ordinary stream, and its choice of a port. `relay/command.rs` goes beyond loopback.

use std::process::Command;

use pageferry_lab::{Machine, Qemu};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn a_guest_that_rdma_cannot_carry_is_refused_there_and_moves_as_a_stream() {
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, vec![1; 60_000]).unwrap();
    let tables = vec![format!("-acpitable sig=SSDT,data={}", table.path().display()); 3].join(" ");
    let virtio_mem = with_arguments(
        "-m maxmem=1G -object memory-backend-ram,id=more,size=128M -device virtio-mem-pci,memdev=more",
    );
    let ours = |machine: Machine| (machine, soft(&[]));
    let cases = [
        (
            "the source's QEMU was not started by `pageferry run`",
            (machine(), vec![]),
            ours(machine()),
        ),
        ("the destination's QEMU was not started", ours(machine()), (machine(), vec![])),
        ("virtio-mem", ours(virtio_mem.clone()), ours(virtio_mem)),
        ("-acpitable", ours(with_arguments(&tables)), ours(machine())),
    ];
    for_all(0..cases.len(), |index| {
        let (words, here, there) = &cases[index];
        let (mut source, mut destination) =
            (source(&here.0, &here.1), destination(&there.0, &there.1));
        let before = [&mut source, &mut destination].map(settings);
        // There a QEMU that we did not start may have a device of its own.
        if !std::path::Path::new("/dev/infiniband").exists() {
            let refused = Migration::start(&source, &destination, &["--way=rdma"]).end();
            assert_says(&refused.expect("stayed")["reason"], words);
        }
        let report = Migration::start(&source, &destination, &[]).end().expect("moved");
        assert_says(&report["way_reason"], words);
        assert_eq!((&report["way"], &report["encrypted"]), (&json!("tcp"), &json!(false)));
        assert!(report["source"]["security"].is_null(), "{report}");
        assert_moved(&mut source, &mut destination);
        assert_eq!([&mut source, &mut destination].map(settings), before);
    });
}

#[test]
fn a_qemu_built_without_rdma_gets_a_stream() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    // QEMU's own words for a type that it lacks.
    let unknown =
        source.monitor.call("device-list-properties", json!({"typename": "qio-channel-none"}));
    let refusal: &str = unknown.unwrap_err().to_string().leak();
    let to = MonitorRelay::start(&destination, move |command| {
        (command == "device-list-properties").then_some(refusal)
    });
    let report =
        Migration::between(&source.spare_monitor(), &to, &["--json"]).end().expect("moved");
    assert_says(&report["way_reason"], "the destination's QEMU was built without RDMA support");
    assert_moved(&mut source, &mut destination);
}

#[test]
fn qemus_own_tls_is_kept_and_may_leave_loopback() {
    let Some(network) = in_own_network("ip address add 192.0.2.1/32 dev lo") else { return };
    let mut source = source(&machine(), &network);
    let mut destination = destination(&machine(), &beside(&source));
    let use_tls = |qemu: &mut Qemu, endpoint| {
        std::fs::write(qemu.folder().join("keys.psk"), format!("qemu:{:032x}\n", 7)).unwrap();
        let object =
            json!({"qom-type": "tls-creds-psk", "id": "tls", "dir": ".", "endpoint": endpoint});
        qemu.monitor.call("object-add", object).unwrap();
        qemu.monitor.call("migrate-set-parameters", json!({"tls-creds": "tls"})).unwrap();
    };
    let run = |source: &Qemu, destination: &Qemu| {
        Migration::start(source, destination, &["--address", "192.0.2.1"]).end()
    };
    assert_says(&run(&source, &destination).expect("stayed")["reason"], "clear text");
    use_tls(&mut source, "client");
    assert_says(&run(&source, &destination).expect("stayed")["reason"], "only one side");
    use_tls(&mut destination, "server");
    assert_eq!(run(&source, &destination).expect("moved")["encrypted"], true);
    assert_moved(&mut source, &mut destination);
}

#[test]
fn the_guest_runs_on_when_the_destination_is_lost_even_with_the_rest_half_written() {
    let cases = [Signal::KILL, Signal::STOP].map(|how| [(how, false), (how, true)]);
    for_all(cases.concat(), |(how, at_switchover)| {
        let (mut source, mut destination) = pair(&machine(), &[]);
        let migration =
            Migration::start(&source, &destination, &["--bandwidth=1MiB/s", "--stall-timeout=3s"]);
        wait_for_copying(&mut source);
        if at_switchover {
            halt(destination.pid(), Signal::STOP);
            source
                .monitor
                .call("migrate-set-parameters", json!({"downtime-limit": 2_000_000}))
                .unwrap();
            wait_for_event(&mut source, "STOP");
        }
        halt(destination.pid(), how);
        assert_says(&migration.end().expect("stayed")["reason"], "destination");
        signal(destination.pid(), Signal::CONT);
        assert_stayed(&mut source, &mut destination);
    });
}

#[test]
fn commands_at_once_each_find_a_port() {
    let Some(network) = in_own_network("true") else { return };
    let mut squatter = destination(&machine(), &network);
    squatter.monitor.call("migrate-incoming", json!({"uri": "tcp:127.0.0.1:4444"})).unwrap();
    let wrapper = [beside(&squatter), soft(&[])].concat();
    let mut pairs = [(); 3].map(|()| pair(&machine(), &wrapper));
    // Each has chosen its port, and none listens there yet.
    let started = pairs.iter().zip(["--way=rdma", "--way=rdma", "--way=tcp"]).map(
        |((source, destination), way)| {
            let hold = Hold::at(destination, "migrate-incoming");
            let options = ["--json", way, "--address", "127.0.0.1", "--stall-timeout=30s"];
            let migration = Migration::between(&source.spare_monitor(), &hold.monitor, &options);
            hold.wait();
            (hold, migration)
        },
    );
    let (holds, migrations): (Vec<_>, Vec<_>) = started.unzip();
    holds.into_iter().for_each(Hold::release);
    let uris =
        Vec::from_iter(migrations.into_iter().map(|it| it.end().expect("moved")["uri"].take()));
    assert_eq!(uris, ["rdma:127.0.0.1:4445", "rdma:127.0.0.1:4446", "tcp:127.0.0.1:4447"]);
    for (source, destination) in &mut pairs {
        assert_moved(source, destination);
        assert!(
            !destination
                .monitor
                .run("query-chardev")
                .unwrap()
                .to_string()
                .contains("\"pageferry-p")
        );
    }
    assert_eq!(squatter.run_state().unwrap(), "inmigrate");
}

#[test]
fn only_an_ssh_monitor_tells_the_address() {
    let output = Command::new(PAGEFERRY).args(["migrate", "--from=a", "--to=b"]).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_says(output.stderr.escape_ascii(), "give --address");
}
