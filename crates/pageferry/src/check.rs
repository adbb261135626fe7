//! `pageferry check`: whether a migration through the relays to another host would work.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use anyhow::Context;
use pageferry_host::doctor::Summary;
use pageferry_relay::{CHECK_TIMEOUT, Depth, Path, Settings, Status, check_path};
use pageferry_units::human;
use pageferry_units::input::Address;
use pageferry_verbs::Security;
use serde::Serialize;

use crate::exit::Exit;
use crate::output::Format;
use crate::relay::Options;
use crate::security::SecurityArgs;
use crate::setup::relay::host_options;

/// The arguments of `pageferry check`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The destination, by the name or address that migrations use; with a port, its relay's
    host: Address,
    #[command(flatten)]
    security: SecurityArgs,
    /// Do not measure the rate, which fills the link for a second
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Serialize)]
struct Report {
    works: bool,
    address: IpAddr,
    /// This host's.
    relay: Option<Summary>,
    destination: Option<Destination>,
    /// Each with its cure.
    faults: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Destination {
    #[serde(flatten)]
    path: Path,
    encrypted: bool,
}

/// Prints what it finds at both ends. It goes on past a fault, so that one run names them all.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    // As QEMU and libvirt do, it takes the first address of a name.
    let unknown = || format!("cannot look up {}; give its address", args.host.host);
    let host = *args.host.resolve().with_context(unknown)?.first().with_context(unknown)?;
    let mut faults = Vec::new();
    let relay = keep(Status::ask(), &mut faults);
    relay.as_ref().and_then(|relay| keep(relay.carries_to(host.ip()), &mut faults));
    let settings = settings(args, relay.as_ref()).map_err(|error| format!("{error:#}"));
    let destination = keep(settings, &mut faults).and_then(|settings| {
        let depth = if args.quick { Depth::Quick } else { Depth::Rate };
        let path = keep(check_path(host, &settings, depth), &mut faults)?;
        keep(path.serves(settings.ports), &mut faults);
        Some(Destination { path, encrypted: matches!(settings.security, Security::Key(_)) })
    });
    let (works, relay) = (faults.is_empty(), relay.as_ref().map(Summary::from));
    args.format.print(&Report { works, address: host.ip(), relay, destination, faults })?;
    Ok(if works { Exit::Done } else { Exit::Failed })
}

fn keep<T>(outcome: Result<T, impl Display>, faults: &mut Vec<String>) -> Option<T> {
    outcome.map_err(|fault| faults.push(fault.to_string())).ok()
}

/// Those of the running relay, or else those with which it would start.
fn settings(args: &Args, relay: Option<&Status>) -> anyhow::Result<Settings> {
    let options = Options { security: args.security.clone(), ..Options::default() };
    let options = options.or(host_options(None)?);
    let settings = match relay {
        Some(relay) => relay.settings_for_check(&options.security.load()?)?,
        None => options.resolve()?.0,
    };
    let port = args.host.port.unwrap_or(settings.port);
    Ok(Settings { port, stall_timeout: CHECK_TIMEOUT, ..settings })
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.relay.iter().try_for_each(|relay| writeln!(f, "Relay here:  {relay}"))?;
        self.destination.iter().try_for_each(|destination| destination.fmt(f))?;
        if self.relay.is_some() || self.destination.is_some() {
            writeln!(f)?;
        }
        let verdict = if self.works { "would go through both relays." } else { "is not ready:" };
        write!(f, "A migration to {} {verdict}", self.address)?;
        self.faults.iter().try_for_each(|fault| write!(f, "\n- {fault}"))
    }
}

impl Display for Destination {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Path { release, protocol, ports, device, mtu, round_trip, bytes_per_second, .. } =
            &self.path;
        writeln!(f, "Relay there: pageferry {release}, ports {ports}, protocol {protocol}")?;
        let key = if self.encrypted { "accepted by both" } else { "none, so clear text" };
        writeln!(f, "Key:         {key}\nDevice:      {device}")?;
        mtu.iter().try_for_each(|mtu| writeln!(f, "Path MTU:    {mtu}"))?;
        writeln!(f, "Round trip:  {}", human::duration(*round_trip))?;
        bytes_per_second.iter().try_for_each(|&rate| {
            writeln!(f, "Rate:        {} ({:.0} Mbit/s)", human::rate(rate), rate * 8e-6)
        })
    }
}
