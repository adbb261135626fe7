//! The arguments of `pageferry migrate`.

use std::path::PathBuf;
use std::time::Duration;

use pageferry_qemu::migrate::{Options, downtime};
use pageferry_units::input::{self, Address, QmpAddress, UsageError};

use super::progress::Style;
use crate::output::Format;

const DEFAULT_PORT: u16 = 4444;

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
    pub(super) fn options(&self) -> Options {
        let address = self.address.or_port(DEFAULT_PORT);
        let listen = self.listen.as_ref().unwrap_or(&address);
        Options {
            from: self.from.clone(),
            to: self.to.clone(),
            listen: listen.or_port(address.port.unwrap_or(DEFAULT_PORT)),
            address,
            max_downtime: self.max_downtime,
            bandwidth: self.bandwidth,
            stall_timeout: self.stall_timeout,
            timeout: self.timeout,
            throttle: !self.no_throttle,
            pin_all: self.pin_all,
        }
    }
}

fn reachable(text: &str) -> Result<Address, UsageError> {
    let address: Address = text.parse()?;
    if address.port == Some(0) {
        Err(UsageError("both sides need a port other than 0".into()))
    } else {
        Ok(address)
    }
}
