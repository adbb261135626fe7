//! What the operator asks of a migration. The comments on the options are the command's help.
#![allow(rustdoc::broken_intra_doc_links, reason = "brackets mark what is optional")]

use std::time::Duration;

use pageferry_units::input::{self, Address, QmpAddress, UsageError};

use super::limits::downtime;

/// Which guest goes where, and within which limits.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The source's monitor: a Unix socket's path, ssh://[USER@]HOST/PATH, or HOST:PORT
    #[arg(long, value_name = "QMP")]
    pub from: QmpAddress,
    /// The monitor of the destination, started with `-incoming defer`
    #[arg(long, value_name = "QMP")]
    pub to: QmpAddress,
    /// Where the source reaches the destination [default: where ssh does, for an ssh:// monitor; a free port from 4444, or of the relay's]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = reachable)]
    pub address: Option<Address>,
    /// Where the destination listens, if not on --address, as behind NAT
    #[arg(long, value_name = "HOST[:PORT]", value_parser = reachable)]
    pub listen: Option<Address>,
    /// How the guest travels
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub way: Transport,
    /// Let the ordinary stream leave the host in clear text: anyone on the network can read and change the guest
    #[arg(long)]
    pub insecure: bool,
    /// Pause the guest only once the rest of its memory can be sent in this time, or in less if a few more passes allow
    #[arg(long, value_name = "TIME", default_value = "30ms", value_parser = downtime)]
    pub max_downtime: Duration,
    /// Send no faster than this while the guest runs, such as 10Gbit [default: no limit]
    #[arg(long, value_name = "RATE", value_parser = input::rate)]
    pub bandwidth: Option<u64>,
    /// Give up when nothing is sent, or a monitor is silent, for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = input::duration)]
    pub stall_timeout: Duration,
    /// Give up when the whole copy takes longer than this
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = input::duration)]
    pub timeout: Duration,
    /// Never slow down a guest that dirties memory faster than it is sent
    #[arg(long)]
    pub no_throttle: bool,
    /// Register all memory at once, not chunk by chunk [default: true, unless --bandwidth is given and it is safe without]
    #[arg(long, value_name = "BOOL", hide_possible_values = true, value_parser = clap::builder::BoolishValueParser::new())]
    pub pin_all: Option<bool>,
}

/// Which of QEMU's transports to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    /// rdma if that can carry the guest, and else tcp
    Auto,
    /// QEMU's rdma:, straight from guest to guest
    Rdma,
    /// QEMU's ordinary stream, through the relay if the source has one
    #[value(alias = "relay")]
    Tcp,
}

fn reachable(text: &str) -> Result<Address, UsageError> {
    let address = Some(text.parse::<Address>()?).filter(|address| address.port != Some(0));
    address.ok_or_else(|| UsageError("both sides need a port other than 0".into()))
}
