//! Real migrations with a fault at a random moment, all from one QEMU, which must leak nothing.
//!
//! Every kind strikes once in mid-copy. `PAGEFERRY_FAULTS` sets the number of further faults, which strike
//! anywhere, and `PAGEFERRY_FAULT_SEED` the seed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use pageferry_lab::{Machine, Qemu};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const STALL_TIMEOUT: &str = "--stall-timeout=1500ms";
/// For what the allocator keeps.
const MEMORY_SLACK_KIB: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    KillDestination,
    FreezeDestination,
    PauseDestination,
    PauseSource,
    Terminate,
    CancelFromOutside,
    CutOneLane,
    SilenceLink,
    /// Only with a key: in clear, the wire relies on TCP to deliver what was sent.
    GarbleLink,
}

fn faults(encrypted: bool) -> Vec<Fault> {
    use Fault::*;
    let always = [
        KillDestination,
        FreezeDestination,
        PauseDestination,
        PauseSource,
        Terminate,
        CancelFromOutside,
        CutOneLane,
        SilenceLink,
    ];
    always.into_iter().chain(encrypted.then_some(GarbleLink)).collect()
}

#[derive(Clone, Copy, Debug)]
enum Moment {
    /// In a copy that is held back until the fault has struck.
    MidCopy,
    /// A while after an event of the source.
    After { event: &'static str, delay: Duration },
}

impl Moment {
    /// Anywhere in a migration like the one of this `report`, but a third of the time in its short handover.
    fn within(report: &Value, dice: &mut Rng) -> Self {
        let (event, span) =
            if dice.u8(..3) == 0 { ("STOP", "downtime_ms") } else { ("MIGRATION", "total_ms") };
        Self::After {
            event,
            delay: Duration::from_secs_f64(report[span].as_f64().unwrap() / 1e3 * dice.f64()),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Footprint {
    descriptors: usize,
    threads: usize,
    memory_kib: u64,
}

impl Footprint {
    fn of(qemu: &Qemu) -> Self {
        let count =
            |folder| fs::read_dir(format!("/proc/{}/{folder}", qemu.pid())).unwrap().count();
        let status = fs::read_to_string(format!("/proc/{}/status", qemu.pid())).unwrap();
        let memory = status.lines().find_map(|line| {
            line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok()
        });
        Self { descriptors: count("fd"), threads: count("task"), memory_kib: memory.unwrap() }
    }

    fn within(self, limit: Self) -> bool {
        self.descriptors <= limit.descriptors
            && self.threads <= limit.threads
            && self.memory_kib <= limit.memory_kib + MEMORY_SLACK_KIB
    }
}

/// Its two monitors listen, and we are connected to one of them.
fn has_only_its_monitors(qemu: &Qemu) -> bool {
    let targets = fs::read_dir(format!("/proc/{}/fd", qemu.pid()))
        .unwrap()
        .flat_map(|entry| fs::read_link(entry?.path()));
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count() == 3
}

/// A QEMU that froze just after it got the guest could not be told to.
fn remove_port_lock(qemu: &mut Qemu) {
    for device in qemu.monitor.run("query-chardev").unwrap().as_array().unwrap() {
        if device["label"].as_str().unwrap().starts_with("pageferry-port-") {
            // The command's own request may still be queued.
            let _ = qemu.monitor.call("chardev-remove", json!({"id": device["label"]}));
        }
    }
}

struct Trial {
    machine: Machine,
    wrapper: Vec<OsString>,
    source: Qemu,
}

impl Trial {
    /// Migrates once, checks where the guest is, and leaves it running on the source.
    fn migrate(&mut self, fault: Option<(Fault, Moment)>, dice: &mut Rng) -> Value {
        let (source, mut destination, relay) =
            (&mut self.source, destination(&self.machine, &self.wrapper), Relay::new());
        let mut options = vec![STALL_TIMEOUT];
        options.extend(relay.options().into_iter().chain(dice.bool().then_some("--pin-all=false")));
        let is_held = matches!(fault, Some((_, Moment::MidCopy)));
        options.extend(is_held.then_some("--bandwidth=1MiB/s"));
        let migration = Migration::start(source, &destination, &options);
        if let Some((fault, moment)) = fault {
            if let Moment::After { event, delay } = moment {
                wait_for_event(source, event);
                std::thread::sleep(delay);
            } else {
                wait_for_copying(source);
            }
            let pause = |pid| {
                signal(pid, Signal::STOP);
                std::thread::sleep(Duration::from_millis(200));
                signal(pid, Signal::CONT);
            };
            match fault {
                Fault::KillDestination => signal(destination.pid(), Signal::KILL),
                Fault::FreezeDestination => signal(destination.pid(), Signal::STOP),
                Fault::PauseDestination => pause(destination.pid()),
                Fault::PauseSource => pause(source.pid()),
                Fault::Terminate => signal(migration.pid(), Signal::TERM),
                Fault::CancelFromOutside => drop(source.monitor.run("migrate_cancel").unwrap()),
                Fault::CutOneLane => relay.link.cut_one(dice.usize(..), 2),
                Fault::SilenceLink => relay.link.go_silent(),
                Fault::GarbleLink => relay.link.garble(),
            }
        }
        let is = |kind| fault.is_some_and(|(fault, _)| fault == kind);
        let is_harmless = is(Fault::PauseDestination) || is(Fault::PauseSource);
        if is_held && is_harmless {
            assert_eq!(source.monitor.run("query-migrate").unwrap()["status"], "active");
            lift_the_limit(source);
        }
        let report = migration.end().report();
        if is_held {
            assert_eq!(report["outcome"], if is_harmless { "moved" } else { "stayed" }, "{report}");
        }
        signal(destination.pid(), Signal::CONT);

        match report["outcome"].as_str().unwrap() {
            "stayed" => assert_stayed(source, &mut destination),
            "moved" if !is(Fault::KillDestination) => {
                assert_moved(source, &mut destination);
                if is(Fault::FreezeDestination) {
                    remove_port_lock(&mut destination);
                }
                wait_until("the destination has closed its sockets", || {
                    has_only_its_monitors(&destination)
                });
            }
            // Struck with `cont` already on its way, or just after.
            _ if is(Fault::KillDestination) || is(Fault::FreezeDestination) => {
                assert!(
                    report["outcome"] == "moved"
                        || report["reason"].to_string().contains("told to resume"),
                    "{report}"
                );
                assert_eq!(source.run_state().unwrap(), "postmigrate");
            }
            _ => panic!("{report}"),
        }
        for log in [source.log(), destination.log()] {
            assert!(!log.contains("panicked"), "{log}");
        }
        drop((destination, relay));
        source.monitor.run("cont").unwrap();
        wait_until("the source has closed its sockets", || has_only_its_monitors(source));
        source.monitor.take_events();
        report
    }
}

fn run_trials(options: &[&str], count: u64, seed: u64) {
    let (machine, wrapper) = (
        Machine { dirty_rate: 20 * MIB, ..machine() },
        soft(&[options, &[STALL_TIMEOUT]].concat()),
    );
    let mut trial = Trial { source: source(&machine, &wrapper), machine, wrapper };
    let (mut dice, mut outcomes) = (Rng::with_seed(seed), BTreeMap::<String, u32>::new());

    // The first migration starts the device's threads, and shows how long one takes.
    let mut quickest = trial.migrate(None, &mut dice);
    let baseline = Footprint::of(&trial.source);
    let mut faults = faults(!options.is_empty());
    dice.shuffle(&mut faults);
    for (number, &fault) in (0..faults.len() as u64 + count).zip(faults.iter().cycle()) {
        let is_first_round = number < faults.len() as u64;
        let moment =
            if is_first_round { Moment::MidCopy } else { Moment::within(&quickest, &mut dice) };
        println!("seed {seed}, number {number}: {fault:?} at {moment:?}");
        let report = trial.migrate(Some((fault, moment)), &mut dice);
        *outcomes.entry(report["outcome"].as_str().unwrap().to_owned()).or_default() += 1;
        // One slow migration must not push the later faults past the end of theirs.
        if report["outcome"] == "moved"
            && report["total_ms"].as_f64() < quickest["total_ms"].as_f64()
        {
            quickest = report;
        }

        let deadline = Instant::now() + Duration::from_secs(15);
        while !Footprint::of(&trial.source).within(baseline) {
            assert!(
                Instant::now() < deadline,
                "{baseline:?} grew to {:?}",
                Footprint::of(&trial.source)
            );
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    println!("{outcomes:?}; from {baseline:?} to {:?}", Footprint::of(&trial.source));
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn in_clear() {
    run_trials(&[], setting("PAGEFERRY_FAULTS", 12) / 2, setting("PAGEFERRY_FAULT_SEED", 1));
}

#[test]
fn with_a_key() {
    let folder = tempfile::tempdir().unwrap();
    let count = setting("PAGEFERRY_FAULTS", 12).div_ceil(2);
    run_trials(
        &["--key", &keygen(folder.path(), "key")],
        count,
        !setting("PAGEFERRY_FAULT_SEED", 1),
    );
}
