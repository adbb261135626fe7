//! The arguments of `pageferry migrate`.

use std::path::PathBuf;
use std::time::Duration;

use pageferry_qemu::migrate::{Options, Transport, downtime};
use pageferry_units::input::{self, Address, QmpAddress, UsageError};

use super::progress::Style;
use crate::output::Format;

/// The value of `--way`.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Way {
    /// rdma if that can carry the guest, and else tcp
    Auto,
    /// QEMU's rdma:, straight from guest to guest
    Rdma,
    /// QEMU's ordinary stream, through the relay if the source has one
    #[value(alias = "relay")]
    Tcp,
}

/// The arguments of `pageferry migrate`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The source's monitor: a Unix socket's path, ssh://[USER@]HOST/PATH, or HOST:PORT
    #[arg(long, value_name = "QMP")]
    pub(super) from: QmpAddress,
    /// The monitor of the destination, started with `-incoming defer`
    #[arg(long, value_name = "QMP")]
    pub(super) to: QmpAddress,
    /// Where the source reaches the destination [default: where ssh does, for an ssh:// monitor; a free port from 4444, or of the relay's]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = reachable)]
    address: Option<Address>,
    /// Where the destination listens, if not on --address, as behind NAT
    #[arg(long, value_name = "HOST[:PORT]", value_parser = reachable)]
    listen: Option<Address>,
    /// How the guest travels
    #[arg(long, default_value = "auto", ignore_case = true)]
    way: Way,
    /// Let the ordinary stream leave the host in clear text: anyone on the network can read and change the guest
    #[arg(long)]
    insecure: bool,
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
    /// Register all memory at once, not chunk by chunk [default: true, unless --bandwidth is given and it is safe without]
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
    pub(super) fn options(&self) -> Result<Options, UsageError> {
        if self.from == self.to {
            return Err(UsageError("--from and --to name the same monitor".into()));
        } else if self.address.is_none() && !matches!(self.to, QmpAddress::Ssh(_)) {
            return Err(UsageError(
                "give --address HOST, where the source reaches the destination".into(),
            ));
        }
        Ok(Options {
            from: self.from.clone(),
            to: self.to.clone(),
            address: self.address.clone(),
            listen: self.listen.clone(),
            transport: match self.way {
                Way::Auto => Transport::Auto,
                Way::Rdma => Transport::Rdma,
                Way::Tcp => Transport::Tcp,
            },
            insecure: self.insecure,
            max_downtime: self.max_downtime,
            bandwidth: self.bandwidth,
            stall_timeout: self.stall_timeout,
            timeout: self.timeout,
            throttle: !self.no_throttle,
            pin_all: self.pin_all,
        })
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
