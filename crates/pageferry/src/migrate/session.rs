//! One migration from beginning to end: check, prepare, drive, put back, report.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use pageferry_verbs::SoftConfig;
use serde_json::json;

use super::driver::{Driver, Verdict};
use super::handover::{Doubt, Ending};
use super::limits::Limits;
use super::local::DeviceStatus;
use super::preflight::{self, EarlierMigration};
use super::progress::Progress;
use super::report::{Outcome, Report, SideReport, Wire};
use super::settings::{self, Settings};
use super::side::{Role, Side};
use super::{Args, doubt};
use crate::interrupt::Interrupt;
use crate::output::milliseconds;
use crate::qmp::{self, Version};

/// QEMU closes its connection, and only then are the counters and errors final, some 50 ms after a migration.
const TEARDOWN_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_WITH_EXIT_ON_ERROR: Version = Version { major: 9, minor: 1 };

/// Whatever goes wrong ends up in the report.
pub(super) fn migrate(args: &Args, interrupt: &Interrupt, progress: &mut Progress) -> Report {
    let mut report = Report::new(&args.from, &args.to);
    if let Err(error) = check_and_migrate(args, interrupt, progress, &mut report) {
        if error.is::<EarlierMigration>() {
            doubt_it(&mut report, Doubt::EarlierMigration, args);
        }
        report.reason = Some(format!("{error:#}"));
    }
    report
}

fn check_and_migrate(
    args: &Args,
    interrupt: &Interrupt,
    progress: &mut Progress,
    report: &mut Report,
) -> anyhow::Result<()> {
    let mut source = Side::connect(Role::Source, &args.from, args.stall_timeout)?;
    let state = match preflight::check_source(&mut source) {
        Err(error) if error.is::<EarlierMigration>() && has_moved(&mut source, args) => {
            (report.outcome, report.running) = (Outcome::Moved, Some(true));
            let warning = "nothing was done now: the source had already sent its guest, and the destination runs one like it";
            report.warnings.push(warning.to_owned());
            return Ok(());
        }
        state => state?,
    };
    let was_running = is_live(&state);
    report.running = Some(was_running);
    let mut destination = Side::connect(Role::Destination, &args.to, args.stall_timeout)?;
    preflight::check_pair(&mut source, &mut destination)?;

    let undo = Default::default();
    let mut session = Session {
        args,
        interrupt,
        report,
        source,
        destination,
        was_running,
        undo,
        kept_alive: false,
    };
    let result = session.run(progress);
    session.finish();
    result
}

fn has_moved(source: &mut Side, args: &Args) -> bool {
    Side::connect(Role::Destination, &args.to, args.stall_timeout)
        .and_then(|mut destination| preflight::has_moved(source, &mut destination))
        .unwrap_or(false)
}

struct Session<'a> {
    args: &'a Args,
    interrupt: &'a Interrupt,
    report: &'a mut Report,
    source: Side,
    destination: Side,
    was_running: bool,
    /// What puts the source's and the destination's settings back.
    undo: [Settings; 2],
    /// The destination was told not to exit when it fails, so that it can be asked why.
    kept_alive: bool,
}

impl Session<'_> {
    fn run(&mut self, progress: &mut Progress) -> anyhow::Result<()> {
        let [connect_to, listen_on] = self.args.uris()?;
        let throttle_limit = self.configure()?;
        ensure!(!self.interrupt.happened(), "interrupted");
        self.listen(&listen_on)?;

        let &Args { max_downtime, stall_timeout, timeout, .. } = self.args;
        let sent_before = self.source.device_status().unwrap_or_default();
        let driver = Driver {
            source_patience: stall_timeout + self.device_stall_timeout(),
            source: &mut self.source,
            destination: &mut self.destination,
            limits: Limits {
                max_downtime,
                pin_all: self.args.pin_all(),
                stall_timeout,
                timeout,
                throttle_limit,
            },
            was_running: self.was_running,
            interrupt: self.interrupt,
            progress,
        };
        let verdict = driver.migrate(&connect_to);
        self.measure(&verdict, progress, &sent_before);
        self.conclude(verdict, &connect_to);
        Ok(())
    }

    /// Changes the settings of both sides, and returns how far the guest may be throttled.
    fn configure(&mut self) -> anyhow::Result<u64> {
        let read = |side: &mut Side| {
            Settings::read(&mut side.monitor)
                .with_context(|| format!("cannot inspect the {}", side.role))
        };
        let found = [read(&mut self.source)?, read(&mut self.destination)?];
        if found[0].expects_tls() {
            let warning = "QEMU ignores tls-creds over rdma:; only `pageferry run --key` encrypts";
            self.report.warnings.push(warning.to_owned());
        }
        let oldest = self.source.monitor.version().min(self.destination.monitor.version());
        let wanted = settings::wanted(self.args, &found, oldest);
        for (index, side) in [&mut self.source, &mut self.destination].into_iter().enumerate() {
            self.undo[index] = found[index].undoing(&wanted[index]);
            let changes = wanted[index].unlike(&found[index]);
            changes
                .apply(&mut side.monitor)
                .with_context(|| format!("cannot configure the {}", side.role))?;
        }
        Ok(found[0].throttle_limit(self.args))
    }

    fn listen(&mut self, uri: &str) -> anyhow::Result<()> {
        let monitor = &mut self.destination.monitor;
        // Clears QEMU's autostart, on which the whole handover rests.
        monitor
            .run("stop")
            .context("cannot keep the destination from starting the guest by itself")?;
        let keep_alive = monitor.version() >= FIRST_WITH_EXIT_ON_ERROR;
        let arguments = if keep_alive {
            json!({"uri": uri, "exit-on-error": false})
        } else {
            json!({"uri": uri})
        };
        match monitor.call("migrate-incoming", arguments) {
            Ok(_) => self.kept_alive = keep_alive,
            Err(qmp::Error::Refused(refusal)) if refusal.contains("already been started") => {
                tracing::info!("the destination is listening already");
            }
            Err(qmp::Error::Refused(refusal))
                if refusal.contains("Illegal migration incoming state") =>
            {
                bail!("the destination has already failed to listen; start it again");
            }
            Err(qmp::Error::Refused(refusal)) => {
                // Recent releases stay in this state, and refuse a second try.
                if monitor.run("query-migrate").is_ok_and(|info| info["status"] == "setup") {
                    self.report
                        .advice
                        .push("Start a new destination before you try again.".to_owned());
                }
                self.destination.error = Some(refusal);
                bail!(preflight::explain_refusal(&mut self.destination, uri));
            }
            Err(error) => return Err(error).context("cannot make the destination listen"),
        }
        // Opens the status file while the process is sure to be there.
        self.destination.device_status();
        Ok(())
    }

    fn device_stall_timeout(&self) -> Duration {
        let setting = self.source.local.as_ref().and_then(|local| local.settings()?.stall_timeout);
        setting.unwrap_or_else(|| SoftConfig::default().stall_timeout)
    }

    fn measure(&mut self, verdict: &Verdict, progress: &mut Progress, sent_before: &DeviceStatus) {
        if let Some(info) = self.source.migration(self.args.stall_timeout, self.interrupt) {
            if info.status == "completed" {
                progress.record(verdict.total, &info);
            }
            self.source.error = self.source.error.take().or(info.error_desc);
        }
        let (report, last) = (&mut *self.report, progress.samples.last());
        report.total_ms = Some(milliseconds(verdict.total));
        report.downtime_ms = verdict.downtime.map(milliseconds);
        report.passes = last.map(|sample| sample.pass);
        report.ram_bytes = last.map(|sample| sample.ram_bytes);
        report.transferred_bytes = last.map(|sample| sample.transferred_bytes);
        report.throttle_percent =
            progress.samples.iter().map(|sample| sample.throttle_percent).max();

        let deadline = Instant::now() + TEARDOWN_PATIENCE;
        while let Some(status) = self.source.device_status().filter(|_| self.source.lost.is_none())
        {
            if status.open_connections == 0 {
                report.wire = Wire::between(sent_before, &status);
            }
            if status.open_connections == 0 || Instant::now() >= deadline {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn conclude(&mut self, verdict: Verdict, uri: &str) {
        match verdict.ending {
            Ending::Moved => self.report.outcome = Outcome::Moved,
            Ending::InDoubt(doubt) => doubt_it(self.report, doubt, self.args),
            Ending::Stayed => {
                self.report.reason =
                    Some(verdict.gave_up.unwrap_or_else(|| self.cause_of_failure(uri)));
                if let Some(state) = self.source.run_state(self.args.stall_timeout, self.interrupt)
                {
                    self.report.running = Some(is_live(&state));
                }
                if self.destination.history.connected {
                    let advice =
                        "Start a new destination before you try again, and never resume this one.";
                    self.report.advice.push(advice.to_owned());
                }
            }
        }
    }

    fn cause_of_failure(&mut self, uri: &str) -> String {
        let (source, destination) = (&self.source, &self.destination);
        match (&source.error, &destination.lost) {
            (_, Some(qmp::Error::Closed)) if destination.has_exited() => {
                "the destination's QEMU ended".to_owned()
            }
            (_, Some(error)) => format!("the destination was lost: {error}"),
            (Some(_), _) if !source.history.connected && !destination.history.connected => {
                preflight::explain_refusal(&mut self.source, uri)
            }
            _ if destination.history.completed() && destination.error.is_some() => {
                "the destination refused to resume the guest".to_owned()
            }
            _ if source.history.status == "cancelled" && !destination.history.failed() => {
                "another client cancelled the migration".to_owned()
            }
            _ if source.history.completed() => "the destination did not load the guest".to_owned(),
            _ => "the migration failed".to_owned(),
        }
    }

    /// Puts the settings back and collects what each side has to say.
    fn finish(mut self) {
        let (patience, failed) = (self.args.stall_timeout, self.report.outcome != Outcome::Moved);
        if failed && let Some(info) = self.destination.migration(patience, self.interrupt) {
            self.destination.error = self.destination.error.take().or(info.error_desc);
        }
        let reports = [&mut self.report.source, &mut self.report.destination];
        for ((side, undo), report) in
            [&mut self.source, &mut self.destination].into_iter().zip(&self.undo).zip(reports)
        {
            describe(side, failed, report);
            let restored = undo
                .commands()
                .map(|(command, arguments)| side.ask(command, arguments, patience, self.interrupt));
            if restored.contains(&None) && !matches!(side.lost, Some(qmp::Error::Closed)) {
                self.report
                    .warnings
                    .push(format!("the {}'s migration settings could not be put back", side.role));
            }
        }
        if self.kept_alive && self.destination.history.failed() {
            self.destination.ask("quit", json!({}), patience, self.interrupt);
        }
    }
}

/// A suspended guest counts too: it wakes up by itself unless it is left paused.
fn is_live(run_state: &str) -> bool {
    matches!(run_state, "running" | "suspended")
}

fn describe(side: &mut Side, failed: bool, report: &mut SideReport) {
    let status = side.device_status().unwrap_or_default();
    report.qemu = Some(side.monitor.version().to_string());
    (report.device, report.security) = (status.device, status.security);
    report.error = side.error.clone().or_else(|| side.lost.as_ref().map(ToString::to_string));
    if failed {
        report.device_error = status.last_error;
        report.log = side.local.as_ref().map(|local| local.new_log_lines()).unwrap_or_default();
    }
}

fn doubt_it(report: &mut Report, doubt: Doubt, args: &Args) {
    (report.outcome, report.running) = (Outcome::InDoubt, None);
    report.reason = Some(doubt::reason(doubt).to_owned());
    report.advice = doubt::advice(doubt, &args.from, &args.to);
}
