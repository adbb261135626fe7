//! Fills in the report from what the two QEMUs and the driver have seen.

use std::time::{Duration, Instant};

use pageferry_units::human::milliseconds;

use super::driver::Record;
use super::handover::{Doubt, Ending, Source};
use super::local::DeviceStatus;
use super::options::Options;
use super::report::{Outcome, Report, SideReport};
use super::side::Side;
use super::{doubt, preflight, workarounds};
use crate::qmp;

/// QEMU closes its connection, and only then are the counters and errors final, some 50 ms after a migration.
const TEARDOWN_PATIENCE: Duration = Duration::from_secs(1);

/// Reports that no migration of ours began. Another may have, so the outcome is what the two QEMUs say now.
pub(super) fn refuse(
    report: &mut Report,
    error: &anyhow::Error,
    source: &mut Side<'_>,
    destination: Option<&mut Side<'_>>,
    options: &Options,
) {
    let seen = source.look().filter(|look| !look.is_incoming()).map(|look| look.as_source());
    let ending = match seen {
        None => Ending::InDoubt(Doubt::Unseen),
        Some(Source::Holds | Source::Stranded) => Ending::Stayed,
        Some(Source::Sent) if destination.is_some_and(|it| preflight::has_arrived(source, it)) => {
            Ending::Moved
        }
        Some(_) => Ending::InDoubt(Doubt::OtherMigration),
    };
    conclude(report, ending, options);
    match ending {
        Ending::Moved => report.warnings.push(
            "nothing was done now: the source had already sent its guest, and the destination runs one like it"
                .to_owned(),
        ),
        Ending::InDoubt(Doubt::OtherMigration) => {
            report.reason = preflight::check_source(source).err().map(|error| error.to_string());
        }
        _ => report.reason = Some(format!("{error:#}")),
    }
    if ending == Ending::Stayed {
        note_run_state(report, source);
    }
}

pub(super) fn conclude(report: &mut Report, ending: Ending, options: &Options) {
    report.outcome = match ending {
        Ending::Moved => Outcome::Moved,
        Ending::Stayed => Outcome::Stayed,
        Ending::InDoubt(doubt) => {
            report.reason = Some(doubt.to_string());
            report.advice = doubt::advice(doubt, &options.from, &options.to);
            Outcome::InDoubt
        }
    };
}

pub(super) fn note_run_state(report: &mut Report, side: &Side<'_>) {
    if side.lost.is_none() {
        report.running = Some(side.seen.is_live());
        report.run_state = Some(side.seen.run_state.clone());
    }
}

pub(super) fn measure(
    report: &mut Report,
    record: &Record,
    source: &mut Side<'_>,
    sent_before: &DeviceStatus,
) {
    let last = record.samples.last();
    report.total_ms = Some(milliseconds(record.total));
    report.downtime_ms = record.downtime.map(milliseconds);
    report.passes = last.map(|sample| sample.pass);
    report.ram_bytes = last.map(|sample| sample.ram_bytes);
    report.transferred_bytes = last.map(|sample| sample.transferred_bytes);
    report.throttle_percent = record.samples.iter().map(|sample| sample.throttle_percent).max();

    let deadline = Instant::now() + TEARDOWN_PATIENCE;
    while let Some(status) = source.device_status().filter(|_| source.lost.is_none()) {
        if status.open_connections == 0 {
            report.wire = status.sent.since(&sent_before.sent);
        }
        if status.open_connections == 0 || Instant::now() >= deadline {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(super) fn explain_stay(
    report: &mut Report,
    record: &Record,
    source: &mut Side<'_>,
    destination: &mut Side<'_>,
) {
    destination.look();
    let device_error = source.device_status().and_then(|status| status.last_error);
    let sent = source.seen.migration.status.as_str();
    let reason = match &destination.lost {
        Some(qmp::Error::Closed) if destination.has_exited() && device_error.is_none() => {
            "the destination's QEMU ended".to_owned()
        }
        Some(error) if device_error.is_none() => format!("the destination was lost: {error}"),
        Some(_) => format!("the destination was lost: {}", device_error.unwrap_or_default()),
        None if !destination.seen.is_incoming() && destination.error.is_some() => {
            "the destination refused to resume the guest".to_owned()
        }
        None if sent == "completed" && !destination.seen.is_incoming() => {
            "another client resumed the source before the destination was".to_owned()
        }
        None if sent == "completed" => "the destination did not load the guest".to_owned(),
        None if sent == "cancelled" && !record.cancelled => {
            "another client cancelled the migration".to_owned()
        }
        None => match device_error.or(destination.seen.migration.error_desc.clone()) {
            Some(cause) => format!("the migration failed: {cause}"),
            None => "the migration failed; each QEMU says why on its standard error".to_owned(),
        },
    };
    report.reason = Some(record.gave_up.clone().unwrap_or(reason));
    if destination.history.connected {
        let advice = "Start a new destination before you try again, and never resume this one.";
        report.advice.push(advice.to_owned());
    }
    if record.ran_briefly {
        let warning =
            "the paused guest ran for a moment, as QEMU takes a guest back in no other way";
        report.warnings.push(warning.to_owned());
    }
}

pub(super) fn describe(side: &mut Side<'_>, outcome: Outcome, report: &mut SideReport) {
    let status = side.device_status().unwrap_or_default();
    report.qemu = Some(side.monitor.version().to_string());
    report.qemu_help = status.device.as_ref().map(|_| status.qemu_connections > 0);
    (report.device, report.security) = (status.device, status.security);
    report.error = side.error.clone();
    if outcome != Outcome::Moved {
        let failure = side.look().and_then(|look| look.migration.error_desc.clone());
        report.error = report.error.take().or(failure.filter(|text| !workarounds::is_mark(text)));
        report.device_error = status.last_error;
        report.log = side.new_log_lines();
    }
    report.error = report.error.take().or_else(|| side.lost.as_ref().map(ToString::to_string));
}
