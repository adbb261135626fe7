//! What a migration changes in the two QEMUs beforehand, and how that is taken back.

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::options::Options;
use super::port::Port;
use super::route::{Route, Way};
use super::settings::{self, Settings};
use super::side::{Role, Side};
use super::{preflight, watchdog};
use crate::qmp::{self, Version};

const FIRST_WITH_EXIT_ON_ERROR: Version = Version::new(9, 1);

#[derive(Default)]
pub(super) struct Changes {
    /// What puts the source's and the destination's settings back, once they have been changed.
    undo: [Option<Settings>; 2],
    /// The port that the destination has locked.
    pub port: Option<Port>,
    /// The destination has been told to listen there.
    listens: bool,
    /// The destination was told not to exit when it fails, so that it can be asked why.
    kept_alive: bool,
}

impl Changes {
    /// Changes the settings of one side, and returns those that it had.
    pub(super) fn configure(
        &mut self,
        role: Role,
        mut sides: [&mut Side<'_>; 2],
        route: &Route,
        options: &Options,
    ) -> anyhow::Result<Settings> {
        let index = role as usize;
        let oldest = sides[0].monitor.version().min(sides[1].monitor.version());
        let [source, destination] =
            sides.each_mut().map(|it| preflight::inspect(it, Settings::read));
        let found = [source?, destination?];
        let is_rdma = route.way == Way::Rdma;
        let wanted = &settings::wanted(options, is_rdma, route.pin_all, &found, oldest)[index];
        let result = wanted.unlike(&found[index]).apply(&mut sides[index].monitor);
        if !result.as_ref().is_err_and(|error| error.to_string().contains("in progress")) {
            self.undo[index] = Some(found[index].undoing(wanted));
        }
        result.with_context(|| format!("cannot configure the {role}"))?;
        Ok(found[index].clone())
    }

    /// Has the destination wait for the guest, and not start it. A refusal may add to `advice`.
    pub(super) fn listen(
        &mut self,
        destination: &mut Side<'_>,
        uri: &str,
        advice: &mut Vec<String>,
    ) -> anyhow::Result<()> {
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
                    advice.push("Start a new destination before you try again.".to_owned());
                }
                destination.error = Some(refusal);
                bail!(preflight::explain_refusal(destination, uri));
            }
            Err(error) => return Err(error).context("cannot make the destination listen"),
        }
        self.listens = true;
        // Opens the status file while the process is sure to be there.
        destination.device_status();
        hold(destination)
    }

    /// What the source's watchdog says if we are killed.
    pub(super) fn watchdog_lines(&self) -> Vec<String> {
        watchdog::lines(&self.undo[Role::Source as usize].clone().unwrap_or_default())
    }

    /// Returns a warning for each side that keeps a change. `has_begun` is whether our migration has.
    pub(super) fn take_back<'w>(
        mut self,
        source: &mut Side<'w>,
        destination: &mut Side<'w>,
        has_begun: bool,
    ) -> Vec<String> {
        // A destination that receives another command's guest needs the settings that it has.
        if !has_begun && destination.seen.migration.status == "active" {
            self.undo[Role::Destination as usize] = None;
        }
        let mut warnings = Vec::new();
        for (side, undo) in [source, &mut *destination].into_iter().zip(&self.undo) {
            if let Some(Err(error)) = undo.as_ref().map(|undo| put_back(side, undo)) {
                let role = side.role;
                warnings.push(format!(
                    "the {role}'s migration settings could not all be put back: {error}"
                ));
            }
        }
        let is_incoming = destination.seen.is_incoming();
        // The lock tells the next command where a destination that is still waiting listens.
        let waits = |port: &Port| is_incoming && (self.listens || port.is_inherited);
        if let Some(port) = self.port.filter(|port| !waits(port) && destination.lost.is_none()) {
            port.unlock(&mut destination.monitor);
        }
        if self.kept_alive && is_incoming && destination.seen.migration.status == "failed" {
            destination.ask("quit", json!({}));
        }
        warnings
    }
}

/// Clears QEMU's autostart, on which the whole handover rests.
fn hold(destination: &mut Side<'_>) -> anyhow::Result<()> {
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
