//! The arguments of `pageferry migrate`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use super::progress::Style;
use crate::exit::UsageError;
use crate::input::{self, Address, QmpAddress};
use crate::output::Format;

const DEFAULT_PORT: u16 = 4444;
/// What QEMU accepts as `downtime-limit`.
const DOWNTIME: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(2000);

/// The arguments of `pageferry migrate`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The source's monitor: a Unix socket's path, or HOST:PORT
    #[arg(long, value_name = "QMP")]
    pub(super) from: QmpAddress,
    /// The monitor of the destination, started with `-incoming defer`
    #[arg(long, value_name = "QMP")]
    pub(super) to: QmpAddress,
    /// Where the source reaches the destination [default port: 4444]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = reachable)]
    address: Address,
    /// Where the destination listens, if not on --address, as behind NAT
    #[arg(long, value_name = "HOST[:PORT]", value_parser = reachable)]
    listen: Option<Address>,
    /// Pause the guest only once the rest of its memory can be sent in this time, or in less if a few more passes allow
    #[arg(long, value_name = "TIME", default_value = "30ms", value_parser = downtime)]
    pub(super) max_downtime: Duration,
    /// Send no faster than this while the guest runs, such as 10Gbit [default: no limit]
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    pub(super) bandwidth: Option<u64>,
    /// Give up when nothing is sent, or a monitor is silent, for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = input::duration)]
    pub(super) stall_timeout: Duration,
    /// Give up when the whole copy takes longer than this
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = input::duration)]
    pub(super) timeout: Duration,
    /// Never slow down a guest that dirties memory faster than it is sent
    #[arg(long)]
    pub(super) no_throttle: bool,
    /// Register all memory at once, not chunk by chunk [default: true, unless --bandwidth is given and --max-downtime is 20ms or more]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, value_parser = clap::builder::BoolishValueParser::new())]
    pin_all: Option<bool>,
    /// How to show progress on standard error
    #[arg(long, value_name = "STYLE", default_value = "bar")]
    pub(super) progress: Style,
    /// Plot remaining memory and throughput over time
    #[arg(long, value_name = "FILE.svg")]
    pub(super) plot: Option<PathBuf>,
    #[command(flatten)]
    pub(super) format: Format,
}

impl Args {
    /// Pin-all is faster, but QEMU then counts zero pages against the bandwidth, although they hardly use the link.
    pub(super) fn pin_all(&self) -> bool {
        self.pin_all.unwrap_or(
            self.bandwidth.is_none() || self.max_downtime < super::limits::SAFE_WITHOUT_PIN_ALL,
        )
    }

    /// The URIs that the source connects to and the destination listens on.
    pub(super) fn uris(&self) -> anyhow::Result<[String; 2]> {
        let connect = self.address.or_port(DEFAULT_PORT);
        let listen =
            self.listen.as_ref().map(|listen| listen.or_port(connect.port.unwrap_or(DEFAULT_PORT)));
        let connect = uri(&connect)?;
        Ok([connect.clone(), listen.as_ref().map_or(Ok(connect), uri)?])
    }
}

/// Names are looked up here, once: on the destination its own name often means 127.0.1.1.
fn uri(address: &Address) -> anyhow::Result<String> {
    if address.host.contains(':') {
        return Ok(format!("rdma:{address}"));
    }
    let unknown = || format!("cannot find the host {}", address.host);
    // IPv4 first: QEMU refuses IPv6 on a RoCE NIC.
    let found =
        address.resolve().with_context(unknown)?.into_iter().min_by_key(SocketAddr::is_ipv6);
    Ok(format!("rdma:{}", found.with_context(unknown)?))
}

fn reachable(text: &str) -> Result<Address, UsageError> {
    let address: Address = text.parse()?;
    if address.port == Some(0) {
        Err(UsageError("both sides need a port other than 0".into()))
    } else {
        Ok(address)
    }
}

/// A time that QEMU takes as its `downtime-limit`.
pub(crate) fn downtime(text: &str) -> Result<Duration, UsageError> {
    let span = Some(input::duration(text)?).filter(|span| DOWNTIME.contains(span));
    span.ok_or_else(|| UsageError("QEMU accepts a downtime from 1ms to 2000s".into()))
}
