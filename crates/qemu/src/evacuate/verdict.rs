//! Where a guest is after `virsh migrate`, from what the hosts show and not only from what it says.

use std::thread;
use std::time::{Duration, Instant};

use super::hosts::Hosts;
use crate::migrate::Outcome;
use crate::virsh::{State, Virsh};

/// How long libvirt may take to clean up after a `virsh` that has ended.
const SETTLING: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// Where the guest is, and what the operator should know or do.
pub(super) type Verdict = (Outcome, Option<String>);

/// The guest's state once no migration is under way; `None` if that cannot be seen.
pub(super) fn settled(host: &Virsh, uuid: &str, is_destination: bool) -> Option<State> {
    let deadline = Instant::now() + SETTLING;
    loop {
        match host.look(uuid) {
            Ok((State::Migrating, _)) if is_destination => {}
            Ok((state, job)) if !job.exists() => return Some(state),
            _ => {}
        }
        if Instant::now() >= deadline {
            return None;
        }
        thread::sleep(LOOK_EVERY);
    }
}

/// Whether a guest that is absent from `destination` may have run there. Its disks would then be
/// newer than the memory on the source.
pub(super) fn may_have_run(destination: &Virsh, uuid: &str) -> bool {
    match destination.last_job(uuid) {
        Ok(job) => job.is_arrival(),
        // libvirt has no record of a guest that it does not know.
        Err(_) => destination.lists(uuid, &["--all"]).unwrap_or(true),
    }
}

/// Where the guest `uuid` is after a `virsh migrate` that has ended with `error`.
pub(super) fn after(error: Option<&str>, uuid: &str, hosts: &Hosts) -> Verdict {
    let (source, destination) = (&hosts.source.virsh, &hosts.destination.virsh);
    let here = settled(source, uuid, false);
    let Some(error) = error else {
        return match here {
            Some(State::Absent) => (Outcome::Moved, None),
            _ => doubt(here, Some(State::Running), uuid),
        };
    };
    if error.starts_with("failed to connect to the hypervisor") {
        return (Outcome::Stayed, None);
    }
    let there = || settled(destination, uuid, true);
    match here {
        Some(State::Migrating) => resume_if_alone(hosts, there(), uuid),
        // The guard lets libvirt resume it only if the destination lacks it.
        Some(State::Running) => (Outcome::Stayed, None),
        Some(State::Paused) => match there() {
            Some(State::Absent) => (Outcome::Stayed, None),
            there => doubt(here, there, uuid),
        },
        Some(State::Absent) => match there() {
            Some(State::Absent) => (Outcome::Stayed, Some("it was shut down meanwhile".into())),
            Some(_) => (Outcome::Moved, None),
            None => doubt(here, None, uuid),
        },
        None => doubt(here, there(), uuid),
    }
}

fn resume_if_alone(hosts: &Hosts, there: Option<State>, uuid: &str) -> Verdict {
    if there == Some(State::Absent) && may_have_run(&hosts.destination.virsh, uuid) {
        let advice = format!(
            "it is paused on the source, but may have run on the destination and been shut off. If \
             so, its disks have changed: run `virsh destroy {uuid}` and `virsh undefine {uuid}` on \
             the source, and do not resume it"
        );
        return (Outcome::InDoubt, Some(advice));
    }
    if there == Some(State::Absent) && hosts.source.virsh.run(&["resume", uuid]).is_ok() {
        return (Outcome::Stayed, None);
    }
    doubt(Some(State::Paused), there, uuid)
}

/// For a guest that is in the state `here` on the source and `there` on the destination.
pub(super) fn doubt(here: Option<State>, there: Option<State>, uuid: &str) -> Verdict {
    let describe = |state| match state {
        None => "cannot be seen",
        Some(State::Absent) => "is not",
        Some(State::Running) => "runs",
        Some(State::Migrating | State::Paused) => "is paused",
    };
    let advice = format!(
        "it {} on the source and {} on the destination. If the destination has it, run `virsh \
         destroy {uuid}` and `virsh undefine {uuid}` on the source. Run `virsh resume {uuid}` there \
         only if you are sure that no other host has it",
        describe(here),
        describe(there)
    );
    (Outcome::InDoubt, Some(advice))
}
