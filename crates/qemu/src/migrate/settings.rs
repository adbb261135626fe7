//! The migration capabilities and parameters that we need, and putting the operator's back.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::limits;
use super::options::Options;
use crate::qmp::{self, Monitor, Version};

/// Capabilities that do not work over `rdma:` and gain nothing through the relay, or that would take the handover out
/// of our hands.
const UNWANTED: [&str; 12] = [
    "background-snapshot",
    "compress",
    "mapped-ram",
    "multifd",
    "pause-before-switchover",
    "postcopy-blocktime",
    "postcopy-preempt",
    "postcopy-ram",
    "release-ram",
    "x-colo",
    "xbzrle",
    "zero-copy-send",
];
/// Bytes a second. Beyond any link, and small enough for QEMU's arithmetic.
const UNLIMITED: u64 = 1 << 40;

/// Some or all of one QEMU's migration settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Settings {
    capabilities: BTreeMap<String, bool>,
    parameters: Map<String, Value>,
}

impl Settings {
    pub(super) fn read(monitor: &mut Monitor) -> Result<Self, qmp::Error> {
        #[derive(Deserialize)]
        struct Entry {
            capability: String,
            state: bool,
        }
        let entries: Vec<Entry> = monitor.query("query-migrate-capabilities")?;
        let capabilities =
            entries.into_iter().map(|entry| (entry.capability, entry.state)).collect();
        Ok(Self { capabilities, parameters: monitor.query("query-migrate-parameters")? })
    }

    /// Capabilities go first. QEMU refuses them during a migration, so nobody else's gets our parameters.
    pub(super) fn commands(&self) -> [(&'static str, Value); 2] {
        let states = self.capabilities.iter().map(|(name, &state)| (name.as_str(), state));
        [
            ("migrate-set-capabilities", qmp::capabilities(states)),
            ("migrate-set-parameters", self.parameters.clone().into()),
        ]
    }

    pub(super) fn apply(&self, monitor: &mut Monitor) -> Result<(), qmp::Error> {
        let mut commands = self.commands().into_iter();
        commands.try_for_each(|(name, arguments)| monitor.call(name, arguments).map(drop))
    }

    /// Without the capabilities that QEMU 10.1 and later refuse for as long as their last migration used `rdma:`.
    pub(super) fn allowed_after_rdma(&self) -> Self {
        let mut allowed = self.clone();
        let refused = ["multifd", "postcopy-preempt", "postcopy-ram", "xbzrle", "zero-copy-send"];
        allowed.capabilities.retain(|name, _| !refused.contains(&name.as_str()));
        allowed
    }

    /// Those of these settings that `other` has too, with another value.
    pub(super) fn unlike(&self, other: &Self) -> Self {
        let mut unlike = self.clone();
        unlike.capabilities.retain(|name, state| {
            other.capabilities.get(name).is_some_and(|theirs| theirs != state)
        });
        unlike
            .parameters
            .retain(|name, value| other.parameters.get(name).is_some_and(|theirs| theirs != value));
        unlike
    }

    /// What leads back to these settings from `wanted`, whose parameters may change again during the copy.
    pub(super) fn undoing(&self, wanted: &Self) -> Self {
        let mut parameters = self.parameters.clone();
        parameters.retain(|name, _| wanted.parameters.contains_key(name));
        let mut capabilities = self.capabilities.clone();
        capabilities
            .retain(|name, _| wanted.capabilities.contains_key(name) || name == "return-path");
        Self { capabilities, parameters }
    }

    /// Whether QEMU has been told to use TLS. Over `rdma:` it ignores that, and from 11.0 fails.
    pub(super) fn expects_tls(&self) -> bool {
        self.parameters.get("tls-creds").and_then(Value::as_str).is_some_and(|id| !id.is_empty())
    }

    /// The most that QEMU will slow the guest down with these settings and `options`, in percent.
    pub(super) fn throttle_limit(&self, options: &Options) -> u64 {
        let limit = self.parameters.get("max-cpu-throttle").and_then(Value::as_u64);
        limit.filter(|_| self.may_throttle(options)).unwrap_or(0)
    }

    /// QEMU allows one way of throttling at a time, and `dirty-limit` is the operator's choice.
    fn may_throttle(&self, options: &Options) -> bool {
        !options.no_throttle && !self.has("dirty-limit")
    }

    pub(super) fn has(&self, capability: &str) -> bool {
        self.capabilities.get(capability) == Some(&true)
    }

    fn with(mut self, capability: &str, state: bool) -> Self {
        self.capabilities.insert(capability.to_owned(), state);
        self
    }
}

/// What the source and the destination should be set to, given what they have and the older one's release.
pub(super) fn wanted(
    options: &Options,
    is_rdma: bool,
    pin_all: bool,
    found: &[Settings; 2],
    oldest: Version,
) -> [Settings; 2] {
    let mut both = UNWANTED
        .iter()
        .fold(Settings::default(), |all, name| all.with(name, false))
        .with("events", true);
    // In the other modes the guest is paused for the whole copy.
    both.parameters.insert("mode".into(), json!("normal"));
    if is_rdma && found.iter().any(Settings::expects_tls) {
        both.parameters.insert("tls-creds".into(), json!(""));
    }
    let both_have = |name| found.iter().all(|settings| settings.has(name));
    if !is_rdma {
        // Without it, `completed` would only mean that a socket has taken the stream.
        both = both.with("return-path", true).with("switchover-ack", both_have("switchover-ack"));
    } else if !oldest.has_return_path_over_rdma() || !both_have("return-path") {
        // Over `rdma:` the handover needs none, but devices may. It works only if both sides expect it.
        both = both.with("return-path", false).with("switchover-ack", false);
    }
    let mut source = both
        .clone()
        .with("rdma-pin-all", is_rdma && pin_all)
        .with("auto-converge", found[0].may_throttle(options));
    source.parameters.insert(
        "max-bandwidth".into(),
        json!(options.bandwidth.unwrap_or(UNLIMITED).min(UNLIMITED)),
    );
    let downtime = limits::downtime_in(1, options.max_downtime, pin_all);
    source.parameters.insert("downtime-limit".into(), json!(downtime.as_millis()));
    // QEMU is given a number, and a certificate is made out to the name.
    if let Some(address) = &options.address
        && !is_rdma
        && found[0].expects_tls()
        && found[0].parameters.get("tls-hostname").is_some_and(|name| name == "")
    {
        source.parameters.insert("tls-hostname".into(), json!(address.host));
    }
    // The source can take its guest back only while the destination has not locked the disks.
    [source, both.with("late-block-activate", true)]
}
