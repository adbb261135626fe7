//! What a whole process shows: its exit, its threads and its descriptors. Each test here runs
//! itself again as a child, to have a process to itself.

use std::process::{Child, Command, Stdio};

use pageferry_verbs::{Access, Device, DeviceAddr, QueuePairConfig, RemoteAddr, RemoteKey};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{config, end, eventually, loopback};
use crate::fixture::{PATIENCE, assert_holds, noise};

const ROLE: &str = "PAGEFERRY_TEST_CHILD";

fn rerun(argument: &str) -> Child {
    rerun_under(Command::new("env"), argument)
}

fn rerun_under(mut wrapper: Command, argument: &str) -> Child {
    let test = std::thread::current().name().unwrap().to_owned();
    wrapper.arg(std::env::current_exe().unwrap()).args(["--exact", &test, "--nocapture"]);
    wrapper.env(ROLE, argument).stdout(Stdio::null()).spawn().unwrap()
}

/// Runs the calling test again where loopback carries 80 Mbit/s, and is true only there.
pub(super) fn is_behind_slow_link() -> bool {
    if std::env::var(ROLE).is_ok() {
        return true;
    }
    let shape = "PATH=$PATH:/usr/sbin; ip link set lo up mtu 9000 && \
                 tc qdisc add dev lo root tbf rate 80mbit burst 256k latency 5ms && exec \"$@\"";
    let namespace = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", shape, "sh"]);
        command
    };
    if namespace().arg("true").status().is_ok_and(|status| status.success()) {
        assert!(rerun_under(namespace(), "").wait().unwrap().success());
    } else {
        let lack = "this test needs user namespaces, iproute2 and the tbf queue";
        assert!(std::env::var_os("CI").is_none(), "{lack}");
        eprintln!("skipped: {lack}");
    }
    false
}

pub(super) fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
fn what_has_completed_survives_an_exit() {
    let (bytes, page) = (noise(1, 8 << 20), 4096);
    if let Ok(argument) = std::env::var(ROLE) {
        let [port, addr, key] =
            argument.split(' ').map(|word| word.parse::<u64>().unwrap()).collect::<Vec<_>>()[..]
        else {
            panic!()
        };
        let (client, far) = (
            end(&config()),
            RemoteAddr { addr: DeviceAddr(addr), key: RemoteKey(key.try_into().unwrap()) },
        );
        let _dialled = client
            .domain
            .device()
            .connect(&client.queue_pair, format!("127.0.0.1:{port}").parse().unwrap(), b"")
            .unwrap();
        let near = client.region(&bytes);
        for start in (0..bytes.len()).step_by(page) {
            client.queue_pair.write(0, near.slice(start..start + page), far.offset(start)).unwrap();
            client.sent();
        }
        std::process::exit(0);
    }
    let server = end(&config());
    let (listener, far) =
        (server.domain.device().listen(loopback()).unwrap(), server.blank(bytes.len()));
    let mut child =
        rerun(&format!("{} {} {}", listener.local_addr().port(), far.addr().0, far.remote_key().0));
    let accepted = listener.next(PATIENCE).unwrap().accept(&server.queue_pair, b"").unwrap();
    accepted.wait_ended(PATIENCE).unwrap();
    assert_holds(&far, 0, &bytes);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_thousand_connections_and_many_regions_need_no_threads_and_leak_nothing() {
    if std::env::var(ROLE).is_err() {
        return assert!(rerun("").wait().unwrap().success());
    }
    allow_many_descriptors();
    let device = Device::soft(config());
    let (domain, completions) = (device.domain().unwrap(), device.completion_queue(4096).unwrap());
    let buffer = domain.allocate(4096, Access::all_remote()).unwrap();
    let regions: Vec<_> = (0..100_000)
        .map(|_| domain.register(buffer.memory().clone(), Access::all_remote()).unwrap())
        .collect();
    let round = |connections: usize| {
        let listener = device.listen(loopback()).unwrap();
        let queue_pair = || domain.queue_pair(QueuePairConfig::new(&completions)).unwrap();
        let dialled: Vec<_> = (0..connections)
            .map(|_| queue_pair())
            .map(|client| (device.connect(&client, listener.local_addr(), b"").unwrap(), client))
            .collect();
        let _accepted: Vec<_> = (0..connections)
            .map(|_| queue_pair())
            .map(|server| (listener.next(PATIENCE).unwrap().accept(&server, b"").unwrap(), server))
            .collect();
        for ((_, client), region) in dialled.iter().zip(regions.iter().step_by(100)) {
            client.read(0, buffer.slice(0..8), region.remote(8)).unwrap();
        }
        (0..connections).for_each(|_| _ = completions.wait(PATIENCE).unwrap().check().unwrap());
        count("/proc/self/task")
    };
    let before = count("/proc/self/fd");
    let threads = round(1000);
    let cores = std::thread::available_parallelism().unwrap().get().max(4);
    assert!(threads <= cores + 2, "{threads} threads");
    // Each of the device's threads keeps three descriptors.
    eventually(|| count("/proc/self/fd") <= before + 3 * cores.min(32));
}
