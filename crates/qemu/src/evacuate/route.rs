//! Whether the relays would carry a migration, and on which ports.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{bail, ensure};
use pageferry_relay::{CheckError, Depth, Ports, check};
use pageferry_verbs::Security;

use super::hosts::Hosts;
use super::options::Options;
use crate::network::is_own;

/// What lies between the hosts.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Route {
    /// The ports that the relays carry; `None` if they do not.
    pub ports: Option<Ports>,
    pub is_encrypted: bool,
    pub bytes_per_second: Option<f64>,
}

impl Route {
    /// Fails unless the relays work, or the operator has allowed clear text.
    pub(super) fn check(hosts: &Hosts, options: &Options, depth: Depth) -> anyhow::Result<Self> {
        if !hosts.is_on_source && options.insecure {
            return Ok(Self::default());
        } else if !hosts.is_on_source {
            bail!(
                "the relay of {0} cannot be checked from here, so the guest might leave in clear \
                 text: run this command on {0}, or give --insecure",
                hosts.source.name
            );
        }
        if is_own(hosts.address) {
            // The check would reach our own relay, whose rule leaves such connections alone.
            ensure!(
                options.insecure,
                "{} is this host's own address, to which the relay carries nothing: give the \
                 destination's with --address, or --insecure for a tunnel",
                hosts.address
            );
            return Ok(Self::default());
        }
        let has_key = matches!(options.security, Security::Key(_));
        match check((hosts.address, 0).into(), &options.security, depth) {
            Ok(checked) => Ok(Self {
                ports: Some(checked.relay.rule.ports),
                is_encrypted: checked.relay.rule.keyed,
                bytes_per_second: checked.path.bytes_per_second,
            }),
            // A host with a key sends clear text only to those that its settings leave out.
            Err(error @ CheckError::NotRunning) if has_key => Err(error.into()),
            Err(CheckError::NotRunning | CheckError::NotAPeer { .. }) if options.insecure => {
                Ok(Self::default())
            }
            Err(error @ (CheckError::NotRunning | CheckError::NotAPeer { .. })) => {
                bail!("{error}; or allow clear text with --insecure")
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// The ports of our running migrations. We choose them, since a port that the destination's
/// libvirt chose could lie outside the range that the relay carries.
pub(super) struct PortPool {
    taken: Mutex<BTreeSet<u16>>,
    /// Goes round the range, so that a port that was in use is not tried again at once.
    turn: AtomicUsize,
}

impl PortPool {
    /// It begins anywhere, as other hosts may be sending to the same destination.
    pub(super) fn new() -> Self {
        Self { taken: Mutex::default(), turn: usize::from(fastrand::u16(..)).into() }
    }

    /// A port that no other of our migrations uses until it is dropped.
    pub(super) fn take(&self, range: Ports) -> anyhow::Result<impl Deref<Target = u16>> {
        let lock = || self.taken.lock().expect("no holder of the lock can panic");
        let mut taken = lock();
        let ports = range.first()..=range.last();
        let (count, turn) = (ports.len(), self.turn.fetch_add(1, Ordering::Relaxed));
        let mut round = ports.cycle().skip(turn % count).take(count);
        let Some(port) = round.find(|port| !taken.contains(port)) else {
            bail!("the ports {range} are too few: lower --at-once, or widen the relay's --ports")
        };
        taken.insert(port);
        Ok(scopeguard::guard(port, move |port| _ = lock().remove(&port)))
    }
}
