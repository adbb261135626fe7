//! What can go wrong, with the cause and the cure.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::{Peers, Ports};

/// Why a relay cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum StartError {
    #[error("cannot listen on {addr}: {cause}; {}", listening_cure(cause))]
    Listen { addr: SocketAddr, cause: io::Error },
    #[error("the ports {ports} include {port}, which the relay itself uses: leave it out")]
    OwnPort { ports: Ports, port: u16 },
    #[error("a NIC's traffic is not encrypted: drop --device nic, or --key")]
    KeyOnNic,
    #[error("cannot run nft: {0}; install the package nftables")]
    NoNft(io::Error),
    #[error("nft failed: {0}; it needs root, and a kernel with nftables and NAT")]
    Nft(String),
    #[error("nft cannot own a table ({0}); that needs Linux 5.12 and nftables 1.0")]
    NotHeld(String),
    #[error("cannot give up privilege: {0}")]
    Privilege(io::Error),
    #[error(transparent)]
    Device(#[from] pageferry_verbs::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn listening_cure(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "start the relay as root",
        io::ErrorKind::AddrInUse => "a relay may be running already, as `ss -ltnp` would show",
        _ => "check `ip address`, where the loopback interface has to be up",
    }
}

/// Why a relay turns a stream away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("the destination's relay serves only the ports {0}: give both relays the same --ports")]
    PortNotServed(Ports),
    #[error(
        "nothing listens on that port at the destination: start its VMM first, and let it listen \
         on the address that was called"
    )]
    NobodyListens,
    #[error("a relay has all the streams that it takes: move fewer guests at once")]
    Full,
    #[error("a relay is stopping: try again once it has restarted")]
    Stopping,
    #[error("the destination's relay does not know this request: upgrade pageferry there")]
    Unsupported,
    #[error("the destination's relay failed, and its log says why")]
    Failed,
}

/// Why a stream was not carried to its end. The programs at both ends then see a reset.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum StreamError {
    #[error(
        "no relay answers at {relay}: run `pageferry setup relay` on that host and open the port in \
         its firewall; if it is no migration host, leave it out with --peers"
    )]
    NoRelay { relay: SocketAddr },
    #[error(
        "something other than a relay answers at {relay}: give both relays the same --relay-port"
    )]
    NotARelay { relay: SocketAddr },
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the program on this host broke off ({0}): if that was not meant, see its log")]
    BrokenHere(io::Error),
    #[error("the program on the other host broke off: if that was not meant, see its log")]
    BrokenThere,
    #[error("the other relay went away: see its log, and migrate again once it runs")]
    RelayGone,
    #[error(
        "this relay stood still for {0:.1?}, so the other may have given up: if the host is that \
         busy, raise --stall-timeout on both"
    )]
    Frozen(Duration),
    #[error("the other relay broke the protocol: {0}")]
    Protocol(&'static str),
    #[error(transparent)]
    Device(#[from] pageferry_verbs::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Serialize for StreamError {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Why a migration through the relays would not work, or would not go through them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CheckError {
    #[error(
        "no relay runs on this host: run `pageferry setup relay`, or `systemctl start \
         pageferry-relay` if it is set up"
    )]
    NotRunning,
    #[error(
        "this host's relay does not answer ({0}): it is frozen or of another release; run \
         `systemctl restart pageferry-relay`"
    )]
    Silent(io::Error),
    #[error(
        "this host's relay runs, but its rule is gone, so migrations leave in clear text: run \
         `systemctl reload pageferry-relay-rule`, or start the relay again"
    )]
    RuleLost,
    #[error(
        "{host} is not among this relay's peers ({peers}), so migrations to it leave in clear \
         text: add it with `pageferry setup relay --peers`"
    )]
    NotAPeer { host: IpAddr, peers: Peers },
    #[error("this host's relay has a key: check with the same one, as root or with --key")]
    NeedsKey,
    #[error("this host's relay has no key: give it one with `pageferry setup relay --key FILE`")]
    HasNoKey,
    #[error(
        "this host's relay carries the ports {here}, but the other serves only {there}: give both \
         the same --ports"
    )]
    PortsDiffer { here: Ports, there: Ports },
    #[error(transparent)]
    Start(#[from] StartError),
    #[error(transparent)]
    Stream(#[from] StreamError),
}
