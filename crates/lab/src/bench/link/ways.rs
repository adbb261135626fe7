//! The ways that are compared.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verb {
    Write,
    Read,
    Send,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Wait {
    /// Ask again and again, which takes a core for each end
    Poll,
    /// Block in the kernel
    Sleep,
}

/// One line of the report, for each size.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "way", rename_all = "lowercase")]
pub(super) enum Way {
    Rdma { operation: Verb, wait: Wait },
    Tcp(TcpSettings),
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct TcpSettings {
    pub(super) streams: u8,
    /// `TCP_NODELAY` and `TCP_NOTSENT_LOWAT`. Without them the kernel gathers small messages.
    pub(super) nodelay: bool,
    pub(super) wait: Wait,
}
