//! The relay's two services: the rule, from boot, and the relay itself. A drop-in has
//! `nftables.service` put the rule back.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::setup::files::Wanted;
use crate::setup::layout::Layout;
use crate::setup::report::Report;

const RELAY: &str = "pageferry-relay.service";
const RULE: &str = "pageferry-relay-rule.service";
const DROP_IN: &str = "nftables.service.d/pageferry-relay.conf";

pub(super) fn is_running(layout: &Layout) -> bool {
    Path::new(&layout.system("/run/systemd/system")).is_dir()
}

pub(super) fn unit_paths(layout: &Layout) -> [String; 3] {
    [RELAY, RULE, DROP_IN].map(|name| layout.system(&format!("/etc/systemd/system/{name}")))
}

pub(super) fn units(layout: &Layout, stall_timeout: Duration) -> [Wanted; 3] {
    let seconds = stall_timeout.as_millis().div_ceil(1000).to_string();
    let relay = include_str!("pageferry-relay.service").replace("@STALL_SECONDS@", &seconds);
    let rule = include_str!("pageferry-relay-rule.service");
    let drop_in = include_str!("nftables-drop-in.conf");
    let [relay_path, rule_path, drop_in_path] = unit_paths(layout);
    [
        Wanted::new(relay_path, relay, 0o644, "runs the relay"),
        Wanted::new(rule_path, rule, 0o644, "loads the rule at boot"),
        Wanted::new(drop_in_path, drop_in, 0o644, "loads the rule again after a flush"),
    ]
}

fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    let output = Command::new("systemctl").args(arguments).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
    ensure!(output.status.success(), "`systemctl {}` failed: {complaint}", arguments[0]);
    Ok(())
}

/// Starts both services anew if `is_stale`, or if one is not running or not enabled.
pub(super) fn start(is_stale: bool, report: &mut Report) -> anyhow::Result<()> {
    let is_up =
        |unit| ["is-enabled", "is-active"].iter().all(|ask| systemctl(&[ask, unit]).is_ok());
    if !is_stale && is_up(RELAY) && is_up(RULE) {
        return Ok(());
    }
    report.change("start", RELAY, "now, after any running migrations, and at boot", || {
        systemctl(&["daemon-reload"])?;
        systemctl(&["enable", RULE, RELAY])?;
        systemctl(&["restart", RULE, RELAY])
    })
}

pub(super) fn stop(report: &mut Report) -> anyhow::Result<()> {
    report.change("stop", RELAY, "after any running migrations", || {
        systemctl(&["disable", "--now", RELAY, RULE])
    })
}

/// Lets systemd forget the units whose files are gone.
pub(super) fn forget(report: &Report) -> anyhow::Result<()> {
    if report.dry_run { Ok(()) } else { systemctl(&["daemon-reload"]) }
}
