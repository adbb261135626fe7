//! Unmodified programs from rdma-core, perftest, qperf and fio.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use crate::support::{Running, free_port, installed, pair, present, run, scratch};

#[test]
fn the_device_is_listed_and_described() {
    if installed(&["ibv_devices", "ibv_devinfo"]) {
        assert!(Running::start(&mut run("ibv_devices")).succeed().contains("pageferry"));
        let description = Running::start(&mut run("ibv_devinfo -v")).succeed();
        for fact in ["iWARP", "PORT_ACTIVE", "Ethernet", "ODP_SUPPORT", "GID[  0]"] {
            assert!(description.contains(fact), "{fact} is not in {description}");
        }
    }
}

#[test]
fn rping_validates_its_data() {
    if !installed(&["rping"]) {
        return;
    }
    for (settings, options) in [
        ("", "-a 127.0.0.1 -S 65535"),
        ("", "-a ::1"),
        ("", "-a 127.0.0.1 -q"),
        ("PAGEFERRY_CRC=1", "-a 127.0.0.1"),
        ("PAGEFERRY_EXTENSIONS=0", "-a 127.0.0.1"),
    ] {
        let rping = format!("env {settings} rping -V -C 10 -p PORT {options}");
        let [_, client] = pair(&format!("{rping} -s"), &format!("{rping} -c -v"));
        assert!(client.contains("rdma-ping-9:"), "{client}");
    }
}

#[test]
fn ucmatose_makes_many_connections_and_migrates_their_ids() {
    if installed(&["ucmatose"]) {
        let ucmatose = "ucmatose -p PORT -c 20 -m";
        let outputs =
            pair(&format!("{ucmatose} -b 127.0.0.1"), &format!("{ucmatose} -s 127.0.0.1"));
        assert!(outputs.iter().all(|output| output.contains("return status 0")), "{outputs:?}");
    }
}

#[test]
fn the_synchronous_client_and_server_exchange_messages() {
    if installed(&["rdma_server", "rdma_client"]) {
        let outputs = pair("rdma_server -s 127.0.0.1 -p PORT", "rdma_client -s 127.0.0.1 -p PORT");
        assert!(outputs.iter().all(|output| output.contains("end 0")), "{outputs:?}");
    }
}

#[test]
fn a_thousand_queue_pairs_get_their_descriptors_or_are_refused_at_once() {
    let hard_limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    if !installed(&["ucmatose", "prlimit"])
        || !present(hard_limit.is_none_or(|limit| limit >= 4096), "a limit of 4096 descriptors")
    {
        return;
    }
    let ucmatose = "prlimit --nofile=1024:4096 ucmatose -p PORT -c 1000 -C 1";
    pair(&format!("{ucmatose} -b 127.0.0.1"), &format!("{ucmatose} -s 127.0.0.1"));

    let client = format!("prlimit --nofile=1024 ucmatose -p {} -c 1000 -s 127.0.0.1", free_port());
    let (status, output) = Running::start(&mut run(&client)).finish();
    assert!(status != Some(0) && output.contains("ulimit -Hn"), "{output}");
}

#[test]
fn ibv_rc_pingpong_connects_by_hand() {
    if installed(&["ibv_rc_pingpong"]) {
        // Polling, events, and the `ibv_wr_*` calls on an on-demand region.
        for options in ["", "-e", "-e -N -o"] {
            let server = format!("ibv_rc_pingpong -g 0 -c -n 20 -p PORT {options}");
            let [server, client] = pair(&server, &format!("{server} 127.0.0.1"));
            assert!(client.contains("20 iters") && !server.contains("invalid"), "{server}{client}");
        }
    }
}

fn perftest(tests: &[&str]) {
    if !installed(&["ib_write_bw"]) {
        return;
    }
    for test in tests {
        let server = format!("{test} -F -p PORT");
        let [_, client] = pair(&server, &format!("{server} 127.0.0.1"));
        let mut results = client.lines().skip_while(|line| !line.contains("#bytes")).skip(1);
        let size =
            results.next().and_then(|row| row.split_whitespace().next()?.parse::<u32>().ok());
        assert!(size.is_some(), "{client}");
    }
}

#[test]
fn perftest_runs_over_the_connection_manager() {
    perftest(&[
        "ib_write_bw -R -n 200 -b -q 8",
        "ib_read_bw -R -n 200 --odp -e",
        "ib_send_bw -R -n 200 -e",
        "ib_send_lat -R -n 20 -e",
        "ib_send_bw -R -n 1000 -s 1024 -b -q 8",
        "ib_atomic_bw -R -n 200",
        "ib_read_lat -R -n 20",
    ]);
}

#[test]
fn perftest_runs_on_queue_pairs_connected_by_hand() {
    perftest(&["ib_write_bw -n 200 -q 8", "ib_send_bw -n 600 --use-srq", "ib_atomic_lat -n 20"]);
}

#[test]
fn a_slow_receiver_slows_the_sender_and_a_polled_write_shows_whole() {
    // On iWARP, ib_send_bw divides by a third of the receive depth.
    perftest(&[
        "ib_send_bw -R -n 100 -r 3",
        "ib_send_lat -R -n 20 -r 1",
        "ib_write_lat -R -n 20 -s 1025",
    ]);
}

#[test]
fn stock_programs_run_with_a_key() {
    if !installed(&["rping", "ibv_rc_pingpong", "ib_write_bw"]) {
        return;
    }
    let folder = scratch();
    let key = folder.path().join("key");
    let made = Command::new(env!("CARGO_BIN_EXE_pageferry")).arg("keygen").arg(&key).output();
    assert!(made.unwrap().status.success());
    std::os::unix::fs::chown(&key, Some(folder.path().metadata().unwrap().uid()), None).unwrap();
    for (program, server, client) in [
        ("rping -V -C 10 -S 65535 -a 127.0.0.1", "-s", "-c"),
        ("ibv_rc_pingpong -g 0 -c -e -n 20", "", "127.0.0.1"),
        ("ib_write_bw -F -R -n 100 -b -q 2", "", "127.0.0.1"),
        ("ib_read_bw -F -n 100", "", "127.0.0.1"),
        ("ib_send_bw -F -R -n 100", "", "127.0.0.1"),
        ("ib_atomic_lat -F -R -n 20", "", "127.0.0.1"),
    ] {
        let both = format!("--key {} -- {program} -p PORT", key.display());
        pair(&format!("{both} {server}"), &format!("{both} {client}"));
    }
}

#[test]
fn qperf_is_stopped_by_its_alarm() {
    if installed(&["qperf"]) {
        let port = free_port();
        let _server = Running::serve(&mut run(&format!("qperf -lp {port}")), port);
        let client = format!("qperf 127.0.0.1 -lp {port} -cm1 -t 1 rc_lat rc_rdma_write_bw");
        let output = Running::start(&mut run(&client)).succeed();
        assert!(output.contains("latency") && output.contains("bw"), "{output}");
    }
}

#[test]
fn fio_writes_to_its_server() {
    if installed(&["fio"]) {
        let fio =
            "fio --name=job --ioengine=rdma --port=PORT --bs=64k --size=8m --iodepth=4 --thread";
        let [_, client] = pair(
            &format!("{fio} --rw=read"),
            &format!("{fio} --rw=write --hostname=127.0.0.1 --verb=write"),
        );
        assert!(client.contains("err= 0") && client.contains("io=8192KiB"), "{client}");
    }
}

#[test]
fn the_pyverbs_suite_passes_or_skips() {
    if present(Path::new("/usr/share/doc/rdma-core/tests").exists(), "python3-pyverbs") {
        let folder = scratch();
        let script = folder.path().join("pyverbs-suite");
        fs::write(&script, include_str!("../../../../scripts/pyverbs-suite")).unwrap();
        let output =
            Running::start(run("/usr/bin/python3").arg(script).arg("pageferry0")).succeed();
        let (passed, _) = output.lines().last().unwrap().split_once(" passed").expect(&output);
        assert!(passed.parse::<u32>().unwrap() >= 60, "{output}");
    }
}
