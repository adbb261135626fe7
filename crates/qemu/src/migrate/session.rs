//! One migration from beginning to end: check, prepare, drive, put back, report.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use pageferry_units::human::milliseconds;
use pageferry_verbs::SoftConfig;
use serde_json::json;

use super::driver::{Driver, Record};
use super::handover::{Doubt, Ending, Source};
use super::limits::Limits;
use super::local::DeviceStatus;
use super::options::Options;
use super::port::Port;
use super::report::{Outcome, Report, SideReport, Wire};
use super::route::{Route, Way};
use super::sample::{Sample, Watcher};
use super::settings::{self, Settings};
use super::side::{Role, Side};
use super::{doubt, path, preflight, watchdog, workarounds};
use crate::interrupt::Interrupt;
use crate::qmp::{self, Version};

/// QEMU closes its connection, and only then are the counters and errors final, some 50 ms after a migration.
const TEARDOWN_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_WITH_EXIT_ON_ERROR: Version = Version::new(9, 1);

/// Migrates a guest. Whatever goes wrong ends up in the report.
pub fn migrate(
    options: &Options,
    interrupt: &Interrupt,
    watcher: &dyn Watcher,
) -> (Report, Vec<Sample>) {
    let mut report = Report::new(&options.from, &options.to);
    let connect =
        |role, address| Side::connect(role, address, options.stall_timeout, interrupt, watcher);
    let mut source = match connect(Role::Source, &options.from) {
        Ok(source) => source,
        Err(error) => {
            conclude(&mut report, Ending::InDoubt(Doubt::Unseen), options);
            report.reason = Some(format!("{error:#}"));
            return (report, Vec::new());
        }
    };
    let destination = match connect(Role::Destination, &options.to) {
        Ok(destination) => destination,
        Err(error) => {
            let error = preflight::check_source(&source).err().unwrap_or(error);
            refuse(&mut report, &error, &mut source, None, options);
            return (report, Vec::new());
        }
    };
    let mut session = Session {
        options,
        interrupt,
        watcher,
        report,
        source,
        destination,
        undo: [None, None],
        port: None,
        listens: false,
        kept_alive: false,
        record: Record::default(),
    };
    if let Err(error) = session.run() {
        let Session { report, source, destination, .. } = &mut session;
        refuse(report, &error, source, Some(destination), options);
    }
    session.finish()
}

/// Reports that no migration of ours began. Another may have, so the outcome is what the two QEMUs say now.
fn refuse(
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

fn conclude(report: &mut Report, ending: Ending, options: &Options) {
    report.outcome = match ending {
        Ending::Moved => Outcome::Moved,
        Ending::Stayed => Outcome::Stayed,
        Ending::InDoubt(doubt) => {
            report.reason = Some(doubt::reason(doubt).to_owned());
            report.advice = doubt::advice(doubt, &options.from, &options.to);
            Outcome::InDoubt
        }
    };
}

fn note_run_state(report: &mut Report, side: &Side<'_>) {
    if side.lost.is_none() {
        report.running = Some(side.seen.is_live());
        report.run_state = Some(side.seen.run_state.clone());
    }
}

struct Session<'a> {
    options: &'a Options,
    interrupt: &'a Interrupt,
    watcher: &'a dyn Watcher,
    report: Report,
    source: Side<'a>,
    destination: Side<'a>,
    /// What puts the source's and the destination's settings back, once they have been changed.
    undo: [Option<Settings>; 2],
    /// The port that the destination has locked.
    port: Option<Port>,
    /// The destination has been told to listen there.
    listens: bool,
    /// The destination was told not to exit when it fails, so that it can be asked why.
    kept_alive: bool,
    record: Record,
}

impl Session<'_> {
    /// Fails only if no migration of ours has begun.
    fn run(&mut self) -> anyhow::Result<()> {
        let Self { options, interrupt, watcher, .. } = *self;
        preflight::check_source(&self.source)?;
        preflight::check_destination(&self.destination)?;
        preflight::check_disks(&mut self.source)?;
        let route = Route::choose(&mut self.source, &mut self.destination, options)?;
        let [uri, listen] = self.open(&route)?;
        ensure!(!interrupt.happened(), "interrupted");

        self.configure(Role::Destination, &route)?;
        self.listen(&listen)?;
        // The source comes last, which leaves another command the least time to take our settings for the operator's.
        self.prepare_source()?;
        let limits = Limits {
            throttle_limit: self.configure(Role::Source, &route)?.throttle_limit(options),
            max_downtime: options.max_downtime,
            pin_all: route.pin_all,
            stall_timeout: options.stall_timeout,
            timeout: options.timeout,
            is_capped: options.bandwidth.is_some(),
            round_trips: Duration::ZERO,
        };

        let sent_before = self.source.device_status();
        self.source
            .watch(watchdog::lines(&self.undo[Role::Source as usize].clone().unwrap_or_default()));
        self.source.yank_after = (route.way != Way::Rdma).then_some(options.stall_timeout);
        self.record =
            Driver::new(&mut self.source, &mut self.destination, limits, interrupt, watcher)
                .migrate(&uri);
        self.source.yank_after = None;
        self.source.watch(Vec::new());
        // The ordinary stream connects in the background.
        self.report.connect_pause_ms =
            (route.way == Way::Rdma).then(|| milliseconds(self.record.connect_pause));
        let Some(ending) = self.record.ending else {
            if let (None, Some(error)) = (self.destination.look().cloned(), &self.destination.lost)
            {
                bail!("the destination was lost: {error}");
            }
            bail!(preflight::explain_refusal(&mut self.source, &uri));
        };
        self.measure(&sent_before.unwrap_or_default());
        conclude(&mut self.report, ending, options);
        if ending == Ending::Stayed {
            self.explain_stay();
        }
        Ok(())
    }

    /// Finds a port and tries the path to it. Returns the URIs for the source and the destination.
    fn open(&mut self, route: &Route) -> anyhow::Result<[String; 2]> {
        let Self { source, destination, report, .. } = self;
        (report.way, report.encrypted) = (Some(route.way), route.is_encrypted);
        report.way_reason.clone_from(&route.obstacle);
        for side in [&mut *source, destination] {
            side.uses_device = route.way == Way::Rdma;
            if side.uses_device {
                preflight::check_device(side)?;
            }
        }
        let port = Port::lock(&mut destination.monitor, &route.listen, route.ports.clone())?;
        let uris = route.endpoints(port.number).map(|address| route.uri(&address));
        (self.port, report.uri) = (Some(port), Some(uris[0].clone()));
        path::check(source, destination, route, port)?;
        Ok(uris)
    }

    /// Changes the settings of one side, and returns those that it had.
    fn configure(&mut self, role: Role, route: &Route) -> anyhow::Result<Settings> {
        let (mut sides, index) = ([&mut self.source, &mut self.destination], role as usize);
        let oldest = sides[0].monitor.version().min(sides[1].monitor.version());
        let [source, destination] =
            sides.each_mut().map(|it| preflight::inspect(it, Settings::read));
        let found = [source?, destination?];
        let is_rdma = route.way == Way::Rdma;
        let wanted = &settings::wanted(self.options, is_rdma, route.pin_all, &found, oldest)[index];
        let result = wanted.unlike(&found[index]).apply(&mut sides[index].monitor);
        if !result.as_ref().is_err_and(|error| error.to_string().contains("in progress")) {
            self.undo[index] = Some(found[index].undoing(wanted));
        }
        result.with_context(|| format!("cannot configure the {role}"))?;
        Ok(found[index].clone())
    }

    fn listen(&mut self, uri: &str) -> anyhow::Result<()> {
        let destination = &mut self.destination;
        let keep_alive = destination.monitor.version() >= FIRST_WITH_EXIT_ON_ERROR;
        let arguments = if keep_alive {
            json!({"uri": uri, "exit-on-error": false})
        } else {
            json!({"uri": uri})
        };
        match destination.monitor.call("migrate-incoming", arguments) {
            Ok(_) => self.kept_alive = keep_alive,
            Err(qmp::Error::Refused(refusal)) if refusal.contains("already been started") => {
                ensure!(
                    destination.seen.migration.listens_on_tcp() != destination.uses_device,
                    "the destination already listens for another transport than {uri}; start it again"
                );
            }
            Err(qmp::Error::Refused(refusal))
                if refusal.contains("Illegal migration incoming state") =>
            {
                bail!("the destination has already failed to listen; start it again");
            }
            Err(qmp::Error::Refused(refusal)) => {
                // Recent releases stay in this state, and refuse a second try.
                if destination.look().is_some_and(|look| look.migration.status == "setup") {
                    let advice = "Start a new destination before you try again.";
                    self.report.advice.push(advice.to_owned());
                }
                destination.error = Some(refusal);
                bail!(preflight::explain_refusal(destination, uri));
            }
            Err(error) => return Err(error).context("cannot make the destination listen"),
        }
        self.listens = true;
        // Opens the status file while the process is sure to be there.
        destination.device_status();
        self.hold_destination()
    }

    /// Clears QEMU's autostart, on which the whole handover rests.
    fn hold_destination(&mut self) -> anyhow::Result<()> {
        let destination = &mut self.destination;
        destination.look();
        preflight::check_destination(destination)?;
        destination
            .ask("stop", json!({}))
            .context("cannot keep the destination from starting the guest by itself")?;
        // Another command's guest has arrived since our look, and we have just paused it.
        if destination.history.stopped_at.is_some() {
            destination.ask("cont", json!({}));
        }
        destination.look();
        preflight::check_destination(destination)
    }

    fn prepare_source(&mut self) -> anyhow::Result<()> {
        let source = &mut self.source;
        source.look();
        preflight::check_source(source)?;
        workarounds::await_cleanup(source);
        if !source.seen.is_live() {
            workarounds::activate_disks(source).context("the source cannot open its disks")?;
        }
        if source.uses_device {
            // Its monitor blocks until its device gives up on a silent peer.
            let setting = source.situation.as_ref().and_then(|it| it.stall_timeout);
            source.max_silence += setting.unwrap_or_else(|| SoftConfig::default().stall_timeout);
        }
        // Only the source can say where the guest is, so there is no gain in giving up on one that is alive.
        source.max_wait = self.options.timeout.max(source.max_silence);
        ensure!(!self.interrupt.happened(), "interrupted");
        Ok(())
    }

    fn measure(&mut self, sent_before: &DeviceStatus) {
        let (report, record) = (&mut self.report, &self.record);
        let last = record.samples.last();
        report.total_ms = Some(milliseconds(record.total));
        report.downtime_ms = record.downtime.map(milliseconds);
        report.passes = last.map(|sample| sample.pass);
        report.ram_bytes = last.map(|sample| sample.ram_bytes);
        report.transferred_bytes = last.map(|sample| sample.transferred_bytes);
        report.throttle_percent = record.samples.iter().map(|sample| sample.throttle_percent).max();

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

    fn explain_stay(&mut self) {
        let Self { source, destination, report, .. } = self;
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
            None if sent == "cancelled" && !self.record.cancelled => {
                "another client cancelled the migration".to_owned()
            }
            None => match device_error.or(destination.seen.migration.error_desc.clone()) {
                Some(cause) => format!("the migration failed: {cause}"),
                None => "the migration failed; each QEMU says why on its standard error".to_owned(),
            },
        };
        report.reason = Some(self.record.gave_up.take().unwrap_or(reason));
        if destination.history.connected {
            let advice = "Start a new destination before you try again, and never resume this one.";
            report.advice.push(advice.to_owned());
        }
        if self.record.ran_briefly {
            let warning =
                "the paused guest ran for a moment, as QEMU takes a guest back in no other way";
            report.warnings.push(warning.to_owned());
        }
    }

    /// Leaves both QEMUs as they were found, and collects what each has to say.
    fn finish(mut self) -> (Report, Vec<Sample>) {
        let outcome = self.report.outcome;
        describe(&mut self.source, outcome, &mut self.report.source);
        describe(&mut self.destination, outcome, &mut self.report.destination);
        let keeper = match outcome {
            Outcome::Moved => Some(&mut self.destination),
            Outcome::Stayed => Some(&mut self.source),
            Outcome::InDoubt => None,
        };
        if let Some(side) = keeper {
            note_run_state(&mut self.report, side);
            if self.record.ending.is_some() && side.lost.is_none() {
                if !side.seen.is_live()
                    && let Err(error) = workarounds::activate_disks(side)
                {
                    let warning =
                        format!("the {} has not opened the guest's disks: {error}", side.role);
                    self.report.warnings.push(warning);
                }
                if side.uses_device
                    && let Err(error) = workarounds::forget_rdma(side)
                {
                    let warning = format!(
                        "the {} may abort in `loadvm` until its next `savevm`: {error}",
                        side.role
                    );
                    self.report.warnings.push(warning);
                }
            }
        }

        // A destination that receives another command's guest needs the settings that it has.
        let destination = &self.destination.seen;
        if self.record.ending.is_none() && destination.migration.status == "active" {
            self.undo[Role::Destination as usize] = None;
        }
        for (side, undo) in [&mut self.source, &mut self.destination].into_iter().zip(&self.undo) {
            if let Some(Err(error)) = undo.as_ref().map(|undo| put_back(side, undo)) {
                let warning = format!(
                    "the {}'s migration settings could not all be put back: {error}",
                    side.role
                );
                self.report.warnings.push(warning);
            }
        }
        // The lock tells the next command where a destination that is still waiting listens.
        let waits = |port: &Port| {
            self.destination.seen.is_incoming() && (self.listens || port.is_inherited)
        };
        if let Some(port) = self.port.filter(|port| !waits(port) && self.destination.lost.is_none())
        {
            port.unlock(&mut self.destination.monitor);
        }
        let destination = &self.destination.seen;
        if self.kept_alive && destination.is_incoming() && destination.migration.status == "failed"
        {
            self.destination.ask("quit", json!({}));
        }
        (self.report, self.record.samples)
    }
}

fn put_back(side: &mut Side<'_>, undo: &Settings) -> Result<(), String> {
    let result = match &side.lost {
        Some(qmp::Error::Closed) => return Ok(()),
        Some(error) => return Err(error.to_string()),
        None => undo.apply(&mut side.monitor),
    };
    match result {
        Ok(()) | Err(qmp::Error::Closed) => Ok(()),
        Err(error) => {
            if matches!(error, qmp::Error::Refused(_)) {
                let _ = undo.allowed_after_rdma().apply(&mut side.monitor);
            }
            Err(error.to_string())
        }
    }
}

fn describe(side: &mut Side<'_>, outcome: Outcome, report: &mut SideReport) {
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
