//! One guest: its checks, and then one step of its plan after the other until it has moved.

use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use pageferry_relay::Depth;
use pageferry_units::human::milliseconds;

use super::attempt::{self, Context, Ending, Subject};
use super::hosts::{Entry, Hosts};
use super::options::Options;
use super::plan::{self, Arrival, Step};
use super::report::GuestReport;
use super::route::Route;
use super::{disks, verdict};
use crate::migrate::Outcome;
use crate::virsh::{Job, State};
use crate::xml::{Definition, UNREACHABLE_LIMIT_KIB};

/// How often a step is repeated because another program had its port on the destination.
const PORT_RETRIES: usize = 5;

/// What is to be done with a guest.
enum Finding {
    Movable(Box<Subject>),
    /// Nothing: it has moved already, or only the operator can go on.
    Settled(verdict::Verdict),
}

/// It asks the hosts anew, as a guest's turn may come long after the survey.
fn examine(entry: &Entry, hosts: &Hosts, options: &Options) -> anyhow::Result<Finding> {
    let (uuid, source) = (&entry.uuid, &hosts.source.virsh);
    let (here, job) = source.look(uuid)?;
    ensure!(
        !job.exists(),
        "libvirt is busy with it (see `virsh domjobinfo {uuid}`); run this again afterwards"
    );
    let there = match hosts.destination.virsh.look(uuid) {
        Err(_) if here == State::Migrating => None,
        seen => Some(seen.context("cannot reach the destination's libvirt")?.0),
    };
    match (here, there) {
        (State::Absent, Some(State::Absent)) => {
            bail!("it is shut off, and only running guests are moved")
        }
        (State::Absent, _) => {
            return Ok(Finding::Settled((Outcome::Moved, Some("it was there already".into()))));
        }
        (State::Running | State::Paused, Some(State::Absent)) => {}
        _ => return Ok(Finding::Settled(verdict::doubt(Some(here), there, uuid))),
    }
    let definition = |flag| {
        let xml = source.run(&["dumpxml", "--security-info", flag, uuid])?;
        Definition::parse(&xml).context("cannot read its definition")
    };
    let live = definition("--migratable")?;
    // With --migratable, a stored definition would get this host's processor model.
    let stored = source.lists(uuid, &["--persistent"])?.then(|| definition("--inactive"));
    let (stored, autostarts) = (stored.transpose()?, source.lists(uuid, &["--autostart"])?);
    let limit = source.run(&["migrate-getmaxdowntime", uuid])?;
    let disks = disks::to_copy(&live, hosts, options)?;
    let max_downtime =
        Duration::from_millis(limit.trim().parse().context("it has no downtime limit")?);
    let guest = Subject { uuid: uuid.clone(), live, stored, autostarts, disks, max_downtime };
    Ok(Finding::Movable(Box::new(guest)))
}

/// What [`evacuate`] would try first, and how long that would take.
pub(super) fn foresee(
    entry: &Entry,
    hosts: &Hosts,
    options: &Options,
    route: Result<&Route, &anyhow::Error>,
) -> GuestReport {
    GuestReport::of(entry, |report| {
        let guest = match examine(entry, hosts, options)? {
            Finding::Movable(guest) => guest,
            Finding::Settled(verdict) => return Ok(Some(verdict)),
        };
        let route = route.map_err(|error| anyhow::anyhow!("{error:#}"))?;
        if !options.copy_storage && hosts.is_on_source {
            report.notes.extend(disks::left_behind(&guest.live));
        }
        let steps = plan::steps(&guest.uuid, &guest.live, hosts, route);
        report.take(steps[0], route, &guest.disks);
        let bytes = disks::bytes_in_use(&guest, hosts)?;
        let time =
            route.bytes_per_second.map(|rate| Duration::try_from_secs_f64(bytes as f64 / rate));
        report.transferred_bytes = Some(bytes);
        report.total_ms = time.and_then(Result::ok).map(milliseconds);
        Ok(None)
    })
}

/// Moves the guest if it can.
pub(super) fn evacuate(entry: &Entry, context: &Context<'_>) -> GuestReport {
    let (Context { hosts, options, .. }, start) = (context, Instant::now());
    GuestReport::of(entry, |report| {
        ensure!(!context.interrupt.happened(), "interrupted");
        let guest = match examine(entry, hosts, options)? {
            Finding::Movable(guest) => guest,
            Finding::Settled(verdict) => return Ok(Some(verdict)),
        };
        let result = try_steps(&guest, context, report);
        if matches!(result, Ok((Outcome::Moved, _))) {
            report.total_ms = Some(milliseconds(start.elapsed()));
            welcome(&guest, hosts, report);
        }
        result.map(Some)
    })
}

/// An error means that the guest has stayed.
fn try_steps(
    guest: &Subject,
    context: &Context<'_>,
    report: &mut GuestReport,
) -> anyhow::Result<verdict::Verdict> {
    let Context { hosts, options, .. } = context;
    let check = || Route::check(hosts, options, Depth::Quick);
    let mut route = check()?;
    let mut steps = plan::steps(&guest.uuid, &guest.live, hosts, &route).into_iter();
    let (mut step, mut port_retries) = (steps.next().context("it has no way")?, 0..PORT_RETRIES);
    let mut setbacks = Vec::new();
    loop {
        report.take(step, &route, &guest.disks);
        let ending = match lend_limit(UNREACHABLE_LIMIT_KIB, guest, step, hosts) {
            Ok(()) => attempt::run(guest, step, &route, context)
                .inspect_err(|_| restore(guest, step, hosts))?,
            Err(error) => Ending { error: Some(format!("{error:#}")), ..Ending::default() },
        };
        report.throttle_percent = ending.throttle_percent;
        let verdict = verdict::after(ending.error.as_deref(), &guest.uuid, hosts);
        let error = ending.error.as_deref().unwrap_or("libvirt did not end it on the source");
        if verdict.0 != Outcome::Moved {
            restore(guest, step, hosts);
        }
        if verdict != (Outcome::Stayed, None) {
            let why = ending.cancelled.unwrap_or_else(|| error.into());
            report.reason = (verdict.0 != Outcome::Moved).then_some(why);
            report.notes.append(&mut setbacks);
            return Ok(verdict);
        }
        if let Some(why) = ending.cancelled {
            bail!(why);
        }
        if error.contains("RDMA ERROR: connecting") {
            hosts.direct_way_is_shut.store(true, Ordering::Relaxed);
        }
        let port_was_taken = ["already in use", "reserve port"].iter().any(|it| error.contains(it));
        if !(port_was_taken && port_retries.next().is_some()) {
            // Another definition helps only a QEMU that did not start; and an operator's abort stands.
            let may_help = (step.is_direct || !ending.has_begun) && !error.contains("canceled by");
            let Some(next) = steps.next().filter(|_| may_help) else { bail!(with_cure(error)) };
            setbacks.push(format!("{}: {error}", setback(step, next)));
            step = next;
        }
        route = check()?;
    }
}

/// For `rdma://`, the source wants a `hard_limit` too. -1 takes it away again.
fn lend_limit(kib: impl Display, guest: &Subject, step: Step, hosts: &Hosts) -> anyhow::Result<()> {
    if step.is_direct && guest.live.hard_limit_kib.is_none() {
        let limit = format!("--hard-limit={kib}");
        hosts.source.virsh.run(&["memtune", &guest.uuid, "--live", &limit])?;
    }
    Ok(())
}

/// Takes back what an attempt has changed on the source. That has to wait for the end of libvirt's
/// job, which resets the downtime limit to ours. It fails only if the guest or its libvirt is gone.
fn restore(guest: &Subject, step: Step, hosts: &Hosts) {
    let _ = lend_limit(-1, guest, step, hosts);
    let _ = hosts.source.virsh.set_max_downtime(&guest.uuid, guest.max_downtime);
}

fn setback(failed: Step, next: Step) -> &'static str {
    match next.arrival {
        _ if failed.is_direct => "the direct way failed",
        Arrival::Unwrapped => "it did not start under the destination's wrapper",
        _ => "it did not start with the hard_limit that the direct way needs",
    }
}

fn with_cure(error: &str) -> String {
    let cure = if error.contains("without shared storage") {
        "; give --copy-storage"
    } else if error.contains("no storage pool with matching target path") {
        "; make that folder a pool on the destination: `virsh pool-create-as NAME dir --target FOLDER`"
    } else if error.contains("storage:///system") {
        "; the destination cannot create the disk: install libvirt's storage driver there \
         (libvirt-daemon-driver-storage), or make a file of the same size and format"
    } else {
        ""
    };
    format!("{error}{cure}")
}

/// Reads the figures of the move, and carries over what libvirt does not.
fn welcome(guest: &Subject, hosts: &Hosts, report: &mut GuestReport) {
    let destination = &hosts.destination.virsh;
    if guest.autostarts
        && let Err(error) = destination.run(&["autostart", &guest.uuid])
    {
        report.notes.push(format!("it no longer starts with its host: {error:#}"));
    }
    if let Some(job) = destination.last_job(&guest.uuid).ok().filter(Job::exists) {
        report.downtime_ms = job.downtime().map(milliseconds);
        report.transferred_bytes = Some(job.get("data_processed"));
    }
}
