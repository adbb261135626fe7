//! One `virsh migrate`, watched until it ends.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::bail;
use pageferry_units::input::Address;

use super::guard::Guard;
use super::hosts::Hosts;
use super::options::Options;
use super::plan::Step;
use super::route::{PortPool, Route};
use crate::interrupt::Interrupt;
use crate::migrate::{Sample, Watcher};
use crate::virsh::{Call, Job, State, file_with};
use crate::xml::Definition;

/// How soon Ctrl-C is noticed.
const TICK: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long a migration may stand still.
const STALL: Duration = Duration::from_secs(60);
/// How long a `virsh` that we have cancelled may go on while the source shows no migration.
const GRACE: Duration = Duration::from_secs(2);
const SILENT: &str = "the destination's libvirt does not answer";
/// QEMU slows a guest down no further than this, in percent.
const FULL_THROTTLE: u64 = 99;
/// Passes over memory that a guest is given at full throttle.
const PASSES_OF_GRACE: u64 = 30;

/// A QEMU that waits for no `switchover-ack` may take the rate of compressed memory for that of the
/// link, and pause its guest before the relay can hold it back. So until it has sent the busy pages
/// once more, and knows their rate, it gets this share of its downtime limit.
const EARLY_SHARE: u32 = 8;
/// Then it gets this share. What waits in its socket comes on top, and on a slow link that is as much again.
const STREAM_SHARE: u32 = 2;
/// The pass that follows the first one over busy pages.
const INFORMED_PASS: u64 = 3;

/// What all attempts for one guest share.
pub(super) struct Context<'a> {
    pub hosts: &'a Hosts,
    pub options: &'a Options,
    pub interrupt: &'a Interrupt,
    pub ports: &'a PortPool,
    pub watcher: &'a dyn Watcher,
}

/// A running guest, as it is just before its move.
pub(super) struct Subject {
    pub uuid: String,
    pub live: Definition,
    pub stored: Option<Definition>,
    pub autostarts: bool,
    /// The targets of the disks to copy.
    pub disks: Vec<String>,
    /// Its QEMU's own downtime limit.
    pub max_downtime: Duration,
}

/// How `virsh migrate` ended.
#[derive(Debug, Default)]
pub(super) struct Ending {
    pub error: Option<String>,
    /// Why we ended it, if we did.
    pub cancelled: Option<String>,
    /// Whether it was seen to copy.
    pub has_begun: bool,
    pub throttle_percent: u64,
}

/// An error means that `virsh` was not started.
pub(super) fn run(
    guest: &Subject,
    step: Step,
    route: &Route,
    context: &Context<'_>,
) -> anyhow::Result<Ending> {
    let Context { hosts, ports, .. } = context;
    let lease = || route.ports.map(|range| ports.take(range)).transpose();
    let memory_port = lease()?;
    let disk_port = if guest.disks.is_empty() { None } else { lease()? };
    let rewrite = |xml| step.arrival.rewrite(xml, &guest.live).map(|xml| file_with(&xml));
    let live = rewrite(&guest.live).transpose()?;
    let stored = guest.stored.as_ref().and_then(rewrite).transpose()?;

    let mut words = vec!["migrate".to_owned()];
    let mut add = |flags: &[&str]| words.extend(flags.iter().map(|flag| format!("--{flag}")));
    // QEMU throttles only a guest that keeps dirtying more than half of what is sent.
    add(&["live", "auto-converge", "abort-on-error"]);
    if guest.stored.is_some() {
        add(&["persistent", "undefinesource"]);
    }
    if step.is_direct {
        add(&["rdma-pin-all"]);
    }
    if !guest.disks.is_empty() {
        add(&["copy-storage-all", "copy-storage-synchronous-writes"]);
    }
    // On a NIC, QEMU refuses libvirt's default of `[::]`.
    let listen = (step.is_direct && !route.is_encrypted).then_some(hosts.address);
    let path = |file: &tempfile::NamedTempFile| file.path().display().to_string();
    let values = [
        ("domain", Some(guest.uuid.clone())),
        ("desturi", Some(hosts.destination.virsh.uri.clone())),
        ("migrateuri", Some(uri(step, hosts.address, memory_port.as_deref().copied()))),
        ("listen-address", listen.map(|address| address.to_string())),
        ("migrate-disks", Some(guest.disks.join(",")).filter(|list| !list.is_empty())),
        ("disks-port", disk_port.as_deref().map(u16::to_string)),
        ("xml", live.as_ref().map(path)),
        ("persistent-xml", stored.as_ref().map(path)),
    ];
    words.extend(
        values.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))),
    );

    if context.interrupt.happened() {
        bail!("interrupted");
    }
    let guard = Guard::start(&guest.uuid, context.options)?;
    tracing::debug!("virsh {words:?}");
    let limit = context.options.max_downtime.unwrap_or(guest.max_downtime);
    let (early, limit) =
        if step.is_direct { (limit, limit) } else { (limit / EARLY_SHARE, limit / STREAM_SHARE) };
    if early != guest.max_downtime {
        hosts.source.virsh.set_max_downtime(&guest.uuid, early)?;
    }
    let call = Call::start(&guard.uri, &Vec::from_iter(words.iter().map(String::as_str)))?;
    let mut ending = watch(&call, &guest.uuid, (early != limit).then_some(limit), context);
    ending.error = call.finish(Duration::ZERO).map_or_else(|it| Some(it.to_string()), Result::err);
    Ok(ending)
}

fn uri(step: Step, host: IpAddr, port: Option<u16>) -> String {
    let scheme = if step.is_direct { "rdma" } else { "tcp" };
    format!("{scheme}://{}", Address { host: host.to_string(), port })
}

/// Returns when `virsh` has ended, or has to be killed.
fn watch(
    call: &Call,
    uuid: &str,
    mut later_limit: Option<Duration>,
    context: &Context<'_>,
) -> Ending {
    let (source, start) = (&context.hosts.source.virsh, Instant::now());
    let (mut ending, mut course) = (Ending::default(), Course::default());
    let (mut next_look, mut last_seen) = (LOOK_EVERY / 2, Duration::ZERO);
    while !call.ends_within(TICK) {
        if context.interrupt.happened() && ending.cancelled.is_none() {
            (ending.cancelled, next_look) = (Some("interrupted".into()), Duration::ZERO);
        }
        if start.elapsed() < next_look {
            continue;
        }
        let seen = source.look(uuid);
        let now = start.elapsed();
        next_look = now + if ending.cancelled.is_some() { 4 * TICK } else { LOOK_EVERY };
        let Ok((state, job)) = seen else { continue };
        if !job.is_migration() {
            // virsh waits for ever for a destination that takes its call and then says nothing.
            if now - last_seen >= if ending.cancelled.is_some() { GRACE } else { STALL } {
                ending.cancelled.get_or_insert(SILENT.into());
                break;
            }
            continue;
        }
        last_seen = now;
        let order = course.advance(now, state, &job);
        ending.has_begun |= job.get("data_processed") > 0;
        ending.throttle_percent = ending.throttle_percent.max(course.sample.throttle_percent);
        context.watcher.sampled(&course.sample);
        if course.sample.pass >= INFORMED_PASS && state != State::Migrating {
            later_limit = later_limit.filter(|&it| source.set_max_downtime(uuid, it).is_err());
        }
        match order {
            Order::GoOn => {}
            Order::Cancel(why) => _ = ending.cancelled.get_or_insert(why.into()),
            Order::Abandon => {
                ending.cancelled = Some(SILENT.into());
                break;
            }
        }
        if ending.cancelled.is_some() {
            // It fails if the job has just ended. An early one is lost, so it is repeated.
            let _ = source.run(&["domjobabort", uuid]);
        }
    }
    ending
}

#[derive(Debug, PartialEq, Eq)]
enum Order {
    GoOn,
    Cancel(&'static str),
    /// Kill `virsh`. In the handover, that leaves the source paused.
    Abandon,
}

/// How far the copy has come, and since when it has looked bad.
#[derive(Default)]
struct Course {
    sample: Sample,
    last_progress: Duration,
    first_pass_at_full_throttle: Option<u64>,
}

impl Course {
    fn advance(&mut self, now: Duration, state: State, job: &Job) -> Order {
        let (before, sent) = (&self.sample, job.get("data_processed"));
        let growth = sent.saturating_sub(before.transferred_bytes);
        if growth > 0 || job.get("data_remaining") != before.remaining_bytes {
            self.last_progress = now;
        }
        self.sample = Sample {
            elapsed: now,
            pass: job.get("memory_iteration"),
            ram_bytes: job.get("data_total"),
            remaining_bytes: job.get("data_remaining"),
            transferred_bytes: sent,
            bytes_per_second: (growth as f64 / (now - before.elapsed).as_secs_f64()).round(),
            dirty_bytes_per_second: job.get("memory_dirty_rate") * job.get("memory_page_size"),
            throttle_percent: job.get("auto_converge_throttle"),
            ..Sample::default()
        };
        let pass = self.sample.pass;
        let has_stalled = now - self.last_progress >= STALL;
        if state == State::Migrating && job.is_copied() {
            if has_stalled { Order::Abandon } else { Order::GoOn }
        } else if now - self.last_progress >= 2 * STALL {
            // Cancelling does not reach a `virsh` that waits for the destination to start its QEMU.
            Order::Abandon
        } else if has_stalled {
            Order::Cancel("nothing was sent for a minute")
        } else if self.sample.throttle_percent >= FULL_THROTTLE
            && pass >= *self.first_pass_at_full_throttle.get_or_insert(pass) + PASSES_OF_GRACE
        {
            Order::Cancel(
                "the guest dirties memory faster than it is sent, although slowed by 99%: raise \
                 --max-downtime, or give --at-once 1",
            )
        } else {
            Order::GoOn
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a copy is ended, and how, when `at` gives its figures.
    fn end(state: State, at: impl Fn(u64) -> String) -> Option<(u64, Order)> {
        let mut course = Course::default();
        let mut order = |at_second, text: String| {
            course.advance(Duration::from_secs(at_second), state, &Job::parse(&text))
        };
        (1..1000).map(|second| (second, order(second, at(second)))).find(|it| it.1 != Order::GoOn)
    }

    #[test]
    fn a_copy_is_ended_only_when_it_cannot_finish() {
        let sent =
            |bytes| format!("memory_total: 9\nmemory_remaining: 1\ndata_processed: {bytes}\n");
        assert_eq!(end(State::Running, |second| sent(second / 30)), None);
        // An operator may pause a guest to let its copy finish.
        assert_eq!(end(State::Migrating, sent), None);
        assert_eq!(end(State::Running, |second| sent(second.min(5))).unwrap().0, 65);
        let throttled = |second: u64| {
            let throttle = second.min(99);
            sent(second)
                + &format!("memory_iteration: {second}\nauto_converge_throttle: {throttle}")
        };
        assert_eq!(end(State::Running, throttled).unwrap().0, 129);
        assert_eq!(end(State::Migrating, |_| "memory_total: 9".into()), Some((60, Order::Abandon)));
    }

    #[test]
    fn a_virsh_that_outlasts_its_cancelling_is_killed() {
        let order = |now| Course::default().advance(now, State::Running, &Job::default());
        assert!(matches!(order(STALL), Order::Cancel(_)));
        assert_eq!(order(2 * STALL), Order::Abandon);
    }
}
