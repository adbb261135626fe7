//! The limits, settings and reports of `pageferry migrate`.

use pageferry_lab::guest::TICKS_PER_SECOND;
use pageferry_lab::{Machine, Qemu};
use pageferry_qemu::qmp::{Version, capabilities};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// Gives `qemu` settings that would break an `rdma:` migration, and returns them.
fn misconfigure(qemu: &mut Qemu) -> [Value; 2] {
    let states = [("multifd", true), ("pause-before-switchover", true), ("return-path", true)];
    qemu.monitor.call("migrate-set-capabilities", capabilities(states)).unwrap();
    qemu.monitor
        .call("migrate-set-parameters", json!({"max-bandwidth": 1000, "downtime-limit": 7}))
        .unwrap();
    settings(qemu)
}

/// Its guest rewrites its working set at each tick, so even a starved one outruns a slow link.
fn busy() -> Machine {
    let working_set = 8 * MIB;
    Machine { dirty_rate: working_set * TICKS_PER_SECOND, working_set, ..machine() }
}

#[track_caller]
fn assert_documented(value: &Value) {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/qemu.md"))
            .unwrap();
    for (field, inner) in value.as_object().into_iter().flatten() {
        assert!(
            [format!("`{field}`"), format!(".{field}`")].iter().any(|name| manual.contains(name)),
            "{field}"
        );
        assert_documented(inner);
    }
}

#[test]
fn a_move_is_reported_and_the_settings_are_put_back() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let before = [&mut source, &mut destination].map(misconfigure);
    let plot = source.folder().join("plot.svg");
    let options = [
        "--progress=json",
        "--bandwidth=800Mbit",
        "--pin-all=true",
        "--plot",
        plot.to_str().unwrap(),
    ];
    let ended = Migration::start(&source, &destination, &options).end();
    let report = ended.expect("moved");
    assert_moved(&mut source, &mut destination);
    assert_eq!(settings(&mut destination), before[1]);
    let mut expected = json!(before[0]).to_string();
    // From QEMU 10.1, a source that has sent its guest refuses multifd for good.
    if source.monitor.version() >= Version::new(10, 1) {
        assert_says(&report["warnings"], "multifd");
        expected = expected.replace(r#""multifd","state":true"#, r#""multifd","state":false"#);
    }
    assert_eq!(json!(settings(&mut source)).to_string(), expected);

    let figure = |path: &str| {
        report.pointer(path).and_then(Value::as_f64).unwrap_or_else(|| panic!("{path}: {report}"))
    };
    assert!(
        0.0 < figure("/downtime_ms") && figure("/downtime_ms") < figure("/total_ms"),
        "{report}"
    );
    assert!(figure("/transferred_bytes") >= (32 * MIB) as f64, "{report}");
    assert!(
        figure("/wire/zero_bytes") > 0.0
            && figure("/wire/unchanged_bytes") < figure("/wire/payload_bytes")
            && figure("/wire/wire_bytes") < figure("/wire/payload_bytes"),
        "{report}"
    );
    assert_eq!((&report["running"], &report["source"]["device"]), (&json!(true), &json!("soft")));
    for side in ["source", "destination"] {
        assert_eq!(report[side]["qemu_help"], true, "{report}");
    }
    assert_documented(&report);

    let last_line: Value = serde_json::from_str(ended.stderr.lines().last().unwrap()).unwrap();
    assert_eq!((&last_line["remaining_bytes"], &last_line["pass"]), (&json!(0), &report["passes"]));
    assert_documented(&last_line);
    assert_says(std::fs::read_to_string(plot).unwrap(), "<polyline");
}

#[test]
fn qemus_on_other_hosts_are_migrated_with_fewer_figures() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let [from, to] = [&source, &destination].map(|qemu| MonitorRelay::start(qemu, |_| None));
    let address = free_address().replace("127.0.0.1", "rdma://localhost");
    let ended = Migration::between(&from, &to, &["--address", &address, "--pin-all=false"]).end();
    assert_eq!(ended.status, Some(0), "{ended:?}");
    assert_says(&ended.stdout, "Moved: the guest runs on the destination");
    assert!(
        ended.stdout.contains("downtime") && !ended.stdout.contains("on the wire"),
        "{ended:?}"
    );
    assert_moved(&mut source, &mut destination);
}

#[test]
fn the_downtime_limit_starts_small_rises_with_the_passes_and_is_put_back() {
    let (mut source, mut destination) = pair(&busy(), &soft(&[]));
    // The operator's own limit is the one that the command starts with.
    source.monitor.call("migrate-set-parameters", json!({"downtime-limit": 2})).unwrap();
    let limit = |qemu: &mut Qemu| settings(qemu)[1]["downtime-limit"].clone();
    let options = ["--bandwidth=40MiB/s", "--pin-all=true", "--max-downtime=32ms", "--no-throttle"];
    let migration = Migration::start(&source, &destination, &options);
    wait_for_copying(&mut source);
    let first = limit(&mut source);
    let pass = source.monitor.run("query-migrate").unwrap()["ram"]["dirty-sync-count"].as_u64();
    assert!(first == 2 || pass > Some(2), "{first} ms in pass {pass:?}");
    wait_until("the whole downtime is allowed", || limit(&mut source).as_u64() >= Some(32));
    signal(migration.pid(), Signal::INT);
    migration.end();
    assert_stayed(&mut source, &mut destination);
    assert_eq!(limit(&mut source), 2);
}

#[test]
fn a_second_run_after_a_move_says_moved_but_only_of_that_destination() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    Migration::start(&source, &destination, &[]).end().expect("moved");
    let again = Migration::start(&source, &destination, &[]).end().expect("moved");
    assert_says(&again["warnings"], "nothing was done");
    assert_moved(&mut source, &mut destination);
    let stranger = crate::support::source(&machine(), &soft(&[]));
    Migration::start(&source, &stranger, &[]).end().expect("in-doubt");
    let ended_source = source.spare_monitor();
    drop(source);
    Migration::between(&ended_source, &destination.spare_monitor(), &["--json"])
        .end()
        .expect("in-doubt");
}

#[test]
fn a_paused_guest_arrives_paused() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    source.monitor.run("stop").unwrap();
    assert_eq!(
        Migration::start(&source, &destination, &[]).end().expect("moved")["running"],
        false
    );
    assert!(!has_resumed(&mut destination));
    assert_same_ram(&source, &destination);
}

#[test]
fn ctrl_c_cancels_and_puts_the_settings_back() {
    let (mut source, mut first) = pair(&machine(), &soft(&[]));
    let before = misconfigure(&mut source);
    let migration = Migration::start(&source, &first, &["--bandwidth=1MiB/s"]);
    wait_for_copying(&mut source);
    signal(migration.pid(), Signal::INT);
    let ended = migration.end();
    assert_eq!(
        (ended.status, &ended.report()["outcome"]),
        (Some(130), &json!("stayed")),
        "{ended:?}"
    );
    assert_stayed(&mut source, &mut first);
    assert_eq!(settings(&mut source), before);

    let mut second = destination(&machine(), &soft(&[]));
    Migration::start(&source, &second, &[]).end().expect("moved");
    assert_moved(&mut source, &mut second);
}

#[test]
fn a_copy_is_held_to_its_bandwidth_and_its_timeout() {
    let (mut source, mut destination) = pair(&machine(), &soft(&[]));
    let report =
        Migration::start(&source, &destination, &["--bandwidth=1MiB/s", "--timeout=700ms"])
            .end()
            .expect("stayed");
    assert_says(&report["reason"], "not finished within --timeout");
    assert_stayed(&mut source, &mut destination);
}

#[test]
fn a_busy_guest_is_throttled_and_the_report_says_so() {
    let (mut source, mut destination) = pair(&busy(), &soft(&[]));
    source.monitor.call("migrate-set-parameters", json!({"cpu-throttle-initial": 30})).unwrap();
    let options =
        ["--bandwidth=40MiB/s", "--pin-all=false", "--max-downtime=1ms", "--progress=json"];
    let migration = Migration::start(&source, &destination, &options);
    wait_until("it is throttled", || migration.stderr().contains(r#""throttle_percent":30"#));
    // Whether an emulated guest that is throttled ever fits is up to the host's scheduler.
    source.monitor.run("stop").unwrap();
    assert!(migration.end().expect("moved")["throttle_percent"].as_u64() >= Some(30));
    destination.monitor.run("cont").unwrap();
    assert_moved(&mut source, &mut destination);
}

#[test]
fn the_report_says_why_a_copy_cannot_converge() {
    let (mut source, mut destination) = pair(&busy(), &soft(&[]));
    let options = [
        "--bandwidth=40MiB/s",
        "--pin-all=false",
        "--max-downtime=1ms",
        "--no-throttle",
        "--stall-timeout=3s",
    ];
    let report = Migration::start(&source, &destination, &options).end().expect("stayed");
    assert_says(&report["reason"], "does not converge");
    assert_says(&report["reason"], "the link carries");
    assert_stayed(&mut source, &mut destination);
}

#[test]
fn the_destination_says_why_it_cannot_load_the_guest() {
    let with_a_serial_port =
        Machine { extra_arguments: vec!["-device".into(), "isa-serial".into()], ..machine() };
    let (mut source, mut destination) =
        (source(&with_a_serial_port, &soft(&[])), destination(&machine(), &soft(&[])));
    let report = Migration::start(&source, &destination, &[]).end().expect("stayed");
    assert_says(&report["destination"], "'serial'");
    let version = destination.monitor.version();
    if (version.major, version.minor) >= (9, 1) {
        assert_says(&report["destination"]["error"], "load of migration failed");
    }
    assert_stayed(&mut source, &mut destination);
    wait_until("the failed destination is gone", || destination.run_state().is_err());
}
