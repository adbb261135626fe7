//! One migration from beginning to end: check, prepare, drive, put back, report.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use pageferry_units::human::milliseconds;
use pageferry_verbs::SoftConfig;

use super::account::{self, conclude, describe, note_run_state, refuse};
use super::changes::Changes;
use super::driver::{Driver, Record};
use super::handover::{Doubt, Ending};
use super::limits::Limits;
use super::options::Options;
use super::port::Port;
use super::report::{Outcome, Report};
use super::route::{Route, Way};
use super::sample::{Sample, Watcher};
use super::settings::Settings;
use super::side::{Role, Side};
use super::{path, preflight, workarounds};
use crate::interrupt::Interrupt;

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
        report,
        source,
        destination,
        changes: Changes::default(),
        record: Record::default(),
    };
    if let Err(error) = session.run() {
        let Session { report, source, destination, .. } = &mut session;
        refuse(report, &error, source, Some(destination), options);
    }
    session.finish()
}

struct Session<'a> {
    options: &'a Options,
    interrupt: &'a Interrupt,
    report: Report,
    source: Side<'a>,
    destination: Side<'a>,
    changes: Changes,
    record: Record,
}

impl Session<'_> {
    /// Fails only if no migration of ours has begun.
    fn run(&mut self) -> anyhow::Result<()> {
        let Self { options, interrupt, .. } = *self;
        preflight::check_source(&self.source)?;
        preflight::check_destination(&self.destination)?;
        preflight::check_disks(&mut self.source)?;
        let route = Route::choose(&mut self.source, &mut self.destination, options)?;
        let [uri, listen] = self.open(&route)?;
        ensure!(!interrupt.happened(), "interrupted");

        self.configure(Role::Destination, &route)?;
        self.changes.listen(&mut self.destination, &listen, &mut self.report.advice)?;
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
        self.source.watch(self.changes.watchdog_lines());
        self.source.yank_after = (route.way != Way::Rdma).then_some(options.stall_timeout);
        self.record =
            Driver::new(&mut self.source, &mut self.destination, limits, interrupt).migrate(&uri);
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
        let Self { report, record, source, destination, .. } = self;
        account::measure(report, record, source, &sent_before.unwrap_or_default());
        conclude(report, ending, options);
        if ending == Ending::Stayed {
            account::explain_stay(report, record, source, destination);
        }
        Ok(())
    }

    /// Finds a port and tries the path to it. Returns the URIs for the source and the destination.
    fn open(&mut self, route: &Route) -> anyhow::Result<[String; 2]> {
        let Self { source, destination, report, changes, .. } = self;
        (report.way, report.encrypted) = (Some(route.way), route.is_encrypted);
        report.way_reason.clone_from(&route.obstacle);
        for side in [&mut *source, destination] {
            side.uses_device = route.way == Way::Rdma;
            if side.uses_device {
                preflight::check_device(side)?;
            }
        }
        let port = Port::lock(&mut destination.monitor, &route.listen, route.ports.clone())?;
        changes.port = Some(port);
        let uris = route.endpoints(port.number).map(|address| route.uri(&address));
        report.uri = Some(uris[0].clone());
        path::check(source, destination, route, port)?;
        Ok(uris)
    }

    fn configure(&mut self, role: Role, route: &Route) -> anyhow::Result<Settings> {
        self.changes.configure(role, [&mut self.source, &mut self.destination], route, self.options)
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

        let has_begun = self.record.ending.is_some();
        let warnings = self.changes.take_back(&mut self.source, &mut self.destination, has_begun);
        self.report.warnings.extend(warnings);
        (self.report, self.record.samples)
    }
}
