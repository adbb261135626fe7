//! Picks the destination's port, and keeps other commands from picking it too.
//!
//! A destination can be told only once where to listen. So before that it takes a lock on the port: a Unix socket
//! named after it, which only one process in a network can hold and which ends with that process. The lock stays for
//! as long as the destination listens, and so tells a later command where that is.

use std::ops::RangeInclusive;

use anyhow::{Context, bail};
use pageferry_units::input::Address;

use super::chardev;
use crate::qmp::Monitor;

const LOCK: &str = "pageferry-port-";
/// The id of a device that holds the port itself for a moment.
pub(super) const TRIAL: &str = "pageferry-probe";

#[derive(Clone, Copy, Debug)]
pub(super) struct Port {
    pub number: u16,
    /// An earlier command has locked it for this destination, which may listen there already.
    pub is_inherited: bool,
}

impl Port {
    /// Locks the port of `listen`, or if it has none, the first of `choices` that is free.
    pub(super) fn lock(
        destination: &mut Monitor,
        listen: &Address,
        choices: RangeInclusive<u16>,
    ) -> anyhow::Result<Self> {
        let devices = destination.run("query-chardev").context("cannot inspect the destination")?;
        let labels = devices.as_array().into_iter().flatten().filter_map(|it| it["label"].as_str());
        if labels.clone().any(|label| label == TRIAL) {
            // A command that was killed has left it.
            chardev::remove(destination, TRIAL);
        }
        let choices = listen.port.map_or(choices, |port| port..=port);
        let mut locked = labels.filter_map(|label| label.strip_prefix(LOCK)?.parse().ok());
        if let Some(number) = locked.find(|number| choices.contains(number)) {
            return Ok(Self { number, is_inherited: true });
        }
        for number in choices.clone() {
            let port = Self { number, is_inherited: false };
            // A sandbox may forbid the lock, and the operator's own port is not ours to pass over.
            let locking = chardev::listen(destination, &port.name(), chardev::named(&port.name()));
            if listen.port.is_some() {
                return Ok(port);
            } else if locking.is_err_and(|error| chardev::is_taken(&error)) {
                continue;
            }
            match chardev::listen(destination, TRIAL, chardev::inet(&listen.or_port(number))) {
                Err(error) if chardev::is_taken(&error) => port.unlock(destination),
                _ => {
                    chardev::remove(destination, TRIAL);
                    return Ok(port);
                }
            }
        }
        bail!(
            "the destination's ports {} to {} are all in use; move fewer guests at once",
            choices.start(),
            choices.end()
        )
    }

    pub(super) fn unlock(self, destination: &mut Monitor) {
        chardev::remove(destination, &self.name());
    }

    fn name(self) -> String {
        format!("{LOCK}{}", self.number)
    }
}
